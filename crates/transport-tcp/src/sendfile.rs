//! Sends from the ring without a copy: the socket refers to its pages until the receiver has read them.
//!
//! That is safe for a slot, which is refilled only after its credit. It is not for the cache's own pages, which a
//! cancel must free while the receiver is frozen.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use disagg_memory::Region;
use tokio::net::TcpStream;

/// The file behind a ring, and the addresses at which it is mapped.
pub(crate) struct RingFile {
    file: OwnedFd,
    addresses: Range<usize>,
}

impl RingFile {
    /// `ring` is a whole allocation. Returns `None` if its file cannot be found.
    pub fn new(ring: &Region) -> Option<Self> {
        let file = ring.export().ok()?.files.next()?.ok()?;
        let start = ring.as_ptr().addr();
        Some(Self { file, addresses: start..start + ring.len() as usize })
    }

    /// Calls `sendfile`, and gives its result. Returns `None` if the caller must copy instead: the bytes are not the
    /// ring's, or the system refuses the call, as a sandbox may.
    pub fn send(&self, stream: &TcpStream, bytes: Range<usize>) -> Option<isize> {
        thread_local!(static SIGPIPE_BLOCKED: () = block_sigpipe());
        if !self.addresses.contains(&bytes.start) {
            return None;
        }
        let mut offset = (bytes.start - self.addresses.start) as libc::off_t;
        // The first use on each thread runs the initialiser.
        SIGPIPE_BLOCKED.with(|()| {});
        // SAFETY: both descriptors are open, and the offset is a valid pointer.
        let sent =
            unsafe { libc::sendfile(stream.as_raw_fd(), self.file.as_raw_fd(), &mut offset, bytes.len()) };
        if sent < 0
            && let Some(libc::EINVAL | libc::ENOSYS | libc::EPERM) =
                std::io::Error::last_os_error().raw_os_error()
        {
            return None;
        }
        Some(sent)
    }
}

/// `sendfile` has no `MSG_NOSIGNAL`. The signal goes to the calling thread, which is the transceiver's own.
fn block_sigpipe() {
    // SAFETY: the set is initialised before it is used, and only this thread's mask changes.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn bytes_that_the_system_refuses_to_sendfile_are_left_to_a_copy() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let file = std::fs::File::open("/").unwrap().into();
        assert_eq!(RingFile { file, addresses: 0..8 }.send(&stream, 0..8), None);
    }

    #[tokio::test]
    async fn a_broken_stream_is_an_error_where_sigpipe_would_end_the_process() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        stream.shutdown().await.unwrap();
        let ring = Region::allocate(Default::default(), 4096).unwrap();
        let ring_file = RingFile::new(&ring).unwrap();
        // SAFETY: no handler of ours is installed or removed.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        assert_eq!(ring_file.send(&stream, ring_file.addresses.clone()), Some(-1));
        assert_eq!(std::io::Error::last_os_error().kind(), std::io::ErrorKind::BrokenPipe);
        // SAFETY: no handler of ours is installed or removed.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    }
}
