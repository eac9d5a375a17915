//! The cluster secret.

use std::fmt;

use sha2::{Digest, Sha256};

use crate::{Result, ensure};

/// The new one and the old.
pub(super) const MAX_SECRETS: usize = 2;
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=1024;

/// The cluster secret: none, one, or two while it is being rotated. It is never printed.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(Vec<Vec<u8>>);

impl Secrets {
    /// One or two secrets of 16 to 1,024 bytes each. Peers meet if they share one.
    ///
    /// # Errors
    /// If there are more, or one has the wrong length.
    pub fn new(secrets: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Self> {
        let secrets: Vec<Vec<u8>> = secrets.into_iter().take(MAX_SECRETS + 1).map(Into::into).collect();
        ensure!(
            secrets.len() <= MAX_SECRETS,
            Invalid,
            "there are at most two secrets: the new one and the old"
        );
        ensure!(
            secrets.iter().all(|secret| SECRET_BYTES.contains(&secret.len())),
            Invalid,
            "a secret has 16 to 1024 bytes; make one with `openssl rand -hex 32`"
        );
        Ok(Self(secrets))
    }

    /// Whether there is none, so that any peer is accepted.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Noise's pre-shared key for each secret. With no secret there is one key, which everyone knows.
    pub(super) fn keys(&self) -> Vec<[u8; 32]> {
        let key = |secret: &[u8]| {
            Sha256::new_with_prefix("disagg cluster secret\0").chain_update(secret).finalize().into()
        };
        if self.is_empty() { vec![key(&[])] } else { self.0.iter().map(|secret| key(secret)).collect() }
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} hidden]", self.0.len())
    }
}
