//! Proving the cluster secret, by challenge and response.
//!
//! Each side follows its preamble with a [`Challenge`]. The side that dialled then sends its [`Proof`]. The listener
//! sends its own only if that one is good, so a stranger learns nothing by dialling.
//!
//! A proof covers the address that was dialled. An attacker who gets a rank to dial the attacker's own address
//! therefore cannot use that rank's proof to connect to another rank.

use std::fmt;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{Result, ensure, error};

/// The largest frame from a peer that has proved nothing yet.
pub const MAX_STRANGERS_FRAME_BYTES: usize = 4096;
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=1024;

/// The cluster secret: none, one, or two while it is being rotated. It is never printed.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(Vec<Vec<u8>>);

/// Random bytes, new for each connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Challenge {
    /// The bytes.
    #[serde(with = "serde_bytes")]
    pub nonce: [u8; 16],
}

/// An HMAC-SHA256 under each of a rank's secrets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proof {
    address: String,
    #[serde(with = "serde_bytes")]
    codes: Vec<u8>,
}

/// What both proofs of one connection cover.
#[derive(Clone, Copy, Debug)]
pub struct Transcript<'a> {
    /// The challenge of the side that dialled.
    pub dialler: Challenge,
    /// The challenge of the side that listens.
    pub listener: Challenge,
    /// The listener's address, as this side knows it.
    pub address: &'a str,
}

const DIALLER: &[u8] = b"disagg dialler\0";
const LISTENER: &[u8] = b"disagg listener\0";

impl Secrets {
    /// One or two secrets of 16 to 1,024 bytes each. Peers meet if they share one.
    ///
    /// # Errors
    /// If there are more, or one has the wrong length.
    pub fn new(secrets: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Self> {
        let secrets: Vec<Vec<u8>> = secrets.into_iter().take(3).map(Into::into).collect();
        ensure!(secrets.len() <= 2, Invalid, "there are at most two secrets: the new one and the old");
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
}

impl Transcript<'_> {
    /// The dialler's proof.
    pub fn open(&self, secrets: &Secrets) -> Proof {
        self.prove(secrets, DIALLER)
    }

    /// Checks the dialler's proof, and gives the listener's.
    ///
    /// # Errors
    /// [`Untrusted`](crate::ErrorKind::Untrusted), in words that suit both sides.
    pub fn answer(&self, secrets: &Secrets, theirs: &Proof) -> Result<Proof> {
        // The proof is checked against the address that it names, so that a wrong address gets an error of its own.
        Transcript { address: &theirs.address, ..*self }.check(secrets, DIALLER, theirs)?;
        ensure!(
            secrets.is_empty() || theirs.address == self.address,
            Untrusted,
            "the rank at {} was dialled as {:?}; under a secret, use the address that it advertises",
            self.address,
            theirs.address
        );
        Ok(self.prove(secrets, LISTENER))
    }

    /// Checks the listener's proof.
    ///
    /// # Errors
    /// [`Untrusted`](crate::ErrorKind::Untrusted).
    pub fn close(&self, secrets: &Secrets, theirs: &Proof) -> Result<()> {
        self.check(secrets, LISTENER, theirs)
    }

    fn prove(&self, secrets: &Secrets, role: &[u8]) -> Proof {
        let codes = self.codes(secrets, role).flat_map(|code| code.finalize().into_bytes()).collect();
        Proof { address: self.address.into(), codes }
    }

    fn check(&self, secrets: &Secrets, role: &[u8], theirs: &Proof) -> Result<()> {
        let is_among_theirs = |ours: Hmac<Sha256>| {
            theirs.codes.chunks(32).take(2).any(|code| ours.clone().verify_slice(code).is_ok())
        };
        if secrets.is_empty() || self.codes(secrets, role).any(is_among_theirs) {
            return Ok(());
        }
        if theirs.codes.is_empty() {
            return Err(error!(Untrusted, "only one side has a cluster secret; give both the same"));
        }
        Err(error!(Untrusted, "the two sides' cluster secrets differ; give both the same"))
    }

    fn codes(&self, secrets: &Secrets, role: &[u8]) -> impl Iterator<Item = Hmac<Sha256>> {
        let keyed = secrets.0.iter().filter_map(|secret| Hmac::<Sha256>::new_from_slice(secret).ok());
        keyed.map(move |code| {
            [role, &self.dialler.nonce, &self.listener.nonce, self.address.as_bytes()]
                .iter()
                .fold(code, Mac::chain_update)
        })
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} hidden]", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRANSCRIPT: Transcript = Transcript {
        dialler: Challenge { nonce: [1; 16] },
        listener: Challenge { nonce: [2; 16] },
        address: "a:1",
    };

    fn secrets(letters: &str) -> Secrets {
        Secrets::new(letters.bytes().map(|letter| [letter; 16])).unwrap()
    }

    #[test]
    fn sides_meet_exactly_if_they_share_a_secret_or_neither_has_one() {
        for (dialler, listener, meet) in [
            ("", "", true),
            ("a", "a", true),
            ("ab", "b", true),
            ("b", "ab", true),
            ("ab", "bc", true),
            ("a", "b", false),
            ("", "a", false),
            ("a", "", false),
        ] {
            let answer = TRANSCRIPT.answer(&secrets(listener), &TRANSCRIPT.open(&secrets(dialler)));
            let met = answer.and_then(|proof| TRANSCRIPT.close(&secrets(dialler), &proof));
            assert_eq!(met.is_ok(), meet, "{dialler:?} and {listener:?}");
        }
    }

    #[test]
    fn a_proof_cannot_be_replayed_reflected_cut_short_or_passed_on() {
        let secrets = secrets("a");
        let proof = TRANSCRIPT.open(&secrets);
        assert!(
            Transcript { listener: Challenge { nonce: [3; 16] }, ..TRANSCRIPT }
                .answer(&secrets, &proof)
                .is_err()
        );
        assert!(TRANSCRIPT.close(&secrets, &proof).is_err());
        assert!(
            TRANSCRIPT.answer(&secrets, &Proof { codes: proof.codes[..1].into(), ..proof.clone() }).is_err()
        );
        let lured = Transcript { address: "lure:1", ..TRANSCRIPT }.open(&secrets);
        assert!(TRANSCRIPT.answer(&secrets, &lured).unwrap_err().to_string().contains("dialled as"));
        assert!(TRANSCRIPT.answer(&secrets, &Proof { address: "a:1".into(), ..lured }).is_err());
    }
}
