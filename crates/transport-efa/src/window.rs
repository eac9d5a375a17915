//! Numbered writes that end in any order.

use disagg_core::{Result, ensure};

/// The most writes in flight on a rail: 32 MiB in pieces of 32 KiB, which is 0.6 ms of a 400 Gb/s NIC. It is a
/// power of two, so that a number's low bits name its place.
pub const MAX_WINDOW: usize = 1024;

/// Set in a write's completion data if the sender waits to hear of it. The other 31 bits are its number.
const ASKS: u32 = 1 << 31;

/// The completion data of a write.
pub fn tag(number: u64, asks: bool) -> u32 {
    number as u32 & !ASKS | if asks { ASKS } else { 0 }
}

/// Counts how many writes have ended, from the first on and with no gap.
pub struct Window {
    ended: u64,
    /// For each write that has ended ahead of its turn, whether it asks.
    early: Box<[Option<bool>; MAX_WINDOW]>,
}

impl Window {
    pub fn new() -> Self {
        Self { ended: 0, early: Box::new([None; MAX_WINDOW]) }
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    /// Notes a write by its tag. Returns whether the count has passed one that asks.
    pub fn note(&mut self, tag: u32) -> Result<bool> {
        let lead = tag.wrapping_sub(self.ended as u32) & !ASKS;
        ensure!((lead as usize) < MAX_WINDOW, Protocol, "a write is far out of turn");
        let earlier = self.early[tag as usize % MAX_WINDOW].replace(tag & ASKS != 0);
        ensure!(earlier.is_none(), Protocol, "a write has ended twice");
        let mut asked = false;
        while let Some(asks) = self.early[self.ended as usize % MAX_WINDOW].take() {
            self.ended += 1;
            asked = asked || asks;
        }
        Ok(asked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_asks_is_answered_only_once_all_before_it_have_ended() {
        for first in [0, (1 << 31) - 2, (1 << 32) - 1] {
            let mut window = Window { ended: first, ..Window::new() };
            let mut note = |ahead, asks| (window.note(tag(first + ahead, asks)), window.ended() - first);
            assert_eq!(note(2, true), (Ok(false), 0));
            assert_eq!(note(0, false), (Ok(false), 1));
            assert_eq!(note(3, false), (Ok(false), 1));
            assert_eq!(note(1, false), (Ok(true), 4));
        }
    }

    #[test]
    fn a_repeated_or_distant_write_is_an_error() {
        let mut window = Window::new();
        assert!(window.note(0).is_ok() && window.note(2).is_ok());
        for tag in [0, 2, 1 + MAX_WINDOW as u32, u32::MAX] {
            assert!(window.note(tag).is_err(), "{tag}");
        }
    }
}
