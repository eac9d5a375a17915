//! The sender's task.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;

use disagg_core::{Error, Result, error};
use serde_bytes::ByteArray;
use tokio::sync::{mpsc, oneshot};

use super::cache::CacheHandle;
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
    /// How many chunks this communicator has been given.
    given: u64,
    /// The last of those, up to one for each slot of the ring.
    recent: VecDeque<Offer>,
}

impl Sending {
    pub fn new(parts: Parts, peer: Peer, offers: mpsc::Receiver<Offer>) -> Self {
        Self { parts, peer, offers, due: VecDeque::new(), given: 0, recent: VecDeque::new() }
    }

    pub async fn open(&mut self) -> Result<(Box<dyn Pipe>, CacheHandle)> {
        let cache_handle = self.parts.cache.admit();
        let id = self.parts.backend.unique_id().await?;
        self.peer.send(Message::Open(ByteArray::new(id.internal)))?;
        let pipe = self.peer.during(PATIENCE, self.parts.backend.join(id, Role::Sender)).await??;
        Ok((pipe, cache_handle))
    }

    pub async fn run(
        &mut self,
        (mut pipe, mut cache_handle): (Box<dyn Pipe>, CacheHandle),
    ) -> Result<Infallible> {
        loop {
            let setback = self.serve(&mut *pipe, cache_handle).await?.err();
            if setback.is_some() {
                // A stuck kernel must end now.
                drop(pipe);
                self.close(setback).await?;
            } else {
                // A sound communicator may still have bytes to deliver.
                self.close(None).await?;
                drop(pipe);
            }
            // Make no new communicator until a chunk needs it.
            if self.due.is_empty() {
                tokio::select! {
                    message = self.peer.next() => return Err(message?.out_of_turn()),
                    offer = self.offers.recv() => self.due.push_back(offer.ok_or_else(super::dropped)?),
                }
            }
            (pipe, cache_handle) = self.open().await?;
        }
    }

    /// Returns when the communicator must go. An outer error ends the link, and an inner one only this communicator.
    async fn serve(&mut self, pipe: &mut dyn Pipe, cache_handle: CacheHandle) -> Result<Result<()>> {
        loop {
            tokio::select! {
                biased;
                message = self.peer.next() => match message? {
                    Message::Evict => cache_handle.give_up(),
                    Message::Setback(error) => return Ok(Err(error)),
                    other => return Err(other.out_of_turn()),
                },
                () = async {}, if !self.due.is_empty() => {
                    if let Err(setback) = self.send(pipe).await? {
                        return Ok(Err(setback));
                    }
                }
                offer = self.offers.recv() => self.due.push_back(offer.ok_or_else(super::dropped)?),
                () = cache_handle.eviction() => return Ok(Ok(())),
            }
        }
    }

    /// Sends one batch. Its errors are nested as those of [`serve`](Self::serve).
    async fn send(&mut self, pipe: &mut dyn Pipe) -> Result<Result<()>> {
        let batch = self.next_batch();
        let count = batch.chunks.len();
        let allowance = batch.allowance();
        let (started, start) = oneshot::channel();
        let mut sending = pin!(pipe.transfer(batch.buffers(&self.parts.ring)?, started));
        // The receiver hears of the batch only once our kernel runs, or has ended already.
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
        for offer in self.recent.iter_mut().rev().take(count) {
            if let Some(waiter) = offer.waiter.take() {
                let _ = waiter.send(());
            }
        }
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

    /// Learns which chunks the receiver lacks, and makes them due again. No kernel is waiting, so there is no time
    /// limit, even for a frozen receiver.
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
        let given = std::mem::take(&mut self.given);
        let lost = given.checked_sub(landed).ok_or_else(miscount)?;
        for _ in 0..lost {
            let offer = self.recent.pop_back().ok_or_else(miscount)?;
            if offer.failed_tries + 1 == MAX_TRIES {
                return Err(setback.unwrap_or_else(miscount));
            }
            self.due.push_front(Offer { failed_tries: offer.failed_tries + 1, ..offer });
        }
        self.recent.clear();
        if let Some(setback) = setback {
            tracing::warn!("making an NCCL communicator again: {setback}");
        }
        Ok(())
    }
}
