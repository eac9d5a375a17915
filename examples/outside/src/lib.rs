//! A transport of one's own: chunks cross a Unix socket.

use disagg_transceiver::transport::*;
use disagg_transceiver::{Error, ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;

/// Links ranks on one host by a socket in Linux's abstract namespace.
pub struct Unix;

#[async_trait]
impl Transport for Unix {
    fn name(&self) -> &str {
        "unix"
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        let name = format!("\0outside-{:x}", u128::from_le_bytes(Token::random()?.bytes()));
        let listener = UnixListener::bind(&name)?;
        // Anyone on this host can connect, but only the sender is told the token.
        let token = Token::random()?;
        relay.send(&(name, token))?;
        let (mut socket, _) = listener.accept().await?;
        let mut shown = [0; 16];
        socket.read_exact(&mut shown).await?;
        if !token.matches(shown) {
            return Err(Error::new(ErrorKind::Untrusted, "a stranger connected to the socket"));
        }
        Ok(Box::new(End::new(setup, socket)?))
    }

    async fn outlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Outlet>> {
        let (name, token): (String, Token) = relay.receive().await?;
        // The receiver may be on another host. This kind of error leaves the pair to the next transport.
        let elsewhere = |error| Error::new(ErrorKind::Unavailable, error);
        let mut socket = UnixStream::connect(name).await.map_err(elsewhere)?;
        socket.write_all(&token.bytes()).await?;
        Ok(Box::new(End::new(setup, socket)?))
    }
}

/// Either end of a link.
struct End {
    profile: Profile,
    socket: Mutex<UnixStream>,
}

impl End {
    fn new(setup: &LinkSetup, socket: UnixStream) -> Result<End> {
        // One socket keeps one order, so it is one stream.
        let profile = Profile::staged(setup.host_ring(1)?, Carriage::TwoSided);
        Ok(End { profile, socket: Mutex::new(socket) })
    }
}

#[async_trait]
impl Outlet for End {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, _slot: u32, payload: &Payload) -> Result<()> {
        let mut chunk = vec![0; payload.slot().len() as usize];
        payload.slot().read(0, &mut chunk)?;
        Ok(self.socket.lock().await.write_all(&chunk).await?)
    }
}

#[async_trait]
impl Inlet for End {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn receive(&self, _slot: u32, payload: &Payload) -> Result<()> {
        let mut chunk = vec![0; payload.slot().len() as usize];
        self.socket.lock().await.read_exact(&mut chunk).await?;
        payload.slot().write(0, &chunk)
    }

    /// The sender never writes our memory, so there is nothing to wait for.
    async fn fence(&self) {}
}
