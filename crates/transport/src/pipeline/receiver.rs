//! The receiver's half: takes each announced chunk, puts it into its pages, and returns the credit.

use std::pin::pin;
use std::sync::Arc;

use disagg_core::session::Placing;
use disagg_core::staging::Credits;
use disagg_core::wire::{Chunk, Message};
use disagg_core::{Error, Latch, Result, ensure, error};
use disagg_memory::{Copied, CopyJob, End, Region};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::compression::Passage;
use super::operations::Operations;
use super::{Control, Position, Resources, Stage, timed};
use crate::{Direct, Inlet, Payload};

/// Receives chunks over one link. Dropping it stops its readers; chunks being placed still report.
pub struct Receiver {
    shared: Arc<Shared>,
    /// The credits bound these queues.
    streams: Vec<mpsc::UnboundedSender<Announced>>,
}

/// A chunk that has its slot.
struct Announced {
    chunk: Chunk,
    buffer: Region,
    passage: Option<Passage>,
}

struct Shared {
    inlet: Box<dyn Inlet>,
    resources: Resources,
    control: Arc<dyn Control>,
    credits: Mutex<Credits>,
    operations: Operations,
    /// What the sender was last told. It is locked while it is told, so that it hears the changes in their order.
    wants_compression: Mutex<bool>,
    closed: Latch,
}

impl Receiver {
    /// Takes over `inlet`.
    pub fn new(inlet: Box<dyn Inlet>, resources: Resources, control: Arc<dyn Control>) -> Self {
        let shape = inlet.profile().staging.as_ref().map(|(ring, _)| ring.shape());
        let credits = Mutex::new(Credits::new(shape.map_or(0, |shape| shape.slots())));
        let shared = Arc::new(Shared {
            inlet,
            resources,
            control,
            credits,
            operations: Operations::default(),
            wants_compression: Mutex::new(false),
            closed: Latch::default(),
        });
        shared.reconsider_compression();
        let stream = |_| {
            let (queue, chunks) = mpsc::unbounded_channel();
            shared.resources.runtime.spawn(shared.clone().read_stream(chunks));
            queue
        };
        Self { streams: (0..shape.map_or(0, |shape| shape.streams)).map(stream).collect(), shared }
    }

    /// The sender has announced a chunk.
    ///
    /// # Errors
    /// If it does not fit its slot, or the slot is not free.
    pub fn on_chunk(&self, chunk: Chunk) -> Result<()> {
        ensure!(chunk.len > 0, Protocol, "it sent an empty chunk");
        let Some((ring, carriage)) = &self.shared.inlet.profile().staging else {
            return Err(error!(Protocol, "it sent a chunk on a link without a ring"));
        };
        let is_allowed = !chunk.is_compressed || carriage.can_compress();
        ensure!(is_allowed, Protocol, "it sent a compressed chunk on a link that has none");
        if chunk.direct_bytes > 0 {
            self.on_written()?;
        }
        let buffer = ring.slot(chunk.slot, chunk.len)?;
        self.shared.credits.lock().spend(chunk.slot)?;
        let passage = self.shared.resources.judge.time(&chunk, *carriage);
        // The stream has stopped only if the link has failed, which is reported already.
        let _ = self.streams[ring.shape().stream_of(chunk.slot)].send(Announced { chunk, buffer, passage });
        Ok(())
    }

    /// The sender says that a direct write has ended. This makes it visible to the consumer's stream.
    ///
    /// # Errors
    /// If the device fails.
    pub fn on_written(&self) -> Result<()> {
        match self.shared.inlet.profile().direct {
            Direct::Writes { .. } => self.shared.resources.engine.device().flush_remote_writes(),
            _ => Ok(()),
        }
    }

    /// How far the oldest chunk that is being received has come.
    pub fn position(&self) -> Option<Position> {
        self.shared.operations.oldest()
    }

    /// See [`Inlet::broken`].
    pub async fn broken(&self) -> Error {
        self.shared.inlet.broken().await
    }

    /// Stops reading.
    pub fn close(&self) {
        self.shared.closed.set();
    }

