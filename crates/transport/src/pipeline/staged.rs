//! The sender's staged path: cuts slices into chunks, and gathers and sends one for each free slot.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use disagg_core::planner::Area;
use disagg_core::request::RequestId;
use disagg_core::schedule::Piece;
use disagg_core::session::{Delivery, Serial, Write};
use disagg_core::staging::SendingRing;
use disagg_core::wire::{Chunk, Message, TransferId};
use disagg_core::{Error, ErrorKind, Halt, Latch, Result};
use disagg_memory::{Copied, CopyJob, End, Gathered};
use parking_lot::Mutex;

use super::compression::{Misfits, Passage};
use super::operations::Operations;
use super::paths::bytes_in;
use super::slice::{Done, Slice};
use super::{Control, Resources, Stage, timed};
use crate::{Carriage, Outlet, Payload, Ring};

/// Sessions are numbered from 1, so the receiver finds no place for a chunk of this, and discards it.
const PROBE: TransferId =
    TransferId { request: RequestId(0), nonce: None, is_shared: false, attempt: 0, serial: Serial(0) };

pub(super) struct Staged {
    outlet: Arc<Box<dyn Outlet>>,
    ring: Ring,
    carriage: Carriage,
    resources: Resources,
    control: Arc<dyn Control>,
    operations: Arc<Operations>,
    /// Held from a chunk's notice to the end of its send, so that both go in one order.
    streams: Vec<tokio::sync::Mutex<Stream>>,
    state: Mutex<State>,
    closed: Latch,
}

#[derive(Default)]
struct Stream {
    /// Why a send has stopped half way. Nothing may follow it, since the receiver would take that for its rest.
    tear: Option<Error>,
}

struct State {
    ring: SendingRing<Arc<Slice>>,
    /// Since when chunks have waited for a slot.
    starved: Option<Instant>,
    /// For each slot that waits for its credit.
    passages: Vec<Option<Passage>>,
    receiver_wants_compression: bool,
    misfits: Misfits,
}

impl State {
    fn announce(&mut self, slot: u32, passage: Option<Passage>) -> Result<()> {
        self.ring.announce(slot)?;
        self.passages[slot as usize] = passage;
        Ok(())
    }

    fn on_credit(&mut self, slot: u32) -> Result<()> {
        self.ring.on_credit(slot)?;
        if let Some(passage) = self.passages[slot as usize].take() {
            passage.arrive();
        }
        Ok(())
    }
}

impl Staged {
    pub fn new(
        outlet: Arc<Box<dyn Outlet>>,
        ring: Ring,
        carriage: Carriage,
        resources: Resources,
        control: Arc<dyn Control>,
        operations: Arc<Operations>,
    ) -> Arc<Self> {
        let shape = ring.shape();
        let state = State {
            ring: SendingRing::new(shape),
            starved: None,
            passages: (0..shape.slots()).map(|_| None).collect(),
            receiver_wants_compression: false,
            misfits: Misfits::default(),
        };
        let streams = (0..shape.streams).map(|_| Default::default()).collect();
        Arc::new(Self {
            outlet,
            ring,
            carriage,
            resources,
            control,
            operations,
            streams,
            state: Mutex::new(state),
            closed: Latch::default(),
        })
    }

    pub fn close(&self) {
        self.closed.set();
    }

