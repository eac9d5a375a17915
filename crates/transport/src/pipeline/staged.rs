//! The sender's staged path: cuts slices into chunks, and gathers and sends one for each free slot.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use disagg_core::planner::Area;
use disagg_core::request::RequestId;
use disagg_core::session::{Delivery, Write};
use disagg_core::staging::{ChunkQueue, Credits};
use disagg_core::wire::{Chunk, Message, TransferId};
use disagg_core::{Halt, Result};
use disagg_memory::{Copied, CopyJob, End, Region};
use parking_lot::Mutex;

use super::operations::Operations;
use super::{Control, Resources, Stage, timed};
use crate::{Carriage, Outlet, Payload, Ring};

type Done = Box<dyn FnOnce(Result<Delivery>) + Send>;

/// Sessions are numbered from 1, so the receiver finds no place for a chunk of this, and discards it.
const PROBE: TransferId = TransferId { request: RequestId(0), nonce: None, attempt: 0, serial: 0 };

pub(super) struct Staged {
    outlet: Arc<Box<dyn Outlet>>,
    ring: Ring,
    carriage: Carriage,
    resources: Resources,
    control: Arc<dyn Control>,
    operations: Arc<Operations>,
    /// Held from a chunk's notice to the end of its send, so that both go in one order.
    streams: Vec<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
    closed: Halt,
}

struct State {
    queue: ChunkQueue<Arc<Slice>>,
    credits: Credits,
    /// The slots that a task of ours is filling or sending.
    busy: Vec<bool>,
    /// The streams that have had a chunk since the last probe.
    used: Vec<bool>,
    /// Since when chunks have waited for a slot.
    starved: Option<Instant>,
}

/// Whoever may still read the slice's pages holds one of these. The last to let go reports, and so must not
/// hold the state's lock.
struct Slice {
    write: Write,
    /// The bytes that have been neither gathered nor sent, or what went wrong.
    unread: Mutex<Result<u64>>,
    done: Mutex<Option<Done>>,
    ended: Halt,
}

impl State {
    fn is_free(&self, slot: u32) -> bool {
        self.credits.is_free(slot) && !self.busy[slot as usize]
    }
}

