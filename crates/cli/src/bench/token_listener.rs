//! Plain TCP streams between the benchmark's processes. A random token keeps strangers out.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};

use disagg_transceiver::{Error, ErrorKind, Result};
use disagg_transport::Token;
use disagg_transport::entrance::{self, Arrivals, Listener};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use super::listen_address::{Endpoint, ListenAddress};
use crate::failed;

/// A plain listener that admits only those who have its [`ListenerKey`].
pub struct TokenListener {
    arrivals: Arrivals,
    /// It runs only while a stream is awaited.
    runtime: Runtime,
    pub key: ListenerKey,
}

/// Where a listener is, and its token. It travels only over a group, whose members have proved the cluster secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListenerKey {
    endpoint: Endpoint,
    token: Token,
}

impl TokenListener {
    /// Listens for `streams` connections.
    pub fn new(address: &ListenAddress, streams: usize) -> Result<Self> {
        let runtime = runtime()?;
        let socket = disagg_transport::listen(address.bind, 0..=0)?;
        let listener = runtime.block_on(async { Listener::new(socket) })?;
        let arrivals = listener.entrance().expect(streams)?;
        let key = ListenerKey {
            endpoint: (address.host.clone(), listener.entrance().port()),
            token: arrivals.token(),
        };
        runtime.spawn(listener.admit_data());
        Ok(Self { arrivals, runtime, key })
    }

    pub fn admit(&mut self) -> Result<TcpStream> {
        self.runtime.block_on(self.arrivals.next()).and_then(into_blocking).map_err(lost)
    }
}

impl ListenerKey {
    /// It waits to be admitted, so both ends count their streams in the same order.
    pub fn connect(&self) -> Result<TcpStream> {
        let (host, port) = &self.endpoint;
        let unreachable = |cause| lost(cause).context(format_args!("{host} port {port}"));
        let runtime = runtime()?;
        let mut last_failure = io::ErrorKind::NotFound.into();
        for address in self.endpoint.to_socket_addrs().map_err(unreachable)? {
            match runtime.block_on(entrance::enter(address, self.token)) {
                Ok(stream) => return into_blocking(stream).map_err(unreachable),
                Err(cause) => last_failure = cause,
            }
        }
        Err(unreachable(last_failure))
    }
}

fn runtime() -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)
}

fn into_blocking(stream: tokio::net::TcpStream) -> io::Result<TcpStream> {
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The error for a broken stream. That is mostly the effect of another process's failure, so it gets a kind that the
/// supervisors do not report as the cause.
pub fn lost(cause: io::Error) -> Error {
    Error::new(ErrorKind::PeerLost, format_args!("a connection between the ranks failed: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_admits_only_its_own_token() {
        let mut listener = TokenListener::new(&ListenAddress::loopback(), 1).unwrap();
        let key = listener.key.clone();
        let admitted = std::thread::spawn(move || listener.admit().unwrap().peer_addr().unwrap());
        assert!(ListenerKey { token: Token::random().unwrap(), ..key.clone() }.connect().is_err());
        let stream = key.connect().unwrap();
        assert_eq!(admitted.join().unwrap(), stream.local_addr().unwrap());
    }
}