    /// Sends those `ranges` of the slice's packed order. The rest must be in the receiver's pages already.
    pub fn write(self: &Arc<Self>, write: Write, ranges: Vec<Range<u64>>, done: Done) {
        let ticket = write.ticket;
        let delivery = match write.source.len() - write.start - bytes_in(&ranges) {
            0 => Delivery::Staged,
            direct_bytes => Delivery::Mixed { direct_bytes },
        };
        let slice = Slice::new(write, &ranges, delivery, done);
        let is_given_up = slice.is_given_up(&self.closed);
        // The receiver refuses an empty chunk.
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            self.state.lock().ring.push(ticket, slice.clone(), range);
        }
        drop(slice);
        self.fill_slots();
        let staged = self.clone();
        self.resources.runtime.spawn(async move {
            if is_given_up.await {
                let pieces = staged.state.lock().ring.remove(ticket);
                drop(pieces);
            }
        });
    }

    pub fn on_credit(self: &Arc<Self>, slot: u32) -> Result<()> {
        self.state.lock().on_credit(slot)?;
        self.fill_slots();
        Ok(())
    }

    pub fn on_compression_wanted(&self, is_wanted: bool) {
        self.state.lock().receiver_wants_compression = is_wanted;
    }

    pub fn probe(self: &Arc<Self>) {
        // An idle rank must not put work on the engine's GPU.
        if self.ring.region().device().is_gpu() {
            return;
        }
        let slots = self.state.lock().ring.slots_to_probe();
        for slot in slots {
            let staged = self.clone();
            self.resources
                .runtime
                .spawn(async move { staged.free_slot(slot, staged.send_probe(slot).await) });
        }
    }

    fn fill_slots(self: &Arc<Self>) {
        while !self.closed.is_set() {
            let mut state = self.state.lock();
            let Some((slot, Piece { item: slice, range })) = state.ring.next() else {
                state.starved = state.ring.has_waiting().then(|| state.starved.unwrap_or_else(Instant::now));
                return;
            };
            if let Some(since) = state.starved.take() {
                self.control.spent(Stage::Credit, since.elapsed());
            }
            drop(state);
            let staged = self.clone();
            self.resources.runtime.spawn(async move {
                staged.free_slot(slot, staged.move_chunk(slot, slice, range).await);
            });
        }
    }

    fn free_slot(self: &Arc<Self>, slot: u32, sent: Result<()>) {
        if let Err(error) = sent {
            self.control.fail(error);
        }
        self.state.lock().ring.end(slot);
        self.fill_slots();
    }

    async fn send_probe(&self, slot: u32) -> Result<()> {
        let chunk = Chunk::new(PROBE, Area::ALL, 0..1, slot);
        self.send(chunk, &Payload::in_slot(self.ring.slot(slot, 1)?), &Halt::default()).await
    }

    async fn move_chunk(&self, slot: u32, slice: Arc<Slice>, range: Range<u64>) -> Result<()> {
        let Write { transfer, area, ticket, source, halt, .. } = slice.write.clone();
        let direct_bytes = match slice.delivery {
            Delivery::Mixed { direct_bytes } => direct_bytes,
            _ => 0,
        };
        let chunk = Chunk { direct_bytes, ..Chunk::new(transfer, area, range.clone(), slot) };
        let len = chunk.len;
        let buffer = self.ring.slot(slot, len)?;
        let pages = End::Pages(self.resources.pools.clone(), source);
        let job = |halt| {
            let job = CopyJob::new(pages.clone(), End::Packed(buffer.clone()), range.clone(), halt)?;
            Ok(job.with_ticket(ticket))
        };
        let compresses = self.tries_compression();
        let in_place =
            if compresses { None } else { Payload::in_place(self.carriage, &buffer, &pages, range.clone()) };
        let Some(payload) = in_place else {
            let gathered = self.gather(job(halt.clone()), compresses).await;
            let is_halted = gathered == Ok(Gathered::Plain(Copied::Halted));
            slice.note(gathered.clone().map(|_| if is_halted { 0 } else { len }));
            drop(slice);
            if is_halted {
                return Ok(());
            }
            let chunk = Chunk { is_compressed: gathered? == Gathered::Compressed, ..chunk };
            let payload = Payload::in_slot(buffer.slice(0..chunk.wire_len())?);
            return self.send(chunk, &payload, &halt).await;
        };
        let mut sending = pin!(self.send(chunk, &payload, &halt));
        tokio::select! {
            biased;
            sent = &mut sending => {
                slice.note(sent.clone().map(|()| if halt.is_set() || self.closed.is_set() { 0 } else { len }));
                sent
            }
            () = halt.wait() => {
                // The receiver may still want this chunk, so the rest must be the right bytes.
                self.gather(job(Halt::default()), false).await?;
                payload.withdraw();
                drop(slice);
                sending.await
            }
        }
    }

    fn tries_compression(&self) -> bool {
        let is_wanted_here = self.resources.judge.wants_compression(self.outlet.profile());
        let mut state = self.state.lock();
        is_wanted_here && state.receiver_wants_compression && state.misfits.allow_try()
    }

    async fn gather(&self, job: Result<CopyJob>, compresses: bool) -> Result<Gathered> {
        let engine = &self.resources.engine;
        if !compresses {
            return timed(&*self.control, Stage::Gather, engine.copy_chunk(job?)).await.map(Gathered::Plain);
        }
        let gathered = timed(&*self.control, Stage::Gather, engine.gather_compressed(job?)).await?;
        if gathered != Gathered::Plain(Copied::Halted) {
            self.state.lock().misfits.note(gathered == Gathered::Compressed);
        }
        Ok(gathered)
    }

    async fn send(&self, chunk: Chunk, payload: &Payload, halt: &Halt) -> Result<()> {
        let slot = chunk.slot;
        let in_turn = async {
            let mut stream = self.streams[self.ring.shape().stream_of(slot)].lock().await;
            let wire_bytes = self.outlet.wire_bytes(chunk.wire_len());
            let turn = self.resources.cap.wait_for_turn(&**self.outlet, wire_bytes, halt, &self.closed).await;
            let Some(waited) = turn.filter(|_| !halt.is_set()) else { return Ok(()) };
            let chunk = Chunk { held_back_us: waited.as_micros().try_into().unwrap_or(u32::MAX), ..chunk };
            let passage = self.resources.judge.time(&chunk, self.carriage);
            // The slot is spent even if the send fails, or the rest of the slice would be gathered through it in vain.
            self.state.lock().announce(slot, passage)?;
            if let Some(tear) = &stream.tear {
                return Err(tear.clone());
            }
            // This stays if the send is dropped.
            stream.tear = Some(Error::new(ErrorKind::PeerLost, "a chunk was given up half way"));
            let sent = self.announce_and_carry(chunk, payload).await;
            stream.tear = sent.clone().err();
            sent
        };
        tokio::select! {
            biased;
            () = self.closed.wait() => Ok(()),
            sent = in_turn => sent,
        }
    }

    /// A one-sided chunk is announced once it is there. Any other before, so that its receive gets posted.
    async fn announce_and_carry(&self, chunk: Chunk, payload: &Payload) -> Result<()> {
        let sending = self.carry(chunk.transfer, chunk.slot, payload);
        if self.carriage == Carriage::OneSided {
            sending.await?;
            self.control.send(Message::Chunk(chunk));
            Ok(())
        } else {
            self.control.send(Message::Chunk(chunk));
            sending.await?;
            payload.check_moved()
        }
    }

    async fn carry(&self, transfer: TransferId, slot: u32, payload: &Payload) -> Result<()> {
        let sending = async {
            match self.carriage {
                // The receiver watches these, since it sees each byte arrive. A socket takes them from us in bursts.
                Carriage::InPlace { .. } => self.outlet.send(slot, payload).await,
                _ => self.operations.track(None, self.outlet.send(slot, payload)).await,
            }
        };
        if transfer == PROBE { sending.await } else { timed(&*self.control, Stage::Wire, sending).await }
    }
}
