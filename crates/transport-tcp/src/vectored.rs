//! Vectored socket calls on raw extents, since pages must not be lent as slices.

use std::io;
use std::os::fd::AsRawFd;

use disagg_transport::{Extent, Payload};
use tokio::io::Interest;
use tokio::net::TcpStream;

pub(crate) async fn send(stream: &TcpStream, payload: &Payload) -> io::Result<()> {
    // SAFETY: the header describes memory that the payload keeps readable during the call.
    pump(stream, payload, Interest::WRITABLE, |header| unsafe {
        libc::sendmsg(stream.as_raw_fd(), header, libc::MSG_NOSIGNAL)
    })
    .await
}

pub(crate) async fn receive(stream: &TcpStream, payload: &Payload) -> io::Result<()> {
    // SAFETY: the header describes memory that the payload keeps writable during the call, and to which no
    // reference exists.
    pump(stream, payload, Interest::READABLE, |header| unsafe {
        libc::recvmsg(stream.as_raw_fd(), header, 0)
    })
    .await
}

async fn pump(
    stream: &TcpStream,
    payload: &Payload,
    interest: Interest,
    call: impl Fn(&mut libc::msghdr) -> isize,
) -> io::Result<()> {
    let once = |extents: &[Extent]| {
        // SAFETY: all zeros is a valid, empty `msghdr`.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (extents.as_ptr().cast_mut().cast(), extents.len() as _);
        usize::try_from(call(&mut header)).map_err(|_| io::Error::last_os_error())
    };
    while !stream.async_io(interest, || payload.advance(once)).await? {}
    Ok(())
}
