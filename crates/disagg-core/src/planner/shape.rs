//! What the buffers of one band share, and how that cuts a request's tokens into spans.

use std::ops::Range;

use super::{Area, Wanted};
use crate::cache::Strides;
use crate::model::LifeCycle;
use crate::topology::Split;

pub(super) const SOURCE: usize = 0;
pub(super) const DESTINATION: usize = 1;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shape {
    pub life: LifeCycle,
    pub heads: u32,
    pub row_bytes: u64,
    pub opaque: bool,
    pub sides: [Paging; 2],
}

/// How one side pages a band.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Paging {
    pub group: usize,
    pub block_tokens: u32,
    pub blocks: u32,
    pub held: Split,
    pub strides: Strides,
}

/// Tokens that lie together on both sides.
pub(super) struct Cut {
    pub tokens: Range<u32>,
    /// For each side, the first token's block ordinal and its position in that block.
    pub places: [(u32, u32); 2],
}

impl Paging {
    /// The tokens over which the token stride holds.
    pub fn unit(&self) -> u32 {
        self.strides.sub_block.map_or(self.block_tokens, |(tokens, _)| tokens)
    }

    /// The tokens from `position` in a block to the end of its unit.
    fn room(&self, position: u32) -> u32 {
        self.strides.sub_block.map_or(self.block_tokens - position, |(tokens, _)| tokens - position % tokens)
    }
}

impl Shape {
    /// The tokens of `area` that this pair moves.
    pub fn spans(&self, wanted: Wanted, area: &Area) -> impl Iterator<Item = Cut> {
        self.ranges(wanted, area).into_iter().flat_map(|tokens| self.cut(tokens))
    }

    /// How many those are.
    pub fn tokens(&self, wanted: Wanted, area: &Area) -> u64 {
        match self.sides.iter().all(|side| side.held == Split::WHOLE) {
            true => self.ranges(wanted, area).iter().map(|range| range.len() as u64).sum(),
            false => self.spans(wanted, area).map(|span| span.tokens.len() as u64).sum(),
        }
    }

    /// About how many spans the request is cut into, whether this pair holds them or not: at least half.
    pub fn cuts(&self, wanted: Wanted) -> u64 {
        let unit = self.sides[SOURCE].unit().min(self.sides[DESTINATION].unit());
        self.ranges(wanted, &Area::ALL).iter().map(|range| (range.len() as u64).div_ceil(unit.into())).sum()
    }

    /// Those of `rest` that both sides hold, cut wherever either side's block ends. It counts its way through
    /// the blocks, since dividing for each would be most of a request's planning time.
    pub fn cut(&self, mut rest: Range<u32>) -> impl Iterator<Item = Cut> {
        let mut places =
            self.sides.map(|side| (rest.start / side.block_tokens, rest.start % side.block_tokens));
        let spans = std::iter::from_fn(move || {
            let left = rest.end.checked_sub(rest.start).filter(|&left| left > 0)?;
            let len = [SOURCE, DESTINATION]
                .map(|side| self.sides[side].room(places[side].1))
                .into_iter()
                .fold(left, u32::min);
            let span = Cut { tokens: rest.start..rest.start + len, places };
            rest.start += len;
            for (place, side) in places.iter_mut().zip(&self.sides) {
                *place = if place.1 + len == side.block_tokens {
                    (place.0 + 1, 0)
                } else {
                    (place.0, place.1 + len)
                };
            }
            Some(span)
        });
        spans.filter(|span| {
            self.sides.iter().zip(span.places).all(|(side, (ordinal, _))| side.held.takes(ordinal))
        })
    }

    fn ranges(&self, wanted: Wanted, area: &Area) -> [Range<u32>; 2] {
        let ranges = wanted.ranges(self.life, self.sides[DESTINATION].block_tokens);
        match self.life {
            // State goes with the slice that brings its layer's last token.
            LifeCycle::PerRequest if area.tokens.contains(&(wanted.prompt_tokens.saturating_sub(1))) => {
                ranges
            }
            LifeCycle::PerRequest => [0..0, 0..0],
            _ if self.opaque => whole_blocks(ranges, &area.tokens, self.sides[SOURCE].unit()),
            _ => ranges.map(|range| range.start.max(area.tokens.start)..range.end.min(area.tokens.end)),
        }
    }
}

/// An opaque block moves whole, with the slice that brings its last wanted token.
fn whole_blocks([sinks, rest]: [Range<u32>; 2], slice: &Range<u32>, block: u32) -> [Range<u32>; 2] {
    let floor = |token: u32| token / block * block;
    let share_a_block = !sinks.is_empty() && !rest.is_empty() && floor(sinks.end - 1) == floor(rest.start);
    let ranges = if share_a_block { [0..0, sinks.start..rest.end] } else { [sinks, rest] };
    ranges.map(|range| {
        let (start, end) = (range.start.max(slice.start), range.end.min(slice.end));
        match start < end {
            true if end == range.end => floor(start)..end.next_multiple_of(block),
            true => floor(start)..floor(end),
            false => 0..0,
        }
    })
}
