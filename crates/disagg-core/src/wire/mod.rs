//! What crosses a control connection.
//!
//! The generation rank dials, and the two open a [`channel`]. That carries frames: a 32-bit little-endian length and a
//! MessagePack value with named fields, so that a reader skips those it does not know. The greetings tie the connection
//! to both ranks and their incarnations, so later messages need not name them.

pub(crate) mod bounded;
pub mod channel;
pub mod compression;
mod greeting;
mod message;
pub(crate) mod range;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use greeting::{Greeting, Hello, LinkFailure, LinkOffer, LinkStep};
pub use message::{Chunk, Claim, Granted, Message, PartialSlice, Resumed, ToReceiver, ToSender, TransferId};

use crate::{Result, ensure, error};

/// The largest frame: room for the block lists of the longest prompts.
pub const MAX_FRAME_BYTES: usize = 64 << 20;
/// The length that precedes a frame.
pub const HEADER_BYTES: usize = 4;
const MAX_DEPTH: usize = 32;
/// Of all lists, maps and structs in a frame. The largest greeting has 5 million: 1,024 ranks of 4,096 layers.
const MAX_ENTRIES: usize = 6 << 20;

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
/// If it is not a well-formed `T`, or is beyond the limits: 262,144 entries in a list or map, as many bytes
/// in a text, 6,291,456 entries in all, and 32 levels.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(body);
    reader.set_max_depth(MAX_DEPTH);
    bounded::deserialize(&mut reader, MAX_ENTRIES)
        .map_err(|cause| error!(Protocol, "a malformed message: {cause}"))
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
    use serde_bytes::ByteBuf;
    use serde_json::json;

    use super::bounded::MAX_LEN;
    use super::*;
    use crate::agreement::Ballot;
    use crate::cache::{MAX_BLOCKS, PageTable};
    use crate::model::{DType, Model};
    use crate::planner::Wanted;
    use crate::request::Aux;
    use crate::topology::{Holding, InstanceId, MAX_RANKS, Member, Roster};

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

    fn refusal<T: DeserializeOwned>(value: impl Serialize) -> String {
        decode::<T>(&to_body(&value).unwrap()).err().expect("a refusal").to_string()
    }

    #[test]
    fn long_lists_maps_and_texts_are_refused_while_decoding() {
        let over = MAX_LEN + 1;
        let empty = [0_u8; 0];
        let bytes = ByteBuf::from(vec![1; over]);
        let member = json!(["", [[], {"split": [0, 1]}, {"split": [0, 1]}, [0, 1], 0], 1]);
        let votes = std::collections::BTreeMap::from_iter((0..over).map(|request| ((request, 0), empty)));
        for refusal in [
            refusal::<Granted>(((1, 0), vec![empty; over])),
            refusal::<Aux>([vec![0; over]]),
            refusal::<Aux>([&bytes]),
            refusal::<Roster>((0, vec![&member; over])),
            refusal::<Model>(("", 1, vec![(0, "", "fp8", 1, 1, "full", false, false); over])),
            refusal::<PageTable>([vec![("full", 1, 1); over]]),
            refusal::<LinkOffer>([vec![""; over]]),
            refusal::<Ballot>(votes),
            refusal::<Message>(json!({"closing": ["other", "x".repeat(over)]})),
            refusal::<Message>(&bytes),
        ] {
            assert!(refusal.contains("longer than 262144"), "{refusal}");
        }
        assert!(decode::<Vec<u8>>(&to_body(&vec![0; MAX_LEN]).unwrap()).is_ok());
    }

    #[test]
    fn nested_lists_share_one_limit() {
        let list = vec![0_u8; MAX_LEN];
        let refusal = refusal::<Vec<Vec<u8>>>(vec![&list; MAX_ENTRIES / MAX_LEN]);
        assert!(refusal.contains("entries in all"), "{refusal}");
    }

    #[test]
    fn bytes_skipped_fields_and_the_largest_instance_pass() {
        assert!(decode::<Message>(&to_body(&Message::Relay(vec![0; 4 * MAX_LEN])).unwrap()).is_ok());
        assert!(decode::<Aux>(&to_body(&json!({"novel": vec![0; 2 * MAX_LEN]})).unwrap()).is_ok());
        let member = Member { endpoint: "a:1".into(), holding: Holding::layers(0..4096), block_tokens: 1 };
        let roster = Roster::new(InstanceId(1), vec![member; MAX_RANKS as usize]).unwrap();
        let largest = (roster, Model::attention(4096, 1, 16, DType::Nvfp4).unwrap());
        assert!(decode(&to_body(&largest).unwrap()) == Ok(largest));
    }

    #[test]
    fn the_block_lists_of_a_grant_share_one_limit() {
        let half = ByteBuf::from(vec![0; 4 * (MAX_BLOCKS / 2 + 1)]);
        let refusal = refusal::<Granted>(((1, 0), [&half, &half]));
        assert!(refusal.contains("at most 8388608 entries"), "{refusal}");
    }
}
