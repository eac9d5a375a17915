//! A control connection: frames in through its task, and frames out from any thread.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::wire::{self, Challenge, Preamble};
use disagg_core::{Error, Result, error};
use disagg_memory::{MailWriter, Mailbox};
use disagg_transport::Token;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;

use super::busy::Busy;
use super::mail::Mail;

/// A peer that lets this much pile up is not reading.
const MAX_BACKLOG_BYTES: usize = 4 * wire::MAX_FRAME_BYTES;
/// Nothing says when a mailbox has room again.
const FULL_MAILBOX_PAUSE: Duration = Duration::from_millis(1);
const READ_BYTES: usize = 16 << 10;

pub(super) struct Connection {
    reader: OwnedReadHalf,
    mail: Option<Mail>,
    /// It grows with the bytes that arrive, never with the length that a frame announces.
    inbox: Vec<u8>,
    consumed: usize,
    frame_limit: usize,
    pub outbox: Arc<Outbox>,
    pub local_ip: IpAddr,
    pub peer_ip: IpAddr,
}

pub(super) struct Outbox {
    writer: OwnedWriteHalf,
    unsent: Mutex<Result<Vec<u8>>>,
    /// Once it is there, it takes the frames instead of the socket.
    mail: Mutex<Option<MailWriter>>,
    /// Tells the connection's task that a flush left bytes behind, or failed.
    stuck: Notify,
}

impl Connection {
    /// Exchanges preambles on a stream that we have dialled, and then [opens](Self::open) it.
    pub async fn open_dialled(mut stream: TcpStream) -> Result<(Self, Challenge, Challenge)> {
        let mut theirs = [0; Preamble::BYTES];
        stream.set_nodelay(true).map_err(lost)?;
        stream.write_all(&Preamble::OURS.to_bytes()).await.map_err(lost)?;
        stream.read_exact(&mut theirs).await.map_err(lost)?;
        Preamble::OURS.agree(theirs)?;
        Self::open(stream).await
    }

    /// Exchanges challenges on a stream that is past its preambles. Gives ours, and then theirs.
    pub async fn open(stream: TcpStream) -> Result<(Self, Challenge, Challenge)> {
        let (local_ip, peer_ip) =
            (stream.local_addr().map_err(lost)?.ip(), stream.peer_addr().map_err(lost)?.ip());
        let (reader, writer) = stream.into_split();
        let outbox = Arc::new(Outbox {
            writer,
            unsent: Mutex::new(Ok(Vec::new())),
            mail: Mutex::default(),
            stuck: Notify::new(),
        });
        let frame_limit = wire::MAX_STRANGERS_FRAME_BYTES;
        let mut connection = Self {
            reader,
            mail: None,
            inbox: Vec::new(),
            consumed: 0,
            frame_limit,
            outbox,
            local_ip,
            peer_ip,
        };
        let ours = Challenge { nonce: Token::random()?.bytes() };
        connection.outbox.send(&ours);
        let theirs = connection.receive().await?;
        Ok((connection, ours, theirs))
    }

    /// Takes frames of full size from a peer that has `proved` the secret.
    pub fn trust(&mut self, proved: Result<()>) -> Result<()> {
        proved.map(|()| self.frame_limit = wire::MAX_FRAME_BYTES)
    }

    /// Moves the frames to a mailbox. Both ends must do so at the same point, with nothing left to read.
    pub async fn switch_to(&mut self, Mailbox { writer, reader }: Mailbox, busy: Arc<Busy>) -> Result<()> {
        self.outbox.drain().await?;
        self.inbox.truncate(self.consumed);
        (*self.outbox.mail.lock(), self.mail) = (Some(writer), Some(Mail { reader, busy }));
        Ok(())
    }

    /// The next frame. Meanwhile it sends what flushes left behind. It is cancel-safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(value) = self.try_receive()? {
                return Ok(value);
            }
            self.inbox.drain(..std::mem::take(&mut self.consumed));
            if self.inbox.is_empty() {
                self.inbox.shrink_to(4 * READ_BYTES);
            }
            self.inbox.reserve(READ_BYTES);
            let read = async {
                match &mut self.mail {
                    Some(mail) => mail.read(&mut self.reader, &mut self.inbox).await,
                    None => match self.reader.read_buf(&mut self.inbox).await.map_err(lost)? {
                        0 => Err(lost(io::ErrorKind::UnexpectedEof.into())),
                        _ => Ok(()),
                    },
                }
            };
            tokio::select! {
                biased;
                error = self.outbox.keep_flushing() => return Err(error),
                read = read => read?,
            }
        }
    }

    /// The next frame, if it has arrived already.
    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((header, rest)) = self.inbox[self.consumed..].split_first_chunk() else { return Ok(None) };
        let Some(body) = rest.get(..wire::frame_len(*header, self.frame_limit)?) else { return Ok(None) };
        self.consumed += header.len() + body.len();
        wire::decode(body).map(Some)
    }
}

impl Outbox {
    /// Queues a frame. Returns whether the caller must flush: otherwise someone else is about to.
    pub fn push(&self, value: &impl Serialize) -> bool {
        let mut unsent = self.unsent.lock();
        let Ok(bytes) = unsent.as_mut() else { return false };
        let was_empty = bytes.is_empty();
        let overflow = (bytes.len() > MAX_BACKLOG_BYTES).then(|| error!(PeerLost, "it has stopped reading"));
        let Some(error) = overflow.or_else(|| wire::encode(value, bytes).err()) else { return was_empty };
        *unsent = Err(error);
        true
    }

    /// Writes what the socket takes at once, and leaves the rest to the connection's task.
    pub fn flush(&self) {
        if self.write_some() != Ok(true) {
            self.stuck.notify_one();
        }
    }

    pub fn send(&self, value: &impl Serialize) {
        if self.push(value) {
            self.flush();
        }
    }

    /// Resolves once everything is written.
    pub async fn drain(&self) -> Result<()> {
        while !self.write_some()? {
            if self.mail.lock().is_some() {
                tokio::time::sleep(FULL_MAILBOX_PAUSE).await;
            } else {
                self.writer.writable().await.map_err(lost)?;
            }
        }
        Ok(())
    }

    /// Resolves only with an error. A failed write is left to the reader, which first delivers what the peer
    /// said before it closed.
    async fn keep_flushing(&self) -> Error {
        loop {
            match self.drain().await {
                Err(error) if self.unsent.lock().is_err() => return error,
                _ => self.stuck.notified().await,
            }
        }
    }

    /// Whether nothing is left.
    fn write_some(&self) -> Result<bool> {
        let mut unsent = self.unsent.lock();
        let bytes = unsent.as_mut().map_err(|error| error.clone())?;
        if let Some(mail) = self.mail.lock().as_mut().filter(|_| !bytes.is_empty()) {
            let written = mail.write(bytes).inspect(|&written| drop(bytes.drain(..written)));
            if mail.must_wake() {
                // If it cannot be written, the reader has wake-ups enough, or is gone.
                let _ = self.writer.try_write(&[0]);
            }
            let is_done = bytes.is_empty();
            return written.map(|_| is_done).inspect_err(|error| *unsent = Err(error.clone()));
        }
        while !bytes.is_empty() {
            match self.writer.try_write(bytes) {
                Ok(written) => drop(bytes.drain(..written)),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(cause) => return Err(lost(cause)),
            }
        }
        Ok(true)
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
