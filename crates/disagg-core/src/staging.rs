//! The bookkeeping of a staging ring: which slots have credit, and whose chunk goes next.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::wire::TransferId;
use crate::{Result, ensure};

/// The size of a link's staging ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RingShape {
    /// Ordered streams that move chunks side by side: 1 to 64.
    pub streams: u32,
    /// Slots for each stream, 1 to 8, so that gather, wire and scatter overlap.
    pub depth: u32,
    /// The size of a slot, and so of the largest chunk: 64 bytes to 256 MiB.
    pub slot_bytes: u64,
}

impl RingShape {
    /// `depth` slots of `slot_bytes` for each of `streams`.
    pub const fn new(streams: u32, depth: u32, slot_bytes: u64) -> Self {
        Self { streams, depth, slot_bytes }
    }

    /// The slots of all streams.
    pub fn slots(self) -> u32 {
        self.streams * self.depth
    }

    /// The stream that carries a slot's chunks.
    pub fn stream_of(self, slot: u32) -> usize {
        (slot % self.streams) as usize
    }

    /// The largest ring that both ends want.
    ///
    /// # Errors
    /// If it is outside the limits.
    #[doc(hidden)]
    pub fn meet(self, other: Self) -> Result<Self> {
        let (streams, depth, slot_bytes) = (
            self.streams.min(other.streams),
            self.depth.min(other.depth),
            self.slot_bytes.min(other.slot_bytes),
        );
        ensure!((1..=64).contains(&streams), Invalid, "a link has 1 to 64 streams, not {streams}");
        ensure!((1..=8).contains(&depth), Invalid, "a stream has 1 to 8 chunks in flight, not {depth}");
        ensure!(
            (64..=256 << 20).contains(&slot_bytes),
            Invalid,
            "a chunk has 64 bytes to 256 MiB, not {slot_bytes}"
        );
        Ok(Self { streams, depth, slot_bytes })
    }
}

/// Which slots of a ring are out on credit. Each end keeps one, so that neither trusts the other's count.
#[derive(Debug)]
pub struct Credits {
    lent: Vec<bool>,
}

impl Credits {
    /// A ring of `slots` free slots.
    pub fn new(slots: u32) -> Self {
        Self { lent: vec![false; slots as usize] }
    }

    /// Whether a slot is free.
    pub fn is_free(&self, slot: u32) -> bool {
        self.lent.get(slot as usize) == Some(&false)
    }

    /// Marks a slot as holding a chunk.
    ///
    /// # Errors
    /// If it holds one already, or does not exist.
    pub fn lend(&mut self, slot: u32) -> Result<()> {
        ensure!(self.is_free(slot), Protocol, "staging slot {slot} was used without credit");
        self.lent[slot as usize] = true;
        Ok(())
    }

    /// Frees a slot.
    ///
    /// # Errors
    /// If it held no chunk.
    pub fn repay(&mut self, slot: u32) -> Result<()> {
        ensure!(
            self.lent.get(slot as usize) == Some(&true),
            Protocol,
            "staging slot {slot} was credited twice"
        );
        self.lent[slot as usize] = false;
        Ok(())
    }
}

/// Slices that wait for slots. Transfers take turns chunk by chunk, so that a large one starves no small
/// one; within a transfer, slices go in order.
#[derive(Debug)]
pub struct ChunkQueue<T> {
    turns: VecDeque<TransferId>,
    slices: BTreeMap<TransferId, VecDeque<(T, Range<u64>)>>,
}

impl<T> Default for ChunkQueue<T> {
    fn default() -> Self {
        Self { turns: VecDeque::new(), slices: BTreeMap::new() }
    }
}

impl<T: Clone> ChunkQueue<T> {
    /// Queues a slice of `len` bytes.
    pub fn push(&mut self, transfer: TransferId, slice: T, len: u64) {
        let slices = self.slices.entry(transfer).or_default();
        if slices.is_empty() {
            self.turns.push_back(transfer);
        }
        slices.push_back((slice, 0..len));
    }

    /// Whether no slice waits.
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// The next chunk, of at most `most` bytes.
    pub fn pop(&mut self, most: u64) -> Option<(T, Range<u64>)> {
        let transfer = self.turns.pop_front()?;
        let slices = self.slices.get_mut(&transfer)?;
        let (slice, rest) = slices.pop_front()?;
        let end = rest.end.min(rest.start + most);
        if end < rest.end {
            slices.push_front((slice.clone(), end..rest.end));
        }
        if slices.is_empty() {
            self.slices.remove(&transfer);
        } else {
            self.turns.push_back(transfer);
        }
        Some((slice, rest.start..end))
    }

    /// Takes out what is left of a transfer.
    pub fn remove(&mut self, transfer: TransferId) -> Vec<T> {
        let slices = self.slices.remove(&transfer).unwrap_or_default();
        if !slices.is_empty() {
            self.turns.retain(|other| *other != transfer);
        }
        slices.into_iter().map(|(slice, _)| slice).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transfer(serial: u64) -> TransferId {
        TransferId { request: serial.into(), attempt: 0, serial, nonce: None }
    }

    #[test]
    fn a_small_transfer_waits_for_one_chunk_of_a_large_one() {
        let mut queue = ChunkQueue::default();
        queue.push(transfer(1), "large", 25);
        queue.push(transfer(1), "its next slice", 1);
        queue.push(transfer(2), "small", 3);
        queue.push(transfer(3), "cancelled", 3);
        assert_eq!(queue.remove(transfer(3)), ["cancelled"]);
        let order: Vec<_> = std::iter::from_fn(|| queue.pop(10)).collect();
        assert_eq!(
            order,
            [
                ("large", 0..10),
                ("small", 0..3),
                ("large", 10..20),
                ("large", 20..25),
                ("its next slice", 0..1)
            ]
        );
    }

    #[test]
    fn a_slot_is_lent_and_repaid_once_each() {
        let mut credits = Credits::new(2);
        assert!(credits.repay(0).is_err() && credits.lend(2).is_err() && credits.repay(2).is_err());
        credits.lend(0).unwrap();
        assert!(credits.lend(0).is_err());
        credits.repay(0).unwrap();
        assert!(credits.is_free(0));
    }
}
