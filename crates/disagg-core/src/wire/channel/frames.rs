//! Turns values into a connection's bytes, and back.
//!
//! A sealed frame is two records: its length, and its body. So an altered length is found at once, and nobody waits for
//! the bytes that it announces.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Cipher, TAG_BYTES};
use crate::Result;
use crate::wire::{HEADER_BYTES, MAX_FRAME_BYTES, decode, encode, frame_len};

const READ_BYTES: usize = 16 << 10;
/// The largest frame from a peer that has proved nothing yet.
const MAX_STRANGERS_FRAME_BYTES: usize = 4096;

/// The frames that go out. The default writes them in the clear.
#[derive(Debug, Default)]
pub struct FrameWriter {
    pub(super) cipher: Option<Cipher>,
}

/// The bytes that have come in, and the frames in them. The default reads frames in the clear.
///
/// It grows with the bytes that arrive, never with the length that a frame announces.
pub struct FrameReader {
    bytes: Vec<u8>,
    consumed: usize,
    /// The length of the next body, once its header has been consumed.
    body_len: Option<usize>,
    frame_limit: usize,
    cipher: Option<Cipher>,
}

impl FrameWriter {
    /// Appends `value` to `out` as one frame. Every frame that it writes must be sent, in order.
    ///
    /// # Errors
    /// If it is larger than [`MAX_FRAME_BYTES`]; `out` is then unchanged.
    pub fn write(&mut self, value: &impl Serialize, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        encode(value, out)?;
        let Some(cipher) = &mut self.cipher else { return Ok(()) };
        let header_end = start + HEADER_BYTES;
        out.splice(header_end..header_end, [0; TAG_BYTES]);
        out.extend([0; TAG_BYTES]);
        let (header, body) = out[start..].split_at_mut(HEADER_BYTES + TAG_BYTES);
        cipher.seal(header).and_then(|()| cipher.seal(body)).inspect_err(|_| out.truncate(start))
    }
}

impl Default for FrameReader {
    fn default() -> Self {
        Self { bytes: Vec::new(), consumed: 0, body_len: None, frame_limit: MAX_FRAME_BYTES, cipher: None }
    }
}

impl FrameReader {
    pub(super) fn for_a_stranger() -> Self {
        Self { frame_limit: MAX_STRANGERS_FRAME_BYTES, ..Self::default() }
    }

    /// The same bytes, once the peer has proved the secret.
    pub(super) fn trusted(self, cipher: Option<Cipher>) -> Self {
        Self { frame_limit: MAX_FRAME_BYTES, cipher, ..self }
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
    ///
    /// # Errors
    /// If it was altered, is too large, or is no `T`. The connection must then be closed.
    pub fn next_frame<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.next_body()?.map(decode).transpose()
    }

    pub(super) fn next_body(&mut self) -> Result<Option<&[u8]>> {
        let len = match self.body_len {
            Some(len) => len,
            None => {
                let Some(&header) = self.next_record(HEADER_BYTES)?.and_then(<[u8]>::first_chunk) else {
                    return Ok(None);
                };
                frame_len(header, self.frame_limit)?
            }
        };
        let has_arrived = self.unread_len() >= self.len_on_wire(len);
        self.body_len = if has_arrived { None } else { Some(len) };
        self.next_record(len)
    }

    /// The next `len` bytes of text, if they have arrived.
    pub(super) fn next_record(&mut self, len: usize) -> Result<Option<&[u8]>> {
        let len = self.len_on_wire(len);
        let Some(record) = self.bytes[self.consumed..].get_mut(..len) else { return Ok(None) };
        self.consumed += len;
        match &mut self.cipher {
            Some(cipher) => cipher.open(record).map(Some),
            None => Ok(Some(record)),
        }
    }

    fn len_on_wire(&self, text_len: usize) -> usize {
        if self.cipher.is_some() { text_len + TAG_BYTES } else { text_len }
    }

    fn unread_len(&self) -> usize {
        self.bytes.len() - self.consumed
    }
}

/// It hides the bytes, which may be a request's.
impl std::fmt::Debug for FrameReader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FrameReader").field("unread_len", &self.unread_len()).finish_non_exhaustive()
    }
}
