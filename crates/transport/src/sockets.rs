//! Opens every TCP socket of ours. Each has keepalive, and is kept from forked children.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{self, IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::task::Poll;
use std::time::Duration;

use disagg_core::{Result, error};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

pub use crate::fork::kept_from_children;

/// Common firewalls forget a connection that has been quiet for 4 minutes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
/// At that interval a connection outlasts an outage of 90 s, which is more than a request waits by default.
const KEEPALIVE_PROBES: u32 = 9;
/// All the streams of many links may come at once, and one that finds no room waits a second to try again.
const BACKLOG: i32 = 4096;

/// A non-blocking listener on the first free port of `ports`; on any port for `0..=0`. The connections that it accepts
/// have TCP keepalive.
///
/// # Errors
/// If all are taken, or the address is not this host's.
pub fn listen(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<net::TcpListener> {
    for port in ports.clone() {
        match listen_at(SocketAddr::new(ip, port)) {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
            Err(cause) => return Err(error!(Unavailable, "cannot listen on {ip} port {port}: {cause}")),
        }
    }
    Err(error!(Exhausted, "no port from {} to {} is free on {ip}", ports.start(), ports.end()))
}

fn listen_at(address: SocketAddr) -> io::Result<net::TcpListener> {
    let socket = open(address, SocketFlags::NONBLOCK)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// The next connection of a listener from [`listen`]. It is cancel-safe.
///
/// # Errors
/// If descriptors have run out, or the connection has ended already.
pub async fn accept(listener: &TcpListener) -> io::Result<(TcpStream, SocketAddr)> {
    let stream = accept_with(|task| listener.poll_accept(task)).await?;
    let from = stream.peer_addr()?;
    Ok((stream, from))
}

/// Polls a listener of any kind for a connection that is kept from children.
pub(crate) async fn accept_with<S: AsFd, A>(
    poll_accept: impl Fn(&mut std::task::Context) -> Poll<io::Result<(S, A)>>,
) -> io::Result<S> {
    poll_fn(|task| {
        let accepted = kept_from_children(|| match poll_accept(task) {
            Poll::Ready(accepted) => accepted.map(|(stream, _)| stream),
            Poll::Pending => Err(ErrorKind::WouldBlock.into()),
        });
        match accepted {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Poll::Pending,
            accepted => Poll::Ready(accepted),
        }
    })
    .await
}

/// Dials `address`.
///
/// # Errors
/// If it refuses, or cannot be reached.
pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    TcpSocket::from_std_stream(open(address, SocketFlags::NONBLOCK)?.into()).connect(address).await
}

/// Dials `address` on this thread, and gives a blocking stream.
///
/// # Errors
/// If it refuses, or does not answer within `timeout`.
pub fn connect_blocking(address: SocketAddr, timeout: Duration) -> io::Result<net::TcpStream> {
    let socket = open(address, SocketFlags::empty())?;
    // Linux bounds `connect` by the timeout for sending.
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(timeout))?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) => {}
        Err(Errno::INPROGRESS) => return Err(ErrorKind::TimedOut.into()),
        Err(cause) => return Err(cause.into()),
    }
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, None)?;
    Ok(socket.into())
}

fn open(address: SocketAddr, flags: SocketFlags) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = flags | SocketFlags::CLOEXEC;
    let socket =
        kept_from_children(|| Ok(rustix::net::socket_with(family, SocketType::STREAM, flags, None)?))?;
    sockopt::set_socket_keepalive(&socket, true)?;
    // An operator who has made the system's times shorter still knows of a firewall that needs it.
    sockopt::set_tcp_keepidle(&socket, sockopt::tcp_keepidle(&socket)?.min(KEEPALIVE_IDLE))?;
    sockopt::set_tcp_keepintvl(&socket, sockopt::tcp_keepintvl(&socket)?.min(KEEPALIVE_INTERVAL))?;
    sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_ends_of_a_connection_are_kept_alive_sooner_than_a_firewall_forgets() {
        let listener = TcpListener::from_std(listen([127, 0, 0, 1].into(), 0..=0).unwrap()).unwrap();
        let address = listener.local_addr().unwrap();
        let blocking = connect_blocking(address, Duration::from_secs(60)).unwrap();
        let dialled = connect(address).await.unwrap();
        let (accepted, _) = accept(&listener).await.unwrap();
        for socket in [blocking.as_fd(), dialled.as_fd(), accepted.as_fd()] {
            assert_eq!(sockopt::socket_keepalive(socket), Ok(true));
            assert!(sockopt::tcp_keepidle(socket).unwrap() < Duration::from_secs(60));
        }
    }
}
