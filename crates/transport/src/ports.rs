//! Listening within the ports that the settings allow.

use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, TcpListener};
use std::ops::RangeInclusive;

use disagg_core::{Result, error};

/// A non-blocking listener on the first free port of `ports`; on any port for `0..=0`.
///
/// # Errors
/// If all are taken, or the address is not this host's.
pub fn listen(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<TcpListener> {
    for port in ports.clone() {
        match TcpListener::bind((ip, port))
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        {
            Err(cause) if cause.kind() == AddrInUse => {}
            bound => {
                return bound
                    .map_err(|cause| error!(Unavailable, "cannot listen on {ip} port {port}: {cause}"));
            }
        }
    }
    Err(error!(Exhausted, "no port from {} to {} is free on {ip}", ports.start(), ports.end()))
}
