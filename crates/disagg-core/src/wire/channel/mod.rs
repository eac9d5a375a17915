//! The channel under every control connection and rank group. It agrees on terms, proves the cluster secret, and then
//! carries frames, which it seals if either end wants that.
//!
//! Each end makes a [`Handshake`], and in turn sends what that gives and gives it what arrives, until it yields a
//! [`Channel`]. These cross:
//!
//! | From | What | Says |
//! |---|---|---|
//! | Both | [`Preamble`] | The versions that it speaks |
//! | Both | Opening | A random challenge, its capabilities, and whether it wants encryption |
//! | The dialler | Proofs | For each of its secrets, the first message of `Noise_NNpsk0_25519_AESGCM_SHA256` |
//! | The listener | Answer | The second message, or a refusal |
//!
//! Why it is safe:
//!
//! - Both preambles and both openings are Noise's prologue, so the handshake fails if any byte of them was changed.
//! - The prologue has the listener's challenge, so a proof is good for one connection only.
//! - A proof carries the address that was dialled. Whoever gets a rank to dial their own address therefore cannot pass
//!   its proof on to another rank.
//! - The dialler proves first, so a stranger who dials gets nothing that depends on the secret. One who is dialled, or
//!   who watches, can test guesses of the secret against a proof. That is why a secret must be random.
//! - The keys also depend on an exchange of ephemeral keys, so a secret that leaks later opens no recorded traffic.

mod cipher;
mod frames;
mod handshake;
mod noise;
mod preamble;
mod secret;
mod terms;

pub use cipher::{Cipher, Key, TAG_BYTES};
pub use frames::{FrameReader, FrameWriter};
pub use handshake::{Handshake, Party, Randomness, Role};
pub use preamble::Preamble;
pub use secret::Secrets;
pub use terms::{Capabilities, Terms};

/// One end of a connection whose peer has proved the secret.
#[derive(Debug)]
pub struct Channel {
    /// What the two ends have agreed on.
    pub terms: Terms,
    /// The frames from the peer. It may hold some already.
    pub reader: FrameReader,
    /// The frames to the peer.
    pub writer: FrameWriter,
}
