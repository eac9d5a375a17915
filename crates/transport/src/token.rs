//! Secrets and names that nobody can guess.

use disagg_core::wire::channel::Randomness;
use disagg_core::{Result, error};
use serde::{Deserialize, Serialize};

/// A secret that ties a data connection to the handshake in which it was relayed. It is never printed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Token([u8; 16]);

impl Token {
    /// Draws a new token.
    ///
    /// # Errors
    /// If the system has no randomness.
    pub fn random() -> Result<Self> {
        random_bytes().map(Self)
    }

    /// The bytes that a connection shows to prove that it has the token.
    pub fn bytes(&self) -> [u8; 16] {
        self.0
    }

    /// Whether `shown` is this token. It is compared as one word, so the time taken gives nothing away.
    pub fn matches(&self, shown: [u8; 16]) -> bool {
        u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(shown) == 0
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Token").finish_non_exhaustive()
    }
}

/// A number that no other process will draw, to name a socket or an incarnation.
///
/// # Errors
/// If the system has no randomness.
pub fn random_id() -> Result<u64> {
    random_bytes().map(u64::from_ne_bytes)
}

/// Draws what one handshake needs.
///
/// # Errors
/// If the system has no randomness.
pub fn handshake_randomness() -> Result<Randomness> {
    Ok(Randomness { challenge: random_bytes()?, ephemeral_keys: [random_bytes()?, random_bytes()?] })
}

/// Bytes that are fit for a key.
///
/// # Errors
/// If the system has no randomness.
pub fn random_bytes<const LEN: usize>() -> Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Device, "no random numbers: {cause}"))?;
    Ok(bytes)
}
