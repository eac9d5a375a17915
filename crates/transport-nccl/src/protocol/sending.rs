//! The sender's task.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;

use disagg_core::{Error, Result, error};
use serde_bytes::ByteArray;
use tokio::sync::{mpsc, oneshot};

use super::cache::Seat;
use super::peer::{Message, PATIENCE, Peer};
use super::{Batch, Chunk, MAX_TRIES, Parts, Pipe};
use crate::communicator::Role;

/// A chunk that the receiver may not have yet. Its slot is not refilled before its credit, so it can go again.
pub(super) struct Offer {
    chunk: Chunk,
    failed_tries: u32,
    waiter: Option<oneshot::Sender<()>>,
}

impl Offer {
    /// `waiter` hears when the chunk has left.
    pub fn new(chunk: Chunk, waiter: oneshot::Sender<()>) -> Self {
        Self { chunk, failed_tries: 0, waiter: Some(waiter) }
    }
}

pub(super) struct Sending {
    parts: Parts,
    pub peer: Peer,
    offers: mpsc::Receiver<Offer>,
    /// These go before any new offer.
    due: VecDeque<Offer>,
    /// How many chunks this communicator has been given, and the last of them: a ring's worth.
    given: u64,
    recent: VecDeque<Offer>,
}

impl Sending {
    pub fn new(parts: Parts, peer: Peer, offers: mpsc::Receiver<Offer>) -> Self {
        Self { parts, peer, offers, due: VecDeque::new(), given: 0, recent: VecDeque::new() }
    }

    pub async fn open(&mut self) -> Result<(Box<dyn Pipe>, Seat)> {
        let seat = self.parts.cache.admit();
        let id = self.parts.backend.unique_id().await?;
        self.peer.send(Message::Open(ByteArray::new(id.internal)))?;
        Ok((self.peer.during(PATIENCE, self.parts.backend.join(id, Role::Sender)).await??, seat))
    }

    pub async fn run(&mut self, (mut pipe, mut seat): (Box<dyn Pipe>, Seat)) -> Result<Infallible> {
        loop {
            let setback = self.serve(&mut *pipe, seat).await?.err();
            // A stuck kernel must end now. A sound communicator may still have bytes to deliver.
            let sound = setback.is_none().then_some(pipe);
            self.close(setback).await?;
            drop(sound);
            if self.due.is_empty() {
                tokio::select! {
                    message = self.peer.next() => return Err(message?.out_of_turn()),
                    offer = self.offers.recv() => self.due.push_back(offer.ok_or_else(super::dropped)?),
                }
            }
            (pipe, seat) = self.open().await?;
        }
    }

    /// Returns when the communicator must go. The outer error is the link's, and the inner one its own.
    async fn serve(&mut self, pipe: &mut dyn Pipe, seat: Seat) -> Result<Result<()>> {
        loop {
            tokio::select! {
                biased;
                message = self.peer.next() => match message? {
                    Message::Evict => seat.give_up(),
                    Message::Setback(error) => return Ok(Err(error)),
                    other => return Err(other.out_of_turn()),
                },
                () = async {}, if !self.due.is_empty() => {
                    if let Err(setback) = self.send(pipe).await? {
                        return Ok(Err(setback));
                    }
                }
                offer = self.offers.recv() => self.due.push_back(offer.ok_or_else(super::dropped)?),
                () = seat.eviction() => return Ok(Ok(())),
            }
        }
    }

    async fn send(&mut self, pipe: &mut dyn Pipe) -> Result<Result<()>> {
        let batch = self.next_batch();
        let count = batch.chunks.len();
        let allowance = batch.allowance();
        let (started, start) = oneshot::channel();
        let mut sending = pin!(pipe.transfer(batch.buffers(&self.parts.ring)?, started));
        let starting = async {
            tokio::select! {
                biased;
                Ok(()) = start => Ok(false),
                sent = &mut sending => sent.map(|()| true),
            }
        };
        let is_sent = match self.peer.during(PATIENCE, starting).await? {
            Ok(is_sent) => is_sent,
            Err(setback) => return Ok(Err(setback)),
        };
        self.peer.send(Message::Batch(batch))?;
        if !is_sent && let Err(setback) = self.peer.during(allowance, sending).await? {
            return Ok(Err(setback));
        }
        self.peer.send(Message::Sent)?;
        let waiters = self.recent.iter_mut().rev().take(count).filter_map(|offer| offer.waiter.take());
        waiters.for_each(|waiter| _ = waiter.send(()));
        Ok(Ok(()))
    }

    /// Up to half the ring, so that the rest is refilled meanwhile: 2.7 GB/s over sockets, against 2.4 for all.
    fn next_batch(&mut self) -> Batch {
        let slots = self.parts.ring.shape().slots() as usize;
        let mut batch = Batch::default();
        while batch.chunks.len() < slots.div_ceil(2)
            && let Some(offer) = self.due.pop_front().or_else(|| self.offers.try_recv().ok())
        {
            batch.chunks.push(offer.chunk);
            batch.failed_tries = batch.failed_tries.max(offer.failed_tries);
            self.recent.push_back(offer);
            self.given += 1;
        }
        self.recent.drain(..self.recent.len().saturating_sub(slots));
        batch
    }

    /// Learns what the receiver lacks, and makes that due. No kernel waits, so a frozen one may take its time.
    async fn close(&mut self, mut setback: Option<Error>) -> Result<()> {
        self.peer.send(Message::Close)?;
        let landed = loop {
            match self.peer.next().await? {
                Message::Closed { landed } => break landed,
                Message::Setback(error) => _ = setback.get_or_insert(error),
                Message::Evict => {}
                other => return Err(other.out_of_turn()),
            }
        };
        let miscount = || error!(Protocol, "its nccl link lost count of the chunks");
        for _ in 0..std::mem::take(&mut self.given).checked_sub(landed).ok_or_else(miscount)? {
            let offer = self.recent.pop_back().ok_or_else(miscount)?;
            if offer.failed_tries + 1 == MAX_TRIES {
                return Err(setback.unwrap_or_else(miscount));
            }
            self.due.push_front(Offer { failed_tries: offer.failed_tries + 1, ..offer });
        }
        self.recent.clear();
        setback.inspect(|setback| tracing::warn!("making an NCCL communicator again: {setback}"));
        Ok(())
    }
}
