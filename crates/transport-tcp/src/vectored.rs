//! Vectored socket calls on raw extents, since no Rust slice may refer to the cache's pages.

use std::io;
use std::os::fd::AsRawFd;

use disagg_transport::{Extent, Payload};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::sendfile::RingFile;

pub(crate) async fn send(
    stream: &TcpStream,
    payload: &Payload,
    ring_file: Option<&RingFile>,
) -> io::Result<()> {
    pump(stream, payload, Interest::WRITABLE, |extents| {
        if let Some(ring_file) = ring_file
            && let Some(first) = extents.first()
            && let Some(sent) = ring_file.send(stream, first.addresses())
        {
            return sent;
        }
        // SAFETY: the header describes memory that the payload keeps readable during the call.
        unsafe { libc::sendmsg(stream.as_raw_fd(), &header(extents), libc::MSG_NOSIGNAL) }
    })
    .await
}

pub(crate) async fn receive(stream: &TcpStream, payload: &Payload) -> io::Result<()> {
    // SAFETY: the header describes memory that the payload keeps writable during the call, and to which no
    // reference exists.
    pump(stream, payload, Interest::READABLE, |extents| unsafe {
        libc::recvmsg(stream.as_raw_fd(), &mut header(extents), 0)
    })
    .await
}

/// Repeats the system `call` whenever the stream is ready, until the whole payload has moved.
async fn pump(
    stream: &TcpStream,
    payload: &Payload,
    interest: Interest,
    call: impl Fn(&[Extent]) -> isize,
) -> io::Result<()> {
    let once = |extents: &[Extent]| usize::try_from(call(extents)).map_err(|_| io::Error::last_os_error());
    while !stream.async_io(interest, || payload.advance(once)).await? {}
    Ok(())
}

fn header(extents: &[Extent]) -> libc::msghdr {
    // SAFETY: all zeros is a valid, empty `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = extents.as_ptr().cast_mut().cast();
    header.msg_iovlen = extents.len() as _;
    header
}
