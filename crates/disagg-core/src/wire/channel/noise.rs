//! The Noise handshake, as `snow` runs it.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{self, Dh, Hash, Random};
use snow::{Builder, HandshakeState};

use super::{Cipher, Key, TAG_BYTES};
use crate::{Error, Result, error};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const PUBLIC_KEY_BYTES: usize = 32;

/// The two directions of a connection, as one end sees them.
pub(super) struct Ciphers {
    pub sealing: Cipher,
    pub opening: Cipher,
}

pub(super) fn builder<'a>(psk: &'a [u8; 32], prologue: &'a [u8], ephemeral: [u8; 32]) -> Result<Builder<'a>> {
    let primitives = Box::new(Primitives { ephemeral });
    let builder = Builder::with_resolver(PROTOCOL.parse().map_err(failed)?, primitives);
    builder.psk(0, psk).and_then(|builder| builder.prologue(prologue)).map_err(failed)
}

/// This end's one message, with `payload` sealed in it.
pub(super) fn write(state: &mut HandshakeState, payload: &[u8]) -> Result<Vec<u8>> {
    let mut message = vec![0; PUBLIC_KEY_BYTES + payload.len() + TAG_BYTES];
    let len = state.write_message(payload, &mut message).map_err(failed)?;
    message.truncate(len);
    Ok(message)
}

/// The payload of the other end's message; `None` unless that has the same key and prologue.
pub(super) fn read(state: &mut HandshakeState, message: &[u8]) -> Option<Vec<u8>> {
    let mut payload = vec![0; message.len()];
    let len = state.read_message(message, &mut payload).ok()?;
    payload.truncate(len);
    Some(payload)
}

/// Ends a handshake whose two messages have crossed.
pub(super) fn split(mut state: HandshakeState) -> Ciphers {
    // The raw keys are safe to use, since the state is dropped and seals nothing with them.
    let (from_dialler, from_listener) = state.dangerously_get_raw_split();
    let from_dialler = Cipher::new(&Key(from_dialler));
    let from_listener = Cipher::new(&Key(from_listener));
    if state.is_initiator() {
        Ciphers { sealing: from_dialler, opening: from_listener }
    } else {
        Ciphers { sealing: from_listener, opening: from_dialler }
    }
}

pub(super) fn failed(cause: snow::Error) -> Error {
    error!(Protocol, "the handshake failed: {cause}")
}

/// `snow`'s own primitives, except that the caller brings the randomness, since this crate does no I/O.
struct Primitives {
    ephemeral: [u8; 32],
}

/// Gives its bytes once, for the ephemeral key.
struct Drawn(Option<[u8; 32]>);

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Drawn(Some(self.ephemeral))))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

impl Random for Drawn {
    fn try_fill_bytes(&mut self, into: &mut [u8]) -> Result<(), snow::Error> {
        let bytes = self.0.take().filter(|bytes| bytes.len() == into.len()).ok_or(snow::Error::Rng)?;
        into.copy_from_slice(&bytes);
        Ok(())
    }
}
