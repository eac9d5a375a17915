//! Encrypts a stream. A chunk crosses as records of one size and a shorter last one, each followed by its tag.
//!
//! A record has no header, since the chunk's notice has given the length. A chunk that is in its slot is sealed and
//! opened there. One that is in its pages passes through a small buffer, and only a record that has opened reaches them.
//!
//! Records are written to the socket, and never lent to it by `sendfile`. TCP may send bytes again after the receiver
//! has read them, and by then the slot could hold the next chunk, in the clear.

use std::io::{self, IoSlice, IoSliceMut};

use disagg_core::Result;
use disagg_core::wire::channel::{Cipher, Key, TAG_BYTES};
use disagg_transport::Payload;
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::broken;

/// Part of the wire's format. On an EPYC, the two ends together spend 0.71 s of CPU time on a GB with 32 KiB, 0.66 s with
/// this, and 0.63 s with 512 KiB, which would crowd a smaller cache.
const RECORD_BYTES: usize = 256 << 10;

/// One end of one stream.
pub(crate) struct Records {
    cipher: Cipher,
    /// The record that is on its way from or to pages.
    buffer: Box<[u8]>,
}

/// What a chunk of `len` bytes puts on the link.
pub(crate) fn sealed_len(len: u64) -> u64 {
    len + len.div_ceil(RECORD_BYTES as u64) * TAG_BYTES as u64
}

impl Records {
    pub fn new(key: &Key) -> Self {
        Self { cipher: Cipher::new(key), buffer: vec![0; RECORD_BYTES].into() }
    }

    pub async fn send(&mut self, stream: &TcpStream, payload: &Payload) -> Result<()> {
        if payload.is_in_place() {
            for len in record_lengths(payload) {
                let text = &mut self.buffer[..len];
                payload.copy_out(text).map_err(broken)?;
                send_record(&mut self.cipher, stream, text).await?;
            }
            return Ok(());
        }
        // SAFETY: the slot is this call's until it ends.
        for text in unsafe { slot_bytes(payload) }.chunks_mut(RECORD_BYTES) {
            send_record(&mut self.cipher, stream, text).await?;
            payload.advance(|_| Ok(text.len())).map_err(broken)?;
        }
        Ok(())
    }

    pub async fn receive(&mut self, stream: &TcpStream, payload: &Payload) -> Result<()> {
        if payload.is_in_place() {
            for len in record_lengths(payload) {
                let text = &mut self.buffer[..len];
                receive_record(&mut self.cipher, stream, text).await?;
                payload.copy_in(text).map_err(broken)?;
            }
            return Ok(());
        }
        // SAFETY: the slot is this call's until it ends.
        for text in unsafe { slot_bytes(payload) }.chunks_mut(RECORD_BYTES) {
            receive_record(&mut self.cipher, stream, text).await?;
            payload.advance(|_| Ok(text.len())).map_err(broken)?;
        }
        Ok(())
    }
}

/// # Safety
/// The slot must be in the link's ring, which is host memory that no peer maps, and nothing else may use it meanwhile.
#[expect(clippy::mut_from_ref, reason = "a region is a shared handle to memory, whoever has the use of it")]
unsafe fn slot_bytes(payload: &Payload) -> &mut [u8] {
    let slot = payload.slot();
    // SAFETY: the caller's promise. The payload keeps the memory alive.
    unsafe { std::slice::from_raw_parts_mut(slot.as_ptr(), slot.len() as usize) }
}

async fn send_record(cipher: &mut Cipher, stream: &TcpStream, text: &mut [u8]) -> Result<()> {
    let tag = cipher.seal_text(text)?;
    let mut rest = &mut [IoSlice::new(text), IoSlice::new(&tag)][..];
    while !rest.is_empty() {
        let sent = stream.async_io(Interest::WRITABLE, || stream.try_write_vectored(rest)).await;
        IoSlice::advance_slices(&mut rest, sent.map_err(broken)?);
    }
    Ok(())
}

async fn receive_record(cipher: &mut Cipher, stream: &TcpStream, text: &mut [u8]) -> Result<()> {
    let mut tag = [0; TAG_BYTES];
    let mut rest = &mut [IoSliceMut::new(text), IoSliceMut::new(&mut tag)][..];
    while !rest.is_empty() {
        match stream.async_io(Interest::READABLE, || stream.try_read_vectored(rest)).await.map_err(broken)? {
            0 => return Err(broken(io::ErrorKind::UnexpectedEof.into())),
            received => IoSliceMut::advance_slices(&mut rest, received),
        }
    }
    cipher.open_text(text, tag)
}

fn record_lengths(payload: &Payload) -> impl Iterator<Item = usize> + use<> {
    let len = payload.slot().len() as usize;
    (0..len).step_by(RECORD_BYTES).map(move |start| RECORD_BYTES.min(len - start))
}

#[cfg(test)]
mod tests {
    use disagg_memory::Region;
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    /// A peer of another release cuts its chunks at the same places.
    #[tokio::test]
    async fn a_chunk_crosses_as_records_of_256_kib_and_a_shorter_last_one() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut receiver, _) = listener.accept().await.unwrap();
        let key = Key([1; 32]);
        let chunk = Vec::from_iter((0..(256 << 10) + 5).map(|at| (at % 251) as u8));
        let slot = Region::allocate_private(chunk.len() as u64).unwrap();
        slot.write(0, &chunk).unwrap();
        let send = async {
            Records::new(&key).send(&sender, &Payload::in_slot(slot)).await.unwrap();
            drop(sender);
        };
        let mut crossed = Vec::new();
        tokio::join!(send, receiver.read_to_end(&mut crossed)).1.unwrap();

        assert_eq!(crossed.len() as u64, sealed_len(chunk.len() as u64));
        let (first, last) = crossed.split_at_mut((256 << 10) + TAG_BYTES);
        let mut cipher = Cipher::new(&key);
        assert!([cipher.open(first).unwrap(), cipher.open(last).unwrap()].concat() == chunk);
    }
}
