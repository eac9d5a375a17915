//! A stream of bytes each way between two processes, through memory that they share.
//!
//! A socket costs tens of microseconds a message when its code is cold, which is as much as a GPU needs for a
//! short request. A mailbox costs a copy, but cannot wake its reader: it only says when that is due.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use disagg_core::{Result, ensure};

use crate::poller::sleep;
use crate::{Device, Region};

const CAPACITY: u64 = 128 << 10;
/// The counters, each on cache lines of its own, and then the bytes.
const WRITTEN: usize = 0;
const READ: usize = 128;
const READER_SLEEPS: usize = 256;
const HEADER_BYTES: u64 = 4096;

/// One end of a mailbox. The peer can write all of it, so each end keeps its own count, and checks the other's.
#[derive(Debug)]
pub struct Mailbox {
    /// Its end of the stream that leads away.
    pub writer: MailWriter,
    /// Its end of the stream that leads here.
    pub reader: MailReader,
}

/// The writing end of a stream.
#[derive(Debug)]
pub struct MailWriter(Stream);

/// The reading end of a stream.
#[derive(Debug)]
pub struct MailReader(Stream);

#[derive(Debug)]
struct Stream {
    region: Region,
    position: u64,
}

impl Mailbox {
    /// The size of its region, which must start as zeros.
    pub const BYTES: u64 = 2 * (HEADER_BYTES + CAPACITY);

    /// One of the two ends in `region`.
    ///
    /// # Errors
    /// If that is not aligned host memory of the right size.
    pub fn new(region: &Region, is_first: bool) -> Result<Self> {
        let fits = region.device() == Device::Host && region.len() == Self::BYTES;
        ensure!(fits && region.as_ptr().cast::<u64>().is_aligned(), Protocol, "a mailbox is not as agreed");
        let stream = |second: bool| {
            let start = u64::from(second) * Self::BYTES / 2;
            region.slice(start..start + Self::BYTES / 2).map(|region| Stream { region, position: 0 })
        };
        Ok(Self { writer: MailWriter(stream(is_first)?), reader: MailReader(stream(!is_first)?) })
    }
}

impl MailWriter {
    /// Writes as many of `bytes` as there is room for, and gives their number.
    ///
    /// # Errors
    /// If the peer has spoilt its count.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let stream = &mut self.0;
        let room = CAPACITY - unread(stream.position, stream.word(READ).load(SeqCst))?;
        let len = bytes.len().min(room as usize);
        let (first, wrapped) = bytes[..len].split_at(stream.before_wrap(len));
        stream.region.write(stream.offset(), first)?;
        stream.region.write(HEADER_BYTES, wrapped)?;
        stream.position += len as u64;
        stream.word(WRITTEN).store(stream.position, SeqCst);
        Ok(len)
    }

    /// Whether the reader has gone to sleep, so that the caller must wake it by other means. It says so once.
    pub fn must_wake(&self) -> bool {
        sleep::must_wake(self.0.word(READER_SLEEPS))
    }
}

impl MailReader {
    /// Whether the peer's count has moved on from ours.
    pub fn has_unread(&self) -> bool {
        self.0.word(WRITTEN).load(SeqCst) != self.0.position
    }

    /// Appends what has been written, and says whether there was any.
    ///
    /// # Errors
    /// If the peer has spoilt its count.
    pub fn read(&mut self, into: &mut Vec<u8>) -> Result<bool> {
        let stream = &mut self.0;
        let start = into.len();
        let len = unread(stream.word(WRITTEN).load(SeqCst), stream.position)? as usize;
        if len > 0 {
            into.resize(start + len, 0);
            let (first, wrapped) = into[start..].split_at_mut(stream.before_wrap(len));
            stream.region.read(stream.offset(), first)?;
            stream.region.read(HEADER_BYTES, wrapped)?;
            stream.position += len as u64;
            stream.word(READ).store(stream.position, SeqCst);
        }
        Ok(len > 0)
    }

    /// Says whether it wants to be woken by the next write. After asking for that, read once more.
    pub fn set_sleeping(&self, sleeps: bool) {
        sleep::set_flag(self.0.word(READER_SLEEPS), sleeps);
    }
}

impl Stream {
    fn offset(&self) -> u64 {
        HEADER_BYTES + self.position % CAPACITY
    }

    fn before_wrap(&self, len: usize) -> usize {
        len.min((CAPACITY - self.position % CAPACITY) as usize)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word lies in the header of live host memory, is aligned, and is only used as an atomic.
        unsafe { AtomicU64::from_ptr(self.region.as_ptr().add(offset).cast()) }
    }
}

fn unread(written: u64, read: u64) -> Result<u64> {
    let unread = written.wrapping_sub(read);
    ensure!(unread <= CAPACITY, Protocol, "it has spoilt the shared mailbox");
    Ok(unread)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Region, [Mailbox; 2]) {
        let region = Region::allocate(Device::Host, Mailbox::BYTES).unwrap();
        let ends = [true, false].map(|is_first| Mailbox::new(&region, is_first).unwrap());
        (region, ends)
    }

    #[test]
    fn bytes_arrive_in_order_through_wraps_and_a_full_stream() {
        let (_, [mut here, mut there]) = pair();
        let sent = Vec::from_iter((0..1_000_000).map(|at| (at % 251) as u8));
        let mut arrived = Vec::new();
        for mut part in sent.chunks(200_003) {
            while !part.is_empty() {
                part = &part[here.writer.write(part).unwrap()..];
                assert_eq!(here.writer.write(part), Ok(0));
                assert!(there.reader.read(&mut arrived).unwrap());
            }
        }
        assert!(arrived == sent && !there.reader.read(&mut arrived).unwrap());
        assert!(!here.reader.read(&mut arrived).unwrap());
    }

    #[test]
    fn a_sleeper_is_woken_once_and_a_spoilt_count_is_an_error() {
        let (region, [mut here, mut there]) = pair();
        assert!(!here.writer.must_wake());
        there.reader.set_sleeping(true);
        assert_eq!([here.writer.must_wake(), here.writer.must_wake()], [true, false]);
        region.fill(0x7f).unwrap();
        assert!(here.writer.write(b"a").is_err() && there.reader.read(&mut Vec::new()).is_err());
    }
}
