//! Keeps this process's sockets from its forked children.
//!
//! A socket closes only with its last descriptor. A child that kept one would hide its parent's exit from the peers,
//! and hold its port. `CLOEXEC` is no help against a child that never calls `exec`, as Python's workers do not.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::mem::{ManuallyDrop, zeroed};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// What tells an open file from a later one with the same descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileId {
    device: libc::dev_t,
    inode: libc::ino_t,
}

type Sockets = BTreeMap<RawFd, FileId>;

/// An entry outlives its socket, and is then known to be stale by its [`FileId`]. The lock is the standard library's,
/// which a child can release without the help of any other thread.
static SOCKETS: Mutex<Sockets> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Held by the thread that forks. It has no destructor, so that even a thread that is ending can use it.
    static FORKING: RefCell<Option<ManuallyDrop<MutexGuard<'static, Sockets>>>> = const { RefCell::new(None) };
}

/// Opens a socket that no forked child will have. `open` must not block, since a fork waits for it.
///
/// # Errors
/// If `open` fails, or the socket cannot be examined.
pub fn kept_from_children<S: AsFd>(open: impl FnOnce() -> io::Result<S>) -> io::Result<S> {
    install_handlers();
    let mut sockets = lock();
    let socket = open()?;
    let descriptor = socket.as_fd().as_raw_fd();
    sockets.insert(descriptor, file_id(descriptor).ok_or_else(io::Error::last_os_error)?);
    Ok(socket)
}

fn install_handlers() {
    // A `Once` would block for good in a child that was forked while it ran.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    let was_installed = INSTALLED.swap(true, Ordering::AcqRel);
    if !was_installed {
        // SAFETY: the handlers cannot panic, and the child's neither allocates nor waits.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
}

fn lock() -> MutexGuard<'static, Sockets> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(sockets) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for (&descriptor, &id) in sockets.iter() {
        if file_id(descriptor) == Some(id) {
            disarm(descriptor);
        }
    }
}

/// Puts `/dev/null` in a socket's place. The number stays taken, since the child has a copy of its owner, which may
/// yet close it or write to it.
fn disarm(descriptor: RawFd) {
    // SAFETY: the descriptor is a socket of ours, and no other thread runs. It is closed first, so that a process at
    // its limit has room for the replacement.
    unsafe {
        libc::close(descriptor);
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        if null >= 0 && null != descriptor {
            libc::dup3(null, descriptor, libc::O_CLOEXEC);
            libc::close(null);
        }
    }
}

fn file_id(descriptor: RawFd) -> Option<FileId> {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it, or fails for a closed descriptor.
    unsafe {
        let mut status: libc::stat = zeroed();
        if libc::fstat(descriptor, &mut status) != 0 {
            return None;
        }
        Some(FileId { device: status.st_dev, inode: status.st_ino })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    /// Whether a forked child can write to `socket`'s peer, which is what it does with a socket that it has kept.
    fn reaches_peer_from_a_child(mut socket: &UnixStream, mut peer: &UnixStream) -> bool {
        // SAFETY: the child makes only system calls.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let _ = socket.write(b"c");
            // SAFETY: it runs no handler of the parent's.
            unsafe { libc::_exit(0) };
        }
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        socket.write_all(b"p").unwrap();
        let mut first = [0];
        peer.read_exact(&mut first).unwrap();
        first == *b"c"
    }

    #[test]
    fn a_child_has_no_socket_of_ours_and_the_parent_keeps_it() {
        let (socket, peer) = UnixStream::pair().unwrap();
        let socket = kept_from_children(|| Ok(socket)).unwrap();
        assert!(!reaches_peer_from_a_child(&socket, &peer));
    }

    #[test]
    fn a_child_keeps_the_engines_socket_that_has_taken_the_number_of_one_of_ours() {
        let mut number =
            kept_from_children(|| Ok(std::os::fd::OwnedFd::from(UnixStream::pair()?.0))).unwrap();
        let (engines, peer) = UnixStream::pair().unwrap();
        rustix::io::dup2(&engines, &mut number).unwrap();
        assert!(reaches_peer_from_a_child(&number.into(), &peer));
    }
}
