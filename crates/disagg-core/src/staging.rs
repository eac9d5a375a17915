//! The bookkeeping of a staging ring: which slots have credit, and which chunk goes into which.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::schedule::{Piece, Schedule, Ticket};
use crate::{Result, ensure};

const MAX_DEPTH: u32 = 8;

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

    /// The same, deepened to 16 slots if its streams allow. A card needs that many under way however few cores its rank
    /// has, since at 400 Gb/s 32 MiB last only 0.7 ms.
    #[doc(hidden)]
    pub fn for_a_card(self) -> Self {
        Self { depth: self.depth.max(16_u32.div_ceil(self.streams.max(1)).min(MAX_DEPTH)), ..self }
    }

    /// The same with twice the slots, as far as its streams allow.
    #[doc(hidden)]
    pub fn twice_as_deep(self) -> Self {
        Self { depth: self.depth.saturating_mul(2).min(MAX_DEPTH), ..self }
    }

    /// The largest ring that both ends want.
    ///
    /// # Errors
    /// If it is outside the limits.
    #[doc(hidden)]
    pub fn meet(self, other: Self) -> Result<Self> {
        let streams = self.streams.min(other.streams);
        let depth = self.depth.min(other.depth);
        let slot_bytes = self.slot_bytes.min(other.slot_bytes);
        ensure!((1..=64).contains(&streams), Invalid, "a link has 1 to 64 streams, not {streams}");
        ensure!(
            (1..=MAX_DEPTH).contains(&depth),
            Invalid,
            "a stream has 1 to {MAX_DEPTH} chunks in flight, not {depth}"
        );
        ensure!(
            (64..=256 << 20).contains(&slot_bytes),
            Invalid,
            "a chunk has 64 bytes to 256 MiB, not {slot_bytes}"
        );
        Ok(Self { streams, depth, slot_bytes })
    }
}

/// Which slots of a ring hold a chunk that the receiver has not emptied yet. Each end keeps its own record, so that
/// neither has to trust the other's.
#[derive(Debug)]
pub struct Credits {
    spent: Vec<bool>,
}

impl Credits {
    /// A ring of `slots` free slots.
    pub fn new(slots: u32) -> Self {
        Self { spent: vec![false; slots as usize] }
    }

    /// Whether a slot is free.
    pub fn is_free(&self, slot: u32) -> bool {
        self.spent.get(slot as usize) == Some(&false)
    }

    /// Marks a slot as holding a chunk.
    ///
    /// # Errors
    /// If it holds one already, or does not exist.
    pub fn spend(&mut self, slot: u32) -> Result<()> {
        ensure!(self.is_free(slot), Protocol, "staging slot {slot} was used without credit");
        self.spent[slot as usize] = true;
        Ok(())
    }

    /// Frees a slot.
    ///
    /// # Errors
    /// If it held no chunk.
    pub fn repay(&mut self, slot: u32) -> Result<()> {
        ensure!(
            self.spent.get(slot as usize) == Some(&true),
            Protocol,
            "staging slot {slot} was credited twice"
        );
        self.spent[slot as usize] = false;
        Ok(())
    }
}

/// The sender's account of a ring, and the slices that wait for its slots.
///
/// A slot is given a chunk by [`next`](Self::next), and is free again after [`end`](Self::end). If the chunk was
/// [announced](Self::announce) in between, the slot also waits for the receiver's [credit](Self::on_credit).
#[derive(Debug)]
pub struct SendingRing<T> {
    shape: RingShape,
    schedule: Schedule<T>,
    credits: Credits,
    /// The slots that the sender is filling or sending.
    in_use: Vec<bool>,
    /// The streams that have had a chunk since the last probe.
    has_sent: Vec<bool>,
}

impl<T: Clone> SendingRing<T> {
    /// All of its slots are free.
    pub fn new(shape: RingShape) -> Self {
        Self {
            shape,
            schedule: Schedule::default(),
            credits: Credits::new(shape.slots()),
            in_use: vec![false; shape.slots() as usize],
            has_sent: vec![false; shape.streams as usize],
        }
    }

    /// Queues `range` of a slice, which must not be empty.
    pub fn push(&mut self, ticket: Ticket, slice: T, range: Range<u64>) {
        self.schedule.push(ticket, slice, range);
    }

    /// Takes out what is left of a transfer.
    pub fn remove(&mut self, ticket: Ticket) -> Vec<Piece<T>> {
        self.schedule.remove(ticket)
    }

    /// Whether some slice waits for a slot.
    pub fn has_waiting(&self) -> bool {
        !self.schedule.is_empty()
    }

    /// A free slot, and the chunk whose turn it is.
    #[allow(clippy::should_implement_trait)]
    pub fn next(&mut self) -> Option<(u32, Piece<T>)> {
        let slot = (0..self.shape.slots()).find(|&slot| self.is_free(slot))?;
        let chunk = self.schedule.pop(self.shape.slot_bytes)?;
        self.in_use[slot as usize] = true;
        self.has_sent[self.shape.stream_of(slot)] = true;
        Some((slot, chunk))
    }

    /// Takes a slot of each stream that has had no chunk since the last call.
    pub fn slots_to_probe(&mut self) -> Vec<u32> {
        let mut slots = Vec::new();
        // The first slot of each stream has the stream's number.
        for slot in 0..self.shape.streams {
            let has_sent = std::mem::take(&mut self.has_sent[slot as usize]);
            if !has_sent && self.is_free(slot) {
                self.in_use[slot as usize] = true;
                slots.push(slot);
            }
        }
        slots
    }

    /// Spends a slot's credit. Call it just before the receiver is told of the slot's chunk.
    ///
    /// # Errors
    /// If the receiver has not yet emptied the slot of its previous chunk.
    pub fn announce(&mut self, slot: u32) -> Result<()> {
        self.credits.spend(slot)
    }

    /// The sender is done with a slot that it was given.
    pub fn end(&mut self, slot: u32) {
        self.in_use[slot as usize] = false;
    }

    /// The receiver has emptied a slot.
    ///
    /// # Errors
    /// If it held no chunk.
    pub fn on_credit(&mut self, slot: u32) -> Result<()> {
        self.credits.repay(slot)
    }

    fn is_free(&self, slot: u32) -> bool {
        self.credits.is_free(slot) && !self.in_use[slot as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_used_again_only_after_both_its_send_and_its_credit() {
        for credit_comes_first in [true, false] {
            let mut ring = SendingRing::new(RingShape::new(1, 1, 64));
            ring.push(Ticket::numbered(1), (), 0..100);
            assert_eq!(ring.next(), Some((0, Piece { item: (), range: 0..64 })));
            ring.announce(0).unwrap();
            for is_credit in [credit_comes_first, !credit_comes_first] {
                assert_eq!(ring.next(), None);
                if is_credit { ring.on_credit(0).unwrap() } else { ring.end(0) }
            }
            assert_eq!(ring.next(), Some((0, Piece { item: (), range: 64..100 })));
        }
    }

    #[test]
    fn a_slot_is_lent_and_repaid_once_each() {
        let mut credits = Credits::new(2);
        assert!(credits.repay(0).is_err() && credits.spend(2).is_err() && credits.repay(2).is_err());
        credits.spend(0).unwrap();
        assert!(credits.spend(0).is_err());
        credits.repay(0).unwrap();
        assert!(credits.is_free(0));
    }
}
