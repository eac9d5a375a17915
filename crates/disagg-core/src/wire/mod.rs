//! What crosses a control connection.
//!
//! Each side first sends a [`Preamble`]. Then come frames: a 32-bit little-endian length and a MessagePack
//! value with named fields, so that a reader skips those it does not know. The generation rank dials. Both
//! prove the cluster secret; then the handshake ties the connection to both ranks and their incarnations, so later messages need not name them.

mod handshake;
mod message;
pub(crate) mod range;
mod secret;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use handshake::{Greeting, Hello, LinkOffer, LinkStep, Preamble};
pub use message::{Chunk, Claim, Granted, Message, ToReceiver, ToSender, TransferId};
pub use secret::{Challenge, MAX_STRANGERS_FRAME_BYTES, Proof, Secrets, Transcript};

use crate::{Result, ensure, error};

/// The largest frame: room for the block lists of the longest prompts.
pub const MAX_FRAME_BYTES: usize = 64 << 20;
/// The length that precedes a frame.
pub const HEADER_BYTES: usize = 4;
const MAX_DEPTH: usize = 32;

/// Appends `value` to `out` as one frame.
///
/// # Errors
/// If it is larger than [`MAX_FRAME_BYTES`]; `out` is then unchanged.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    out.extend([0; HEADER_BYTES]);
    let written = rmp_serde::encode::write_named(out, value);
    let len = out.len() - start - HEADER_BYTES;
    if written.is_err() || len > MAX_FRAME_BYTES {
        out.truncate(start);
        return Err(error!(Invalid, "a message of {len} bytes does not fit a frame of {MAX_FRAME_BYTES}"));
    }
    out[start..][..HEADER_BYTES].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(())
}

/// The length of the frame that `header` announces.
///
/// # Errors
/// If it is larger than `limit`.
pub fn frame_len(header: [u8; HEADER_BYTES], limit: usize) -> Result<usize> {
    let len = u32::from_le_bytes(header) as usize;
    ensure!(len <= limit, Protocol, "a frame of {len} bytes is over the limit of {limit}");
    Ok(len)
}

/// Reads the body of one frame.
///
/// # Errors
/// If it is not a well-formed `T`.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(body);
    reader.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut reader).map_err(|cause| error!(Protocol, "a malformed message: {cause}"))
}

/// The body of a frame, for values that travel inside another message.
///
/// # Errors
/// As for [`encode`].
pub fn to_body(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut frame = Vec::new();
    encode(value, &mut frame)?;
    frame.drain(..HEADER_BYTES);
    Ok(frame)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::Wanted;

    #[test]
    fn unknown_fields_are_skipped() {
        let newer = serde_json::json!({"prompt_tokens": 9, "priority": [1, {"a": 2}], "cached_tokens": 1});
        assert_eq!(decode(&to_body(&newer).unwrap()), Ok(Wanted { prompt_tokens: 9, cached_tokens: 1 }));
    }

    #[test]
    fn huge_deep_and_cut_frames_are_errors() {
        assert!(frame_len(u32::MAX.to_le_bytes(), MAX_FRAME_BYTES).is_err());
        assert!(decode::<Vec<u32>>(&[0xdd, 0xff, 0xff, 0xff, 0xff]).is_err());
        assert!(decode::<serde::de::IgnoredAny>(&[0x91; 100_000]).is_err());
        let body = to_body(&Message::Credit(3)).unwrap();
        assert!((0..body.len()).all(|cut| decode::<Message>(&body[..cut]).is_err()));
    }
}
