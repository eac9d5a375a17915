//! A control connection during its handshake, which one task reads and writes in turn.

use std::io;
use std::net::IpAddr;

use disagg_core::wire::channel::{Channel, FrameReader, FrameWriter, Handshake, Terms};
use disagg_core::{Error, Result, error};
use disagg_memory::Mailbox;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Driver;
use super::outbox::Outbox;
use super::reader::Incoming;

pub(super) struct Connection {
    stream: TcpStream,
    channel: Channel,
    unsent: Result<Vec<u8>>,
    pub local_ip: IpAddr,
    pub peer_ip: IpAddr,
}

impl Connection {
    /// Runs `handshake` over `stream`.
    pub async fn open(mut stream: TcpStream, mut handshake: Handshake) -> Result<Self> {
        let local_ip = stream.local_addr().map_err(lost)?.ip();
        let peer_ip = stream.peer_addr().map_err(lost)?.ip();
        stream.set_nodelay(true).map_err(lost)?;
        loop {
            let mut out = Vec::new();
            let advanced = handshake.advance(&mut out);
            let sent = stream.write_all(&out).await.map_err(lost);
            let opened = advanced?;
            sent?;
            match opened {
                Some(channel) => {
                    return Ok(Self { stream, channel, unsent: Ok(Vec::new()), local_ip, peer_ip });
                }
                None => read_some(&mut stream, handshake.tail()).await?,
            }
        }
    }

    pub fn terms(&self) -> Terms {
        self.channel.terms
    }

    /// Writes as much of a frame as the socket takes at once. The next call that waits writes the rest.
    pub fn send(&mut self, value: &impl Serialize) {
        let Ok(bytes) = &mut self.unsent else { return };
        if let Err(error) = self.channel.writer.write(value, bytes) {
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
            if let Some(value) = self.channel.reader.next_frame()? {
                return Ok(value);
            }
            tokio::select! {
                biased;
                written = writer.write(unsent), if !unsent.is_empty() => {
                    // A failure is left to the read, which first delivers what the peer said before it closed.
                    let written = written.unwrap_or(unsent.len());
                    unsent.drain(..written);
                }
                read = read_some(&mut reader, self.channel.reader.tail()) => read?,
            }
        }
    }

    /// Ends the handshake, and takes the socket from tokio. Both ends must move to a `mailbox` at the same point.
    pub async fn into_open(
        mut self,
        mailbox: Option<Mailbox>,
        driver: &Driver,
    ) -> Result<(Incoming, Outbox)> {
        self.drain().await?;
        let socket = self.stream.into_std().map_err(lost)?;
        let Some(mailbox) = mailbox else {
            let incoming = Incoming { frames: self.channel.reader, mail: None };
            return Ok((incoming, Outbox::new(socket, self.channel.writer, None, driver)));
        };
        // Shared memory needs no encryption, and whatever the socket has brought since the last frame is wake-ups.
        let incoming = Incoming { frames: FrameReader::default(), mail: Some(mailbox.reader) };
        Ok((incoming, Outbox::new(socket, FrameWriter::default(), Some(mailbox.writer), driver)))
    }
}

/// It is cancel-safe.
async fn read_some(stream: &mut (impl AsyncRead + Unpin), into: &mut Vec<u8>) -> Result<()> {
    match stream.read_buf(into).await.map_err(lost)? {
        0 => Err(error!(
            PeerLost,
            "the connection closed; the rank has exited or shut down, or its log says why it refused us"
        )),
        _ => Ok(()),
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
