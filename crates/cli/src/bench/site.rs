//! Where a process listens for the benchmark's own connections, and how it keeps strangers out of them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpStream, ToSocketAddrs};

use disagg_transceiver::{Error, ErrorKind, GroupListener, Result, TcpGroup};
use disagg_transport::Token;
use disagg_transport::entrance::{self, Arrivals, Listener};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use crate::failed;

/// A host and a port.
pub type Endpoint = (String, u16);

#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub bind: IpAddr,
    /// What the others dial.
    pub host: String,
}

/// A plain listener that admits only those who have its [`Key`].
pub struct Door {
    arrivals: Arrivals,
    /// It runs only while a stream is awaited.
    runtime: Runtime,
    pub key: Key,
}

/// It travels only over a group, whose members have proved the cluster secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    endpoint: Endpoint,
    token: Token,
}

impl Site {
    pub fn loopback() -> Self {
        Self { bind: Ipv4Addr::LOCALHOST.into(), host: Ipv4Addr::LOCALHOST.to_string() }
    }

    pub fn listen(&self) -> Result<(GroupListener, Endpoint)> {
        let listener = TcpGroup::listen((self.bind, 0))?;
        let port = listener.address().port();
        Ok((listener, (self.host.clone(), port)))
    }

    /// A listener for `streams` connections.
    pub fn door(&self, streams: usize) -> Result<Door> {
        let runtime = runtime()?;
        let socket = disagg_transport::listen(self.bind, 0..=0)?;
        let listener = runtime.block_on(async { Listener::new(socket) })?;
        let arrivals = listener.entrance().expect(streams)?;
        let key = Key { endpoint: (self.host.clone(), listener.entrance().port()), token: arrivals.token() };
        runtime.spawn(listener.admit_data());
        Ok(Door { arrivals, runtime, key })
    }
}

impl Door {
    pub fn admit(&mut self) -> Result<TcpStream> {
        self.runtime.block_on(self.arrivals.next()).and_then(into_blocking).map_err(lost)
    }
}

impl Key {
    /// It waits to be admitted, so both ends count their streams in the same order.
    pub fn enter(&self) -> Result<TcpStream> {
        let (host, port) = &self.endpoint;
        let unreachable = |cause| lost(cause).context(format_args!("{host} port {port}"));
        let runtime = runtime()?;
        let mut entered = Err(io::ErrorKind::NotFound.into());
        for address in self.endpoint.to_socket_addrs().map_err(unreachable)? {
            entered = entered.or_else(|_| runtime.block_on(entrance::enter(address, self.token)));
        }
        entered.and_then(into_blocking).map_err(unreachable)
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

/// A broken stream is mostly the effect of another process's failure, and must not pass for the cause.
pub fn lost(cause: io::Error) -> Error {
    Error::new(ErrorKind::PeerLost, format_args!("a connection between the ranks failed: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_door_admits_only_its_own_key() {
        let mut door = Site::loopback().door(1).unwrap();
        let key = door.key.clone();
        let admitted = std::thread::spawn(move || door.admit().unwrap().peer_addr().unwrap());
        assert!(Key { token: Token::random().unwrap(), ..key.clone() }.enter().is_err());
        let stream = key.enter().unwrap();
        assert_eq!(admitted.join().unwrap(), stream.local_addr().unwrap());
    }
}
