//! The sender's direct path: cuts slices into batches of runs, which a library writes from page to page.

use std::ops::Range;
use std::sync::Arc;

use disagg_core::schedule::{Piece, Schedule};
use disagg_core::session::{Delivery, Write};
use disagg_core::{Latch, Result};
use parking_lot::Mutex;

use super::Resources;
use super::operations::Operations;
use super::paths::for_each_run;
use super::slice::{Done, Slice};
use crate::Outlet;

/// Bounds a batch's list of runs, and how long a halt waits.
const BATCH_BYTES: u64 = 16 << 20;
/// The link works on some batches while others are flushed. An urgent request waits for no more than this.
const BYTES_IN_FLIGHT: u64 = 4 * BATCH_BYTES;

pub(super) struct DirectWriter {
    outlet: Arc<Box<dyn Outlet>>,
    operations: Arc<Operations>,
    resources: Resources,
    state: Mutex<State>,
    closed: Latch,
}

#[derive(Default)]
struct State {
    waiting: Schedule<Arc<Slice>>,
    bytes_in_flight: u64,
}

impl DirectWriter {
    pub fn new(outlet: Arc<Box<dyn Outlet>>, operations: Arc<Operations>, resources: Resources) -> Arc<Self> {
        Arc::new(Self { outlet, operations, resources, state: Mutex::default(), closed: Latch::default() })
    }

    pub fn close(&self) {
        self.closed.set();
    }

    /// Writes those `ranges` of the slice's packed order.
    pub fn write(self: &Arc<Self>, write: Write, ranges: Vec<Range<u64>>, done: Done) {
        let ticket = write.ticket;
        let slice = Slice::new(write, &ranges, Delivery::Direct, done);
        let is_given_up = slice.is_given_up(&self.closed);
        for range in ranges {
            self.state.lock().waiting.push(ticket, slice.clone(), range);
        }
        drop(slice);
        self.start_batches();
        let writer = self.clone();
        self.resources.runtime.spawn(async move {
            if is_given_up.await {
                let pieces = writer.state.lock().waiting.remove(ticket);
                drop(pieces);
            }
        });
    }

    fn start_batches(self: &Arc<Self>) {
        while !self.closed.is_set() {
            let mut state = self.state.lock();
            if state.bytes_in_flight >= BYTES_IN_FLIGHT {
                return;
            }
            let Some(batch) = state.waiting.pop(BATCH_BYTES) else { return };
            state.bytes_in_flight += batch.bytes();
            drop(state);
            let writer = self.clone();
            self.resources.runtime.spawn(async move {
                batch.item.note(writer.write_batch(&batch).await);
                writer.state.lock().bytes_in_flight -= batch.bytes();
                writer.start_batches();
            });
        }
    }

    /// Gives the bytes that it has written. It must not be dropped half way.
    async fn write_batch(&self, batch: &Piece<Arc<Slice>>) -> Result<u64> {
        let Write { source, destination, halt, .. } = &batch.item.write;
        let Some(destination) = destination else { return Ok(0) };
        let turn = self.resources.cap.wait_for_turn(&**self.outlet, batch.bytes(), halt, &self.closed).await;
        if turn.is_none() || halt.is_set() || batch.item.has_failed() {
            return Ok(0);
        }
        let mut runs = Vec::new();
        for_each_run(source, destination, batch.range.clone(), |run| runs.push(run));
        self.operations.track(None, self.outlet.write(&runs)).await?;
        Ok(batch.bytes())
    }
}
