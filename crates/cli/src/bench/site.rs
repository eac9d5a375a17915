//! Where a process listens for the benchmark's own connections, and how it keeps strangers out of them.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use disagg_transceiver::transport::Token;
use disagg_transceiver::{Error, ErrorKind, GroupListener, Result, TcpGroup};
use serde::{Deserialize, Serialize};

use crate::failed;

/// A stranger on the port holds the ranks up for no longer than this.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(2);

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
    listener: TcpListener,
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

    pub fn door(&self) -> Result<Door> {
        let listener = TcpListener::bind((self.bind, 0)).map_err(failed)?;
        let endpoint = (self.host.clone(), listener.local_addr().map_err(failed)?.port());
        Ok(Door { listener, key: Key { endpoint, token: Token::random()? } })
    }
}

impl Door {
    pub fn admit(&self) -> Result<TcpStream> {
        loop {
            let mut stream = self.listener.accept().map_err(failed)?.0;
            if self.welcome(&mut stream).is_ok() {
                return Ok(stream);
            }
        }
    }

    fn welcome(&self, stream: &mut TcpStream) -> io::Result<()> {
        let mut shown = [0; 16];
        stream.set_read_timeout(Some(TOKEN_TIMEOUT))?;
        stream.read_exact(&mut shown)?;
        if !self.key.token.matches(shown) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        stream.set_read_timeout(None)?;
        stream.set_nodelay(true)?;
        stream.write_all(&[0])
    }
}

impl Key {
    /// It waits to be admitted, so both ends count their streams in the same order.
    pub fn enter(&self) -> Result<TcpStream> {
        let enter = || {
            let mut stream = TcpStream::connect(&self.endpoint)?;
            stream.set_nodelay(true)?;
            stream.write_all(&self.token.bytes())?;
            stream.read_exact(&mut [0]).map(|()| stream)
        };
        let (host, port) = &self.endpoint;
        enter().map_err(|cause| lost(cause).context(format_args!("{host} port {port}")))
    }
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
        let door = Site::loopback().door().unwrap();
        let key = door.key.clone();
        let admitted = std::thread::spawn(move || door.admit().unwrap().peer_addr().unwrap());
        assert!(Key { token: Token::random().unwrap(), ..key.clone() }.enter().is_err());
        let stream = key.enter().unwrap();
        assert_eq!(admitted.join().unwrap(), stream.local_addr().unwrap());
    }
}
