//! What the buffers of one band share, and which of a request's tokens they move.

use std::cmp::Reverse;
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

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AxisKind {
    Head,
    Token,
    Part,
}

/// One direction through a cell, on one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Its steps.
    pub count: u32,
    /// The bytes from one step to the next.
    pub stride: u64,
}

/// How one side pages a band.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Paging {
    pub(super) group: usize,
    /// The tokens in a block.
    pub block_tokens: u32,
    pub(super) blocks: u32,
    pub(super) held: Split,
    /// The distances within each buffer.
    pub strides: Strides,
}

impl Paging {
    /// The same, without parts if a row of `bytes` lies in one.
    pub(super) fn for_rows_of(mut self, bytes: u64) -> Self {
        self.strides.parts = self.strides.parts.filter(|parts| parts.bytes < bytes);
        self
    }

    /// The tokens over which the token stride holds: a sub-block's, or else a block's.
    pub fn unit(&self) -> u32 {
        self.strides.sub_block.map_or(self.block_tokens, |(tokens, _)| tokens)
    }
}

impl Shape {
    /// The bytes of a row that are contiguous on both sides. The plan sees to it that two sides' parts are equal.
    pub fn unit_bytes(&self) -> u64 {
        self.sides.iter().find_map(|side| side.strides.parts).map_or(self.row_bytes, |parts| parts.bytes)
    }

    /// The axes of a cell, outermost first. They follow the receiver's, since scattered writes cost more than
    /// scattered reads.
    pub fn order(&self) -> [AxisKind; 3] {
        use AxisKind::{Head, Part, Token};
        let written = self.sides[DESTINATION].strides;
        let [outer, inner] = if written.token > written.head { [Token, Head] } else { [Head, Token] };
        if self.unit_bytes() == self.row_bytes {
            return [Part, outer, inner];
        }
        let mut order = [outer, inner, Part];
        order.sort_by_key(|&kind| Reverse(self.axis(DESTINATION, kind).stride));
        order
    }

    /// That of tokens has a count of 1 here, since each span has its own.
    pub fn axis(&self, side: usize, kind: AxisKind) -> Axis {
        let strides = self.sides[side].strides;
        let unit = self.unit_bytes();
        match kind {
            AxisKind::Head => Axis { count: self.heads, stride: strides.head },
            AxisKind::Token => Axis { count: 1, stride: strides.token },
            AxisKind::Part => {
                Axis { count: (self.row_bytes / unit) as u32, stride: strides.byte_offset(unit) }
            }
        }
    }

    /// How far past a buffer's base one side's last block ends.
    pub fn reach(&self, side: usize) -> u64 {
        let Paging { block_tokens, blocks, strides, .. } = self.sides[side];
        let last_block = u64::from(blocks - 1) * strides.block;
        let last_head = u64::from(self.heads.saturating_sub(1)) * strides.head;
        last_block
            + last_head
            + strides.token_offset(block_tokens - 1)
            + strides.byte_offset(self.row_bytes - 1)
            + 1
    }

    /// The tokens of `area` that the receiver wants: its sinks, and then the rest.
    pub fn ranges(&self, wanted: Wanted, area: &Area) -> [Range<u32>; 2] {
        let ranges = wanted.ranges(self.life, self.sides[DESTINATION].block_tokens);
        let rows = self.life.rows_after(area.tokens.start)..self.life.rows_after(area.tokens.end);
        match self.life {
            // State goes with the slice that brings its layer's last token.
            LifeCycle::PerRequest if area.tokens.contains(&(wanted.prompt_tokens.saturating_sub(1))) => {
                ranges
            }
            LifeCycle::PerRequest => [0..0, 0..0],
            _ if self.opaque => whole_blocks(ranges, &rows, self.sides[SOURCE].unit()),
            _ => ranges.map(|range| range.start.max(rows.start)..range.end.min(rows.end)),
        }
    }
}

/// An opaque block moves whole, with the slice that brings its last wanted token.
fn whole_blocks([sinks, rest]: [Range<u32>; 2], slice: &Range<u32>, block: u32) -> [Range<u32>; 2] {
    let floor = |token: u32| token / block * block;
    let share_a_block = !sinks.is_empty() && !rest.is_empty() && floor(sinks.end - 1) == floor(rest.start);
    let ranges = if share_a_block { [0..0, sinks.start..rest.end] } else { [sinks, rest] };
    ranges.map(|range| {
        let start = range.start.max(slice.start);
        let end = range.end.min(slice.end);
        if start >= end {
            0..0
        } else if end == range.end {
            floor(start)..end.next_multiple_of(block)
        } else {
            // The block in which the slice ends waits for a later slice.
            floor(start)..floor(end)
        }
    })
}