    /// Stops reading, and resolves once the sender cannot reach our pages.
    pub fn fence(&self) -> impl Future<Output = ()> + Send + use<> {
        self.close();
        let shared = self.shared.clone();
        async move { shared.inlet.fence().await }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    async fn read_stream(self: Arc<Self>, mut chunks: mpsc::UnboundedReceiver<Announced>) {
        while let Some(Announced { chunk, buffer, passage }) = chunks.recv().await
            && !self.closed.is_set()
        {
            let mut placing = self.control.place(&chunk);
            let payload = match self.payload(&chunk, &buffer, placing.as_ref()) {
                Ok(payload) => Arc::new(payload),
                Err(error) => return self.finish(&chunk, placing.is_some(), Err(error)),
            };
            let received = self.receive(&chunk, &payload, &mut placing).await;
            if let Some(passage) = passage.filter(|_| received == Ok(true)) {
                passage.arrive();
                self.reconsider_compression();
            }
            match (received, placing) {
                (Ok(true), Some(placing)) if !payload.is_in_place() => {
                    self.resources.runtime.spawn(self.clone().scatter(chunk, buffer, placing));
                }
                (received, placing) => self.finish(&chunk, placing.is_some(), received),
            }
        }
    }

    fn reconsider_compression(&self) {
        let mut told = self.wants_compression.lock();
        let is_wanted = self.resources.judge.wants_compression(self.inlet.profile());
        if *told != is_wanted {
            *told = is_wanted;
            self.control.ask_for_compression(is_wanted);
        }
    }

    fn payload(&self, chunk: &Chunk, buffer: &Region, placing: Option<&Placing>) -> Result<Payload> {
        let range = chunk.offset..chunk.offset.saturating_add(chunk.len);
        if let (Some((_, carriage)), Some(placing)) = (&self.inlet.profile().staging, placing)
            && !chunk.is_compressed
            && let Some(in_place) = Payload::in_place(*carriage, buffer, &self.pages(placing), range)
        {
            return Ok(in_place);
        }
        buffer.slice(0..chunk.wire_len()).map(Payload::in_slot)
    }

    /// Whether the chunk arrived. If its request ends meanwhile, the pages are given up at once.
    async fn receive(
        &self,
        chunk: &Chunk,
        payload: &Arc<Payload>,
        placing: &mut Option<Placing>,
    ) -> Result<bool> {
        let mut receiving = pin!(async {
            let receive = self.operations.track(Some(payload), self.inlet.receive(chunk.slot, payload));
            tokio::select! {
                biased;
                () = self.closed.wait() => Ok(false),
                received = receive => received.and_then(|()| payload.check_moved()).map(|()| true),
            }
        });
        if let Some(Placing { halt, .. }) = placing.clone() {
            tokio::select! {
                biased;
                () = halt.wait() => {}
                received = &mut receiving => return received,
            }
            payload.withdraw();
            *placing = None;
            self.control.placed(chunk, false);
        }
        receiving.await
    }

    async fn scatter(self: Arc<Self>, chunk: Chunk, buffer: Region, placing: Placing) {
        let copying = async {
            buffer.device().flush_remote_writes()?;
            let range = chunk.offset..chunk.offset + chunk.len;
            let job = CopyJob::new(End::Packed(buffer), self.pages(&placing), range, placing.halt)?;
            let job = job.with_ticket(placing.ticket);
            let engine = &self.resources.engine;
            if chunk.is_compressed {
                engine.scatter_compressed(job).await
            } else {
                engine.copy_chunk(job).await
            }
        };
        let copied = timed(&*self.control, Stage::Scatter, copying).await;
        self.finish(&chunk, true, copied.map(|copied| copied == Copied::All));
    }

    fn finish(&self, chunk: &Chunk, was_placing: bool, placed: Result<bool>) {
        if was_placing {
            self.control.placed(chunk, placed == Ok(true));
        }
        match placed.and_then(|_| self.credits.lock().repay(chunk.slot)) {
            Ok(()) if self.closed.is_set() => {}
            Ok(()) => self.control.send(Message::Credit(chunk.slot)),
            Err(error) => {
                self.closed.set();
                self.control.fail(error);
            }
        }
    }

    fn pages(&self, placing: &Placing) -> End {
        End::Pages(self.resources.pools.clone(), placing.destination.clone())
    }
}
