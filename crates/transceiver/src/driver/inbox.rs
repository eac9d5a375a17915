//! The bytes that have come in on a control connection, and the frames in them.

use disagg_core::{Result, wire};
use serde::de::DeserializeOwned;

const READ_BYTES: usize = 16 << 10;

/// It grows with the bytes that arrive, never with the length that a frame announces.
pub(super) struct Inbox {
    bytes: Vec<u8>,
    consumed: usize,
    pub frame_limit: usize,
}

impl Inbox {
    pub fn new(frame_limit: usize) -> Self {
        Self { bytes: Vec::new(), consumed: 0, frame_limit }
    }

    /// Where to append what arrives. It has room to spare.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.consumed));
        if self.bytes.is_empty() {
            self.bytes.shrink_to(4 * READ_BYTES);
        }
        self.bytes.reserve(READ_BYTES);
        &mut self.bytes
    }

    /// The next frame, if all of it has arrived.
    pub fn next_frame<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((header, rest)) = self.bytes[self.consumed..].split_first_chunk() else { return Ok(None) };
        let Some(body) = rest.get(..wire::frame_len(*header, self.frame_limit)?) else { return Ok(None) };
        self.consumed += header.len() + body.len();
        wire::decode(body).map(Some)
    }

    pub fn discard_unread(&mut self) {
        self.bytes.truncate(self.consumed);
    }
}
