//! Decides whose bytes move next. A staging ring, a link's direct writes and both copy engines each keep one.
//!
//! A higher priority always goes first. Transfers of one priority take turns, a piece each, so that a large one
//! starves no small one. Within a transfer, work goes in the order in which it came.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, Range};

use crate::session::{PeerId, Serial};

/// Whose work something is, and how urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// The request's [priority](crate::request::RequestParams::with_priority).
    pub priority: i32,
    /// The transfer's connection.
    pub peer: PeerId,
    /// Its [serial](crate::wire::TransferId::serial) there.
    pub serial: Serial,
}

impl Ticket {
    /// For work that no session has asked for. Those with different numbers take turns.
    pub const fn numbered(serial: u64) -> Self {
        Self { priority: 0, peer: PeerId(0), serial: Serial(serial) }
    }
}

/// Some bytes of one item of work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece<T> {
    /// What was pushed.
    pub item: T,
    /// Its bytes, in the packed order.
    pub range: Range<u64>,
}

impl<T> Piece<T> {
    /// How many bytes it has.
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// A transfer's place in the queue. The lowest turn goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    priority: Reverse<i32>,
    number: u64,
}

#[derive(Debug)]
struct Waiting<T> {
    turn: Turn,
    pieces: VecDeque<Piece<T>>,
}

/// Work that waits for its turn.
#[derive(Debug)]
pub struct Schedule<T> {
    turns: BTreeMap<Turn, Ticket>,
    waiting: BTreeMap<Ticket, Waiting<T>>,
    turns_given: u64,
    /// Where the next [`sweep`](Self::sweep) goes on.
    last_swept: Option<Ticket>,
}

impl<T> Default for Schedule<T> {
    fn default() -> Self {
        Self { turns: BTreeMap::new(), waiting: BTreeMap::new(), turns_given: 0, last_swept: None }
    }
}

impl<T: Clone> Schedule<T> {
    /// Queues `range` of `item`, which must not be empty.
    pub fn push(&mut self, ticket: Ticket, item: T, range: Range<u64>) {
        let piece = Piece { item, range };
        match self.waiting.get_mut(&ticket) {
            Some(waiting) => waiting.pieces.push_back(piece),
            None => self.queue_at_back(ticket, VecDeque::from([piece])),
        }
    }

    /// How many transfers wait.
    pub fn len(&self) -> usize {
        self.turns.len()
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// All that is left of the item whose turn it is.
    pub fn peek(&self) -> Option<&Piece<T>> {
        self.waiting.get(self.turns.values().next()?)?.pieces.front()
    }

    /// Takes at most `most` bytes of the item whose turn it is.
    pub fn pop(&mut self, most: u64) -> Option<Piece<T>> {
        let (_, ticket) = self.turns.pop_first()?;
        let mut pieces = self.waiting.remove(&ticket)?.pieces;
        let mut piece = pieces.pop_front()?;
        if piece.bytes() > most {
            let cut = piece.range.start + most;
            pieces.push_front(Piece { item: piece.item.clone(), range: cut..piece.range.end });
            piece.range.end = cut;
        }
        if !pieces.is_empty() {
            self.queue_at_back(ticket, pieces);
        }
        Some(piece)
    }

    /// Takes out what is left of a transfer.
    pub fn remove(&mut self, ticket: Ticket) -> Vec<Piece<T>> {
        let Some(Waiting { turn, pieces }) = self.waiting.remove(&ticket) else { return Vec::new() };
        self.turns.remove(&turn);
        pieces.into()
    }

    /// Looks at one transfer, another with each call, and takes it out if its next item is unwanted.
    ///
    /// Whoever calls this before each turn finds a cancelled transfer even if higher priorities never give it one.
    pub fn sweep(&mut self, is_unwanted: impl Fn(&T) -> bool) -> Vec<Piece<T>> {
        let after = self.last_swept.map_or(Bound::Unbounded, Bound::Excluded);
        let next = self.waiting.range((after, Bound::Unbounded)).next().or(self.waiting.first_key_value());
        let Some((&ticket, waiting)) = next else { return Vec::new() };
        self.last_swept = Some(ticket);
        if !waiting.pieces.front().is_some_and(|piece| is_unwanted(&piece.item)) {
            return Vec::new();
        }
        let (unwanted, wanted): (Vec<_>, Vec<_>) =
            self.remove(ticket).into_iter().partition(|piece| is_unwanted(&piece.item));
        for Piece { item, range } in wanted {
            self.push(ticket, item, range);
        }
        unwanted
    }

    fn queue_at_back(&mut self, ticket: Ticket, pieces: VecDeque<Piece<T>>) {
        self.turns_given += 1;
        let turn = Turn { priority: Reverse(ticket.priority), number: self.turns_given };
        self.turns.insert(turn, ticket);
        self.waiting.insert(ticket, Waiting { turn, pieces });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(schedule: &mut Schedule<&'static str>) -> Vec<(&'static str, Range<u64>)> {
        std::iter::from_fn(|| schedule.pop(10)).map(|piece| (piece.item, piece.range)).collect()
    }

    #[test]
    fn a_small_transfer_waits_for_one_piece_of_a_large_one() {
        let mut schedule = Schedule::default();
        schedule.push(Ticket::numbered(1), "large", 0..25);
        schedule.push(Ticket::numbered(1), "its next slice", 0..1);
        schedule.push(Ticket::numbered(2), "small", 0..3);
        schedule.push(Ticket::numbered(3), "cancelled", 0..3);
        assert_eq!(schedule.remove(Ticket::numbered(3)), [Piece { item: "cancelled", range: 0..3 }]);
        assert_eq!(
            drain(&mut schedule),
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
    fn a_higher_priority_overtakes_work_that_has_begun_and_a_lower_one_waits() {
        let ticket = |serial, priority| Ticket { priority, ..Ticket::numbered(serial) };
        let mut schedule = Schedule::default();
        schedule.push(ticket(1, -1), "patient", 0..1);
        schedule.push(ticket(2, 0), "plain", 0..15);
        assert_eq!(schedule.pop(10), Some(Piece { item: "plain", range: 0..10 }));
        schedule.push(ticket(3, 1), "urgent", 0..15);
        assert_eq!(schedule.peek(), Some(&Piece { item: "urgent", range: 0..15 }));
        assert_eq!(
            drain(&mut schedule),
            [("urgent", 0..10), ("urgent", 10..15), ("plain", 10..15), ("patient", 0..1)]
        );
    }

    #[test]
    fn sweeping_finds_unwanted_work_that_never_has_a_turn() {
        let ticket = |serial, priority| Ticket { priority, ..Ticket::numbered(serial) };
        let mut schedule = Schedule::default();
        schedule.push(ticket(1, 1), "urgent", 0..10);
        schedule.push(ticket(2, 0), "cancelled", 0..1);
        schedule.push(ticket(2, 0), "wanted", 0..2);
        schedule.push(ticket(2, 0), "cancelled", 0..3);
        let swept = Vec::from_iter((0..2).flat_map(|_| schedule.sweep(|item| *item == "cancelled")));
        assert_eq!(swept, [0..1, 0..3].map(|range| Piece { item: "cancelled", range }));
        assert_eq!(drain(&mut schedule), [("urgent", 0..10), ("wanted", 0..2)]);
    }
}
