//! A control connection during its handshake, which one task reads and writes in turn.

use std::io;
use std::net::IpAddr;

use disagg_core::wire::{self, Challenge, Preamble};
use disagg_core::{Error, Result, error};
use disagg_memory::{Mailbox, Poller};
use disagg_transport::Token;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::inbox::Inbox;
use super::outbox::Outbox;
use super::reader::Incoming;

pub(super) struct Connection {
    stream: TcpStream,
    inbox: Inbox,
    unsent: Result<Vec<u8>>,
    pub local_ip: IpAddr,
    pub peer_ip: IpAddr,
}

/// The two ends' challenges.
pub(super) struct Challenges {
    pub ours: Challenge,
    pub theirs: Challenge,
}

impl Connection {
    /// Exchanges preambles on a stream that we have dialled, and then [opens](Self::open) it.
    pub async fn open_dialled(mut stream: TcpStream) -> Result<(Self, Challenges)> {
        let mut theirs = [0; Preamble::BYTES];
        stream.set_nodelay(true).map_err(lost)?;
        stream.write_all(&Preamble::OURS.to_bytes()).await.map_err(lost)?;
        stream.read_exact(&mut theirs).await.map_err(lost)?;
        Preamble::OURS.agree(theirs)?;
        Self::open(stream).await
    }

    /// Exchanges challenges on a stream that is past its preambles.
    pub async fn open(stream: TcpStream) -> Result<(Self, Challenges)> {
        let mut connection = Self {
            local_ip: stream.local_addr().map_err(lost)?.ip(),
            peer_ip: stream.peer_addr().map_err(lost)?.ip(),
            stream,
            inbox: Inbox::new(wire::MAX_STRANGERS_FRAME_BYTES),
            unsent: Ok(Vec::new()),
        };
        let ours = Challenge { nonce: Token::random()?.bytes() };
        connection.send(&ours);
        let theirs = connection.receive().await?;
        Ok((connection, Challenges { ours, theirs }))
    }

    /// Takes frames of full size from now on. The peer must have proved that it knows the secret.
    pub fn trust(&mut self) {
        self.inbox.frame_limit = wire::MAX_FRAME_BYTES;
    }

    /// Writes as much of a frame as the socket takes at once. The next call that waits writes the rest.
    pub fn send(&mut self, value: &impl Serialize) {
        let Ok(bytes) = &mut self.unsent else { return };
        if let Err(error) = wire::encode(value, bytes) {
            self.unsent = Err(error);
        } else if let Ok(written) = self.stream.try_write(bytes) {
            bytes.drain(..written);
        }
    }

    /// Resolves once everything is written.
    pub async fn drain(&mut self) -> Result<()> {
        let bytes = std::mem::take(self.unsent.as_mut().map_err(|error| error.clone())?);
        self.stream.write_all(&bytes).await.map_err(lost)
    }

    /// The next frame. It is cancel-safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let unsent = self.unsent.as_mut().map_err(|error| error.clone())?;
        let (mut reader, mut writer) = self.stream.split();
        loop {
            if let Some(value) = self.inbox.next_frame()? {
                return Ok(value);
            }
            tokio::select! {
                biased;
                written = writer.write(unsent), if !unsent.is_empty() => {
                    // A failure is left to the read, which first delivers what the peer said before it closed.
                    let written = written.unwrap_or(unsent.len());
                    unsent.drain(..written);
                }
                read = reader.read_buf(self.inbox.tail()) => {
                    if read.map_err(lost)? == 0 {
                        return Err(lost(io::ErrorKind::UnexpectedEof.into()));
                    }
                }
            }
        }
    }

    /// Ends the handshake, and takes the socket from tokio. Both ends must move to a `mailbox` at the same point.
    pub async fn into_open(
        mut self,
        mailbox: Option<Mailbox>,
        poller: &Poller,
    ) -> Result<(Incoming, Outbox)> {
        self.drain().await?;
        let (writer, reader) = mailbox.map(|mailbox| (mailbox.writer, mailbox.reader)).unzip();
        if reader.is_some() {
            // Whatever has come since the last frame is wake-ups.
            self.inbox.discard_unread();
        }
        let socket = self.stream.into_std().map_err(lost)?;
        Ok((Incoming { inbox: self.inbox, mail: reader }, Outbox::new(socket, writer, poller.clone())))
    }
}

pub(super) fn lost(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            error!(PeerLost, "the connection closed; the rank has exited or shut down")
        }
        _ => error!(PeerLost, "the connection failed: {cause}"),
    }
}
