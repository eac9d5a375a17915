//! What the buffers of one band share, and how that cuts a request's tokens into spans.

use std::ops::Range;

use super::{Area, Span, Wanted};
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

    /// The place that is `tokens` further on, at most at the start of the next block.
    fn advance(&self, (ordinal, position): (u32, u32), tokens: u32) -> (u32, u32) {
        if position + tokens == self.block_tokens { (ordinal + 1, 0) } else { (ordinal, position + tokens) }
    }
}

impl Shape {
    /// The tokens of `area` that this pair moves.
    pub fn spans(&self, wanted: Wanted, area: &Area) -> impl Iterator<Item = Cut> {
        self.ranges(wanted, area).into_iter().flat_map(|tokens| self.cut(tokens))
    }

    /// Where those lie in one side's `blocks`, or the ordinal of the first block that it lacks.
    pub fn locate(
        &self,
        side: usize,
        wanted: Wanted,
        area: &Area,
        blocks: &[Option<u32>],
    ) -> Result<Vec<Span>, u32> {
        let (paging, mut spans, mut tokens_before) = (self.sides[side], Vec::new(), 0);
        for range in self.ranges(wanted, area) {
            spans.reserve(range.len().div_ceil(paging.unit() as usize).min(blocks.len()));
            for Cut { tokens, places: [source, destination] } in self.cut(range) {
                let ((ordinal, position), tokens) =
                    (if side == SOURCE { source } else { destination }, tokens.end - tokens.start);
                let block =
                    blocks.get(ordinal as usize).copied().flatten().filter(|&block| block < paging.blocks);
                let offset = u64::from(block.ok_or(ordinal)?) * paging.strides.block
                    + paging.strides.token_offset(position);
                spans.push(Span { offset, tokens_before, tokens });
                tokens_before += tokens;
            }
        }
        Ok(spans)
    }

    /// How many tokens of `area` this pair moves.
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
    #[inline]
    pub fn cut(&self, mut rest: Range<u32>) -> impl Iterator<Item = Cut> {
        let [from, to] = self.sides;
        let place = |side: &Paging| (rest.start / side.block_tokens, rest.start % side.block_tokens);
        let (mut source, mut destination) = (place(&from), place(&to));
        std::iter::from_fn(move || {
            while !rest.is_empty() {
                let len = (rest.end - rest.start).min(from.room(source.1)).min(to.room(destination.1));
                let cut = Cut { tokens: rest.start..rest.start + len, places: [source, destination] };
                let is_held = from.held.takes(source.0) && to.held.takes(destination.0);
                rest.start += len;
                (source, destination) = (from.advance(source, len), to.advance(destination, len));
                if is_held {
                    return Some(cut);
                }
            }
            None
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
