//! Encrypts a stream. A chunk crosses as records of one size and a shorter last one, each followed by its tag.
//!
//! A record has no header, since the chunk's notice has given the length. It is copied, sealed and sent while it is in
//! the core's cache, so each end passes over memory once. Only a record that has opened is copied to its pages.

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
    /// The record that is on its way.
    buffer: Box<[u8]>,
}

/// What a chunk of `len` bytes puts on the link.
pub(crate) fn sealed_len(len: u64) -> u64 {
    len + len.div_ceil(RECORD_BYTES as u64) * TAG_BYTES as u64
}

impl Records {
    pub fn new(key: &Key) -> Self {
        Self { cipher: Cipher::new(key), buffer: vec![0; RECORD_BYTES + TAG_BYTES].into() }
    }

    pub async fn send(&mut self, stream: &TcpStream, payload: &Payload) -> Result<()> {
        for len in record_lengths(payload) {
            let record = &mut self.buffer[..len + TAG_BYTES];
            payload.copy_out(&mut record[..len]).map_err(broken)?;
            self.cipher.seal(record)?;
            let mut sent = 0;
            while sent < record.len() {
                let write = || stream.try_write(&record[sent..]);
                sent += stream.async_io(Interest::WRITABLE, write).await.map_err(broken)?;
            }
        }
        Ok(())
    }

    pub async fn receive(&mut self, stream: &TcpStream, payload: &Payload) -> Result<()> {
        for len in record_lengths(payload) {
            let record = &mut self.buffer[..len + TAG_BYTES];
            let mut received = 0;
            while received < record.len() {
                let read = || stream.try_read(&mut record[received..]);
                match stream.async_io(Interest::READABLE, read).await.map_err(broken)? {
                    0 => return Err(broken(std::io::ErrorKind::UnexpectedEof.into())),
                    len => received += len,
                }
            }
            payload.copy_in(self.cipher.open(record)?).map_err(broken)?;
        }
        Ok(())
    }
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
