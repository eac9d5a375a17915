//! The receiver's task. It takes a batch into the ring whether or not a request still wants it, so that the
//! sender's kernel waits for nothing else.

use std::convert::Infallible;

use disagg_core::{Error, Result};
use tokio::sync::{mpsc, oneshot};

use super::cache::CacheHandle;
use super::peer::{Message, PATIENCE, Peer};
use super::{Parts, Pipe};
use crate::communicator::Role;
use crate::sys::UniqueId;

pub(super) struct Receiving {
    pub parts: Parts,
    pub peer: Peer,
    /// For each slot, the length of the chunk that has landed in it.
    pub slots: Vec<mpsc::Sender<u64>>,
}

impl Receiving {
    /// Waits for the sender to want a communicator.
    pub async fn open(&mut self) -> Result<(Box<dyn Pipe>, CacheHandle)> {
        let id = match self.peer.next().await? {
            Message::Open(id) => UniqueId { internal: id.into_array() },
            other => return Err(other.out_of_turn()),
        };
        let cache_handle = self.parts.cache.admit();
        let pipe = self.peer.during(PATIENCE, self.parts.backend.join(id, Role::Receiver)).await??;
        Ok((pipe, cache_handle))
    }

    pub async fn run(&mut self, mut open: (Box<dyn Pipe>, CacheHandle)) -> Result<Infallible> {
        loop {
            let landed = self.serve(open).await?;
            self.peer.send(Message::Closed { landed })?;
            open = self.open().await?;
        }
    }

    /// Returns how many chunks have landed, once the sender has closed the communicator.
    async fn serve(&mut self, (mut pipe, cache_handle): (Box<dyn Pipe>, CacheHandle)) -> Result<u64> {
        let mut landed = 0;
        let mut asked = false;
        loop {
            let batch = tokio::select! {
                biased;
                message = self.peer.next() => match message? {
                    Message::Batch(batch) => batch,
                    Message::Close => return Ok(landed),
                    other => return Err(other.out_of_turn()),
                },
                () = cache_handle.eviction(), if !asked => {
                    self.peer.send(Message::Evict)?;
                    asked = true;
                    continue;
                }
            };
            let receiving = pipe.transfer(batch.buffers(&self.parts.ring)?, oneshot::channel().0);
            if let Err(setback) = self.peer.during(batch.allowance(), receiving).await? {
                self.abandon(pipe, setback).await?;
                return Ok(landed);
            }
            // The bytes count only once the sender confirms them: an aborted kernel may have sent stale ones.
            match self.peer.next().await? {
                Message::Sent => {}
                Message::Close => return Ok(landed),
                other => return Err(other.out_of_turn()),
            }
            for (slot, len) in batch.chunks {
                self.slots[slot as usize].send(len).await.map_err(|_| super::dropped())?;
                landed += 1;
            }
        }
    }

    /// Aborts the communicator, and waits for the sender to close it. The old kernel must be gone before the next
    /// communicator fills the same slots.
    async fn abandon(&mut self, pipe: Box<dyn Pipe>, setback: Error) -> Result<()> {
        self.peer.send(Message::Setback(setback))?;
        self.peer.during(PATIENCE, pipe.abort()).await??;
        loop {
            match self.peer.next().await? {
                Message::Batch(_) | Message::Sent => {}
                Message::Close => return Ok(()),
                other => return Err(other.out_of_turn()),
            }
        }
    }
}
