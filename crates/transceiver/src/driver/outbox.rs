//! The frames that go out on an open control connection. Any thread may send them, and none ever waits.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use disagg_core::wire::channel::FrameWriter;
use disagg_core::wire::{self, Message};
use disagg_core::{Result, ensure};
use disagg_memory::{MailWriter, Poller};
use parking_lot::Mutex;

use super::Driver;
use super::connection::lost;
use super::egress::Egress;

/// A peer that lets this much pile up is not reading.
const MAX_BACKLOG_BYTES: usize = 4 * wire::MAX_FRAME_BYTES;
/// Between tries at writing the last frames of a connection that closes.
const DRAIN_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Outbox {
    /// It does not block. Beside a mailbox it carries only the bytes that wake a sleeping reader.
    pub socket: TcpStream,
    /// Messages are queued under the node's lock, so encoding them is left to the flush.
    queued: Mutex<Vec<Message>>,
    state: Mutex<State>,
    /// Whether a flush has left bytes behind, or has failed. The poller then goes on with it.
    is_stuck: AtomicBool,
    poller: Poller,
    egress: Arc<Egress>,
}

struct State {
    frames: FrameWriter,
    unsent: Result<Vec<u8>>,
    /// If it is there, it takes the frames instead of the socket.
    mail: Option<MailWriter>,
}

impl Outbox {
    pub fn new(socket: TcpStream, frames: FrameWriter, mail: Option<MailWriter>, driver: &Driver) -> Self {
        let state = Mutex::new(State { frames, unsent: Ok(Vec::new()), mail });
        Self {
            socket,
            queued: Mutex::default(),
            state,
            is_stuck: AtomicBool::new(false),
            poller: driver.poller.clone(),
            egress: driver.egress.clone(),
        }
    }

    /// Queues a message. Returns whether the caller must flush: otherwise someone else is about to.
    pub fn push(&self, message: Message) -> bool {
        let mut queued = self.queued.lock();
        queued.push(message);
        queued.len() == 1
    }

    /// Writes what there is room for, and leaves the rest to the poller.
    pub fn flush(&self) {
        if self.write_some() != Ok(true) {
            self.poller.wake();
        }
    }

    pub fn send(&self, message: Message) {
        if self.push(message) {
            self.flush();
        }
    }

    /// Goes on with what a flush has left behind, and gives whether all of that is written.
    ///
    /// # Errors
    /// If the connection must be closed.
    pub fn catch_up(&self) -> Result<bool> {
        if self.is_stuck.load(Ordering::Relaxed) { self.write_some() } else { Ok(true) }
    }

    /// Resolves once everything is written, or never can be.
    pub async fn drain(&self) {
        while self.write_some() == Ok(false) {
            tokio::time::sleep(DRAIN_PAUSE).await;
        }
    }

    /// Whether nothing is left.
    fn write_some(&self) -> Result<bool> {
        let State { frames, unsent, mail } = &mut *self.state.lock();
        let messages = std::mem::take(&mut *self.queued.lock());
        let is_done = match unsent {
            Ok(bytes) => encode(frames, &messages, bytes)
                .and_then(|()| self.write_from(bytes, mail.as_mut()))
                .map(|()| bytes.is_empty()),
            Err(error) => Err(error.clone()),
        };
        if let Err(error) = &is_done {
            *unsent = Err(error.clone());
        }
        self.is_stuck.store(is_done != Ok(true), Ordering::Relaxed);
        is_done
    }

    fn write_from(&self, bytes: &mut Vec<u8>, mail: Option<&mut MailWriter>) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        if let Some(mail) = mail {
            let written = mail.write(bytes)?;
            self.forget_written(bytes, written);
            if mail.must_wake() {
                // If it cannot be written, the reader has wake-ups enough, or is gone.
                let _ = (&self.socket).write(&[0]);
            }
            return Ok(());
        }
        match (&self.socket).write(bytes) {
            Ok(written) => self.forget_written(bytes, written),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            Err(cause) => return Err(lost(cause)),
        }
        Ok(())
    }

    fn forget_written(&self, bytes: &mut Vec<u8>, written: usize) {
        bytes.drain(..written);
        self.egress.count(written as u64);
    }
}

fn encode(frames: &mut FrameWriter, messages: &[Message], bytes: &mut Vec<u8>) -> Result<()> {
    for message in messages {
        ensure!(bytes.len() <= MAX_BACKLOG_BYTES, PeerLost, "it has stopped reading");
        frames.write(message, bytes)?;
    }
    Ok(())
}

/// The peer then sees an orderly end, even if we have left some of its bytes unread.
impl Drop for Outbox {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}
