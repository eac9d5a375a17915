//! Reads an open control connection for the poller, and hands each message to the node or to the link.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;

use disagg_core::Result;
use disagg_core::wire::channel::FrameReader;
use disagg_core::wire::{Message, ToReceiver};
use disagg_memory::{MailReader, Polled, Poller, Source, Turn};
use disagg_transport::pipeline::Control;
use parking_lot::Mutex;

use super::connection::lost;
use super::control::PeerControl;
use super::link::Link;
use super::peer::Peer;

/// A peer that never pauses gets this much of a turn, and then the others have theirs.
const READ_BYTES: usize = 64 << 10;

/// The reading half of a connection whose handshake has ended.
pub(super) struct Incoming {
    pub frames: FrameReader,
    /// If it is there, the frames come through it. The socket then brings only wake-ups, and the news of a close.
    pub mail: Option<MailReader>,
}

/// Gives the link what its other end has sent it.
pub(super) type Forward = Box<dyn Fn(Vec<u8>) -> Result<()> + Send>;

/// The connection is read until this is dropped.
pub(super) struct Reading(Arc<Shared>);

struct Shared {
    reader: Mutex<Option<Reader>>,
}

struct Reader {
    incoming: Incoming,
    peer: Arc<Peer>,
    control: Arc<PeerControl>,
    forward: Forward,
    poller: Poller,
    buffer: Box<[u8]>,
    /// The last read of the handshake may have brought the first messages too.
    is_first_turn: bool,
    has_stopped: bool,
}

impl Reading {
    pub fn start(
        poller: &Poller,
        incoming: Incoming,
        peer: &Arc<Peer>,
        control: Arc<PeerControl>,
        forward: Forward,
    ) -> Result<Self> {
        let reader = Reader {
            incoming,
            peer: peer.clone(),
            control,
            forward,
            poller: poller.clone(),
            buffer: vec![0; READ_BYTES].into(),
            is_first_turn: true,
            has_stopped: false,
        };
        let shared = Arc::new(Shared { reader: Mutex::new(Some(reader)) });
        poller.add_with_descriptor(shared.clone(), peer.outbox.socket.as_fd())?;
        Ok(Self(shared))
    }
}

/// The reader goes here and not with the poller's list, since dropping a link can wait for a device.
impl Drop for Reading {
    fn drop(&mut self) {
        let reader = self.0.reader.lock().take();
        if let Some(mut reader) = reader {
            reader.stop();
        }
    }
}

impl Source for Shared {
    fn poll(&self, turn: Turn) -> Polled {
        let Some(mut reader) = self.reader.try_lock() else { return Polled::Running };
        let Some(reader) = &mut *reader else { return Polled::Ended };
        if reader.has_stopped || reader.peer.closing.is_set() {
            reader.stop();
            return Polled::Ended;
        }
        reader.poll(turn).unwrap_or_else(|error| {
            reader.stop();
            reader.control.disconnect(error);
            Polled::Ended
        })
    }

    fn set_sleeping(&self, sleeps: bool) {
        if let Some(Reader { incoming: Incoming { mail: Some(mail), .. }, .. }) = &*self.reader.lock() {
            mail.set_sleeping(sleeps);
        }
    }
}

impl Reader {
    fn stop(&mut self) {
        if !self.has_stopped {
            self.has_stopped = true;
            self.poller.forget(self.peer.outbox.socket.as_fd());
        }
    }

    fn poll(&mut self, turn: Turn) -> Result<Polled> {
        let caught_up = self.peer.outbox.catch_up();
        // Before a failed write is reported, the peer's last words are heard.
        let may_read = turn.is_readable && !(turn.is_helper && self.incoming.mail.is_some());
        let from_socket = if may_read || caught_up.is_err() { self.read_socket() } else { Ok(false) };
        let mut has_news = from_socket == Ok(true) || std::mem::take(&mut self.is_first_turn);
        if let Some(mail) = self.incoming.mail.as_mut().filter(|mail| mail.has_unread()) {
            has_news |= mail.read(self.incoming.frames.tail())?;
        }
        if has_news {
            self.deliver()?;
        }
        if from_socket? {
            return Ok(Polled::Worked);
        }
        let is_caught_up = caught_up?;
        Ok(if has_news {
            Polled::Worked
        } else if is_caught_up {
            Polled::Idle
        } else {
            Polled::Waiting
        })
    }

    /// Whether it has read any bytes of frames.
    fn read_socket(&mut self) -> Result<bool> {
        match (&self.peer.outbox.socket).read(&mut self.buffer) {
            Ok(0) => Err(lost(io::ErrorKind::UnexpectedEof.into())),
            Ok(_) if self.incoming.mail.is_some() => Ok(false),
            Ok(len) => {
                self.incoming.frames.tail().extend(&self.buffer[..len]);
                Ok(true)
            }
            Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(false)
            }
            // A process that exits with wake-ups unread resets its socket.
            Err(_) if self.incoming.mail.is_some() => Err(lost(io::ErrorKind::UnexpectedEof.into())),
            Err(cause) => Err(lost(cause)),
        }
    }

    /// Messages that arrived together are given to the node together, so that their answers leave together.
    fn deliver(&mut self) -> Result<()> {
        let mut for_node = Vec::new();
        let sorted = self.sort_messages(&mut for_node);
        self.control.deliver(for_node);
        sorted
    }

    fn sort_messages(&mut self, for_node: &mut Vec<Message>) -> Result<()> {
        while let Some(message) = self.incoming.frames.next_frame()? {
            self.peer.watchdog.hear();
            match (message, &self.peer.link) {
                (Message::Chunk(chunk), Link::In(receiver)) => receiver.on_chunk(chunk)?,
                (Message::Credit(slot), Link::Out(sender)) => sender.on_credit(slot)?,
                (Message::WantsCompression(is_wanted), Link::Out(sender)) => {
                    sender.on_compression_wanted(is_wanted)
                }
                (Message::Relay(bytes), _) => {
                    // An end that has failed listens no more. That is no fault of the connection.
                    if let Err(error) = (self.forward)(bytes) {
                        self.control.fail(error);
                    }
                }
                (message @ Message::ToReceiver(_, ToReceiver::Written(_)), Link::In(receiver)) => {
                    receiver.on_written()?;
                    for_node.push(message);
                }
                (Message::Broken(reason), _) => {
                    self.control.note_break(&reason);
                    for_node.push(Message::Broken(reason));
                }
                (message, _) => for_node.push(message),
            }
        }
        Ok(())
    }
}
