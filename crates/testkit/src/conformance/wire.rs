//! Stands in for the control connection and the sessions, and keeps a record of what the pipeline tells them.

use std::collections::BTreeMap;
use std::sync::Arc;

use disagg_core::planner::{Area, View};
use disagg_core::schedule::Ticket;
use disagg_core::session::{Delivery, Placing};
use disagg_core::wire::{Chunk, Message, TransferId};
use disagg_core::{Error, Halt, Result};
use disagg_transport::pipeline::Control;
use tokio::sync::{mpsc, watch};

/// One write, as both ends' sessions would see it.
#[derive(Debug)]
pub(super) struct Slice {
    pub transfer: TransferId,
    pub area: Area,
    pub ticket: Ticket,
    pub destination: Arc<View>,
    /// The receiver's.
    pub halt: Halt,
    /// How it ended on the sender.
    pub end: Option<Result<Delivery>>,
    /// The length of each chunk that was placed, by its offset.
    pub placed: BTreeMap<u64, u64>,
}

impl Slice {
    pub fn has_arrived(&self) -> bool {
        let placed_bytes: u64 = self.placed.values().sum();
        match self.end {
            Some(Ok(Delivery::Direct)) => true,
            Some(Ok(Delivery::Staged)) => placed_bytes == self.destination.len(),
            Some(Ok(Delivery::Mixed { direct_bytes })) => {
                direct_bytes + placed_bytes == self.destination.len()
            }
            _ => false,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Record {
    pub slices: Vec<Slice>,
    /// The transfer of each chunk notice, in the order sent.
    pub notices: Vec<TransferId>,
    /// The credits that have reached the sender.
    pub credits: usize,
    /// How many chunks are being placed, and so may touch the receiver's pages.
    pub placing: usize,
    pub failures: Vec<Error>,
    /// What the pipeline must never do, even on a broken link.
    pub violations: Vec<String>,
}

impl Record {
    fn slice(&mut self, chunk: &Chunk) -> Option<&mut Slice> {
        let owns = |slice: &&mut Slice| (slice.transfer, &slice.area) == (chunk.transfer, &chunk.area);
        self.slices
            .iter_mut()
            .rev()
            .find(owns)
            .filter(|slice| chunk.offset + chunk.len <= slice.destination.len())
    }

    /// Whether every chunk that was announced has been credited.
    pub fn is_drained(&self) -> bool {
        self.credits == self.notices.len()
    }
}

pub(super) struct Wire {
    pub record: watch::Sender<Record>,
    pub notices: mpsc::UnboundedSender<Chunk>,
    pub credits: mpsc::UnboundedSender<u32>,
}

impl Control for Wire {
    fn send(&self, message: Message) {
        self.record.send_modify(|record| match message {
            Message::Chunk(chunk) => {
                record.notices.push(chunk.transfer);
                let _ = self.notices.send(chunk);
            }
            Message::Credit(slot) => {
                let _ = self.credits.send(slot);
            }
            other => record.violations.push(format!("it sent {other:?}")),
        });
    }

    fn fail(&self, error: Error) {
        self.record.send_modify(|record| record.failures.push(error));
    }

    fn place(&self, chunk: &Chunk) -> Option<Placing> {
        let mut placing = None;
        self.record.send_modify(|record| {
            let Some(Slice { destination, ticket, halt, .. }) = record.slice(chunk) else {
                return record.violations.push(format!("{chunk:?} lies in no slice"));
            };
            if !halt.is_set() {
                placing =
                    Some(Placing { destination: destination.clone(), ticket: *ticket, halt: halt.clone() });
                record.placing += 1;
            }
        });
        placing
    }

    fn placed(&self, chunk: &Chunk, placed: bool) {
        self.record.send_modify(|record| {
            let repeated = match record.slice(chunk) {
                Some(slice) if placed => slice.placed.insert(chunk.offset, chunk.len).is_some(),
                _ => false,
            };
            match record.placing.checked_sub(1) {
                Some(left) if !repeated => record.placing = left,
                _ => record.violations.push(format!("{chunk:?} was reported twice")),
            }
        });
    }
}
