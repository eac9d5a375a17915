//! A loopback port that is the test's own, and on which nobody listens.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Keeps the system from giving a port to anyone else. A rank that asks for it by number still gets it.
pub struct ClosedPort {
    /// Where it is.
    pub address: SocketAddr,
    _socket: OwnedFd,
}

impl ClosedPort {
    /// Takes any free port.
    pub fn reserve() -> Self {
        let bind = || {
            let socket =
                net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            net::sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0)))?;
            Ok::<_, rustix::io::Errno>(Self {
                address: net::getsockname(&socket)?.try_into()?,
                _socket: socket,
            })
        };
        bind().expect("a free port")
    }
}