impl Slice {
    fn note(&self, read: Result<u64>) {
        let mut unread = self.unread.lock();
        *unread = unread.clone().and_then(|unread| Ok(unread - read?));
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        self.ended.set();
        let result = self
            .unread
            .get_mut()
            .clone()
            .map(|unread| if unread == 0 { Delivery::Staged } else { Delivery::Halted });
        self.done.get_mut().take().into_iter().for_each(|done| done(result.clone()));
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
            queue: ChunkQueue::default(),
            credits: Credits::new(shape.slots()),
            busy: vec![false; shape.slots() as usize],
            used: vec![false; shape.streams as usize],
            starved: None,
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
            closed: Halt::default(),
        })
    }

    pub fn close(&self) {
        self.closed.set();
    }

    pub fn write(self: &Arc<Self>, write: Write, done: Done) {
        // The receiver refuses an empty chunk.
        if write.source.is_empty() {
            return done(Ok(Delivery::Staged));
        }
        let (transfer, len, halt, ended) =
            (write.transfer, write.source.len(), write.halt.clone(), Halt::default());
        let slice =
            Slice { write, unread: Mutex::new(Ok(len)), done: Mutex::new(Some(done)), ended: ended.clone() };
        self.state.lock().queue.push(transfer, Arc::new(slice), len);
        self.fill_slots();
        // A halted slice must not wait in the queue for the credits of a stalled peer.
        let staged = self.clone();
        self.resources.runtime.spawn(async move {
            tokio::select! {
                () = ended.wait() => return,
                () = halt.wait() => {}
                () = staged.closed.wait() => {}
            }
            let _slices = staged.state.lock().queue.remove(transfer);
        });
    }

    pub fn on_credit(self: &Arc<Self>, slot: u32) -> Result<()> {
        self.state.lock().credits.repay(slot)?;
        self.fill_slots();
        Ok(())
    }

    pub fn probe(self: &Arc<Self>) {
        // An idle rank must not put work on the engine's GPU.
        if self.ring.region().device().is_gpu() {
            return;
        }
        let mut state = self.state.lock();
        // The first slot of each stream has the stream's number.
        for slot in 0..self.ring.shape().streams {
            let was_used = std::mem::take(&mut state.used[slot as usize]);
            if !was_used && state.is_free(slot) {
                state.busy[slot as usize] = true;
                let staged = self.clone();
                self.resources
                    .runtime
                    .spawn(async move { staged.free_slot(slot, staged.send_probe(slot).await) });
            }
        }
    }

    fn fill_slots(self: &Arc<Self>) {
        let shape = self.ring.shape();
        while !self.closed.is_set() {
            let mut state = self.state.lock();
            let Some(slot) = (0..shape.slots()).find(|&slot| state.is_free(slot)) else {
                state.starved = state.starved.or_else(|| (!state.queue.is_empty()).then(Instant::now));
                return;
            };
            state.starved.take().inspect(|since| self.control.spent(Stage::Credit, since.elapsed()));
            let Some((slice, range)) = state.queue.pop(shape.slot_bytes) else { return };
            state.busy[slot as usize] = true;
            state.used[shape.stream_of(slot)] = true;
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
        self.state.lock().busy[slot as usize] = false;
        self.fill_slots();
    }

    async fn send_probe(&self, slot: u32) -> Result<()> {
        let chunk = Chunk { transfer: PROBE, area: Area::ALL, offset: 0, len: 1, slot };
        self.send(chunk, &Payload::in_slot(self.ring.slot(slot, 1)?), &Halt::default()).await
    }

    async fn move_chunk(&self, slot: u32, slice: Arc<Slice>, range: Range<u64>) -> Result<()> {
        let Write { transfer, area, source, halt, .. } = slice.write.clone();
        let chunk = Chunk { transfer, area, offset: range.start, len: range.end - range.start, slot };
        let (buffer, pages, len) =
            (self.ring.slot(slot, chunk.len)?, End::Pages(self.resources.pools.clone(), source), chunk.len);
        let in_place = match self.carriage {
            Carriage::InPlace { from } => Payload::in_place(&buffer, &pages, range.clone(), from),
            _ => None,
        };
        let Some(payload) = in_place else {
            let gathered = self.gather(pages, &buffer, range, halt.clone()).await;
            slice.note(gathered.clone().map(|copied| if copied == Copied::All { len } else { 0 }));
            drop(slice);
            return if gathered? == Copied::All {
                self.send(chunk, &Payload::in_slot(buffer), &halt).await
            } else {
                Ok(())
            };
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
                self.gather(pages, &buffer, range, Halt::default()).await?;
                payload.withdraw();
                drop(slice);
                sending.await
            }
        }
    }

    async fn gather(&self, pages: End, buffer: &Region, range: Range<u64>, halt: Halt) -> Result<Copied> {
        let job = CopyJob::new(pages, End::Packed(buffer.clone()), range, halt)?;
        timed(&*self.control, Stage::Gather, self.resources.engine.copy_chunk(job)).await
    }

    async fn send(&self, chunk: Chunk, payload: &Payload, halt: &Halt) -> Result<()> {
        let slot = chunk.slot;
        let in_turn = async {
            let _turn = self.streams[self.ring.shape().stream_of(slot)].lock().await;
            if halt.is_set() {
                return Ok(());
            }
            self.state.lock().credits.lend(slot)?;
            let sending = self.carry(chunk.transfer, slot, payload);
            if self.carriage == Carriage::OneSided {
                sending.await.map(|()| self.control.send(Message::Chunk(chunk)))
            } else {
                self.control.send(Message::Chunk(chunk));
                sending.await.and_then(|()| payload.check_moved())
            }
        };
        tokio::select! {
            biased;
            () = self.closed.wait() => Ok(()),
            sent = in_turn => sent,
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
