//! Vectored socket calls on raw extents, since pages must not be lent as slices.

use std::io;
use std::os::fd::AsRawFd;

use disagg_transport::{Extent, Payload};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::lending::Lender;

pub(crate) async fn send(stream: &TcpStream, payload: &Payload, lender: Option<&Lender>) -> io::Result<()> {
    pump(stream, payload, Interest::WRITABLE, |extents| {
        let lent =
            lender.zip(extents.first()).and_then(|(lender, first)| lender.send(stream, first.addresses()));
        // SAFETY: the header describes memory that the payload keeps readable during the call.
        lent.unwrap_or_else(|| unsafe {
            libc::sendmsg(stream.as_raw_fd(), &header(extents), libc::MSG_NOSIGNAL)
        })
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
