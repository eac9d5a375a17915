//! One side's pages for one slice, in packed order.
//!
//! The packed order runs through the bands; in a band through the spans; in a span through the buffers;
//! and in that cell along its three axes: heads, tokens and the parts of a row, in the receiver's order. Both ends
//! derive it, so it is part of the wire protocol.
//!
//! A view lists nothing. It names a part of the connection's plan and the request's block lists, so making one
//! takes the same time for any length of prompt.

use std::ops::Range;
use std::sync::Arc;

use super::plan::Template;
use super::shape::AxisKind;
use super::{Axis, Paging, Pattern};
use crate::cache::Blocks;
use crate::{Result, Unique, error};

/// A place in one of a rank's regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The region's index.
    pub region: usize,
    /// Bytes from its start.
    pub offset: u64,
}

/// Consecutive tokens that lie in one block on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Where its first token lies, from a buffer's base.
    pub offset: u64,
    /// The tokens in the band's earlier spans.
    pub tokens_before: u32,
    /// Its own tokens.
    pub tokens: u32,
}

/// Consecutive tokens of buffers that have one shape, and differ only in their base address.
#[derive(Clone, Debug)]
pub struct Band {
    /// The band's bytes in the packed order.
    pub packed: Range<u64>,
    /// The heads that move, of each buffer.
    pub heads: u32,
    /// The bytes of one token of one head.
    pub row_bytes: u64,
    /// The bytes of a row that are contiguous on both sides. Where that is all of them, the first axis has one step.
    pub unit_bytes: u64,
    /// Which of a cell's [axes](Self::axes) counts tokens.
    pub token_axis: usize,
    axes: [Axis; 3],
    template: Arc<Template>,
    side: usize,
    buffers: Range<usize>,
    tokens: Range<u32>,
    skipped_tokens: u32,
    blocks: Blocks,
}

impl Band {
    /// One side of some of `template`'s buffers, from `packed_start` on in the packed order.
    pub(super) fn new(
        template: &Arc<Template>,
        side: usize,
        buffers: Range<usize>,
        tokens: Range<u32>,
        blocks: &Blocks,
        packed_start: u64,
    ) -> Result<Self> {
        let Template { shape, pattern, .. } = &**template;
        let order = shape.order();
        let mut band = Self {
            packed: packed_start..packed_start,
            heads: shape.heads,
            row_bytes: shape.row_bytes,
            unit_bytes: shape.unit_bytes(),
            token_axis: order.iter().take_while(|kind| **kind != AxisKind::Token).count(),
            axes: order.map(|kind| shape.axis(side, kind)),
            template: template.clone(),
            side,
            buffers,
            skipped_tokens: pattern.tokens_before(tokens.start),
            tokens,
            blocks: blocks.clone(),
        };
        let len = band.token_bytes().checked_mul(pattern.count(&band.tokens).into());
        let end = len.and_then(|len| len.checked_add(packed_start));
        band.packed.end = end.ok_or_else(|| error!(Invalid, "a slice has more than 2^64 bytes"))?;
        Ok(band)
    }

    /// This side's axes of a cell of `tokens` tokens, outermost first.
    #[inline]
    pub fn axes(&self, tokens: u32) -> [Axis; 3] {
        let mut axes = self.axes;
        axes[self.token_axis].count = tokens;
        axes
    }

    /// The first head that moves, of block 0 of each buffer.
    #[inline]
    pub fn bases(&self) -> &[Address] {
        &self.template.bases[self.side][self.buffers.clone()]
    }

    /// The same for every layer of the plan, whichever slice the band is of.
    pub fn all_bases(&self) -> &[Address] {
        &self.template.bases[self.side]
    }

    /// The band's own among [`all_bases`](Self::all_bases).
    pub fn buffers(&self) -> Range<usize> {
        self.buffers.clone()
    }

    /// Bands with the same key have the same [`all_bases`](Self::all_bases).
    pub fn bases_key(&self) -> Unique {
        self.template.bases_keys[self.side]
    }

    /// Bands with the same key have the same [`block_ids`](Self::block_ids).
    pub fn block_ids_key(&self) -> Option<Unique> {
        self.blocks.key(self.paging().group)
    }

    /// This side's blocks and strides.
    #[inline]
    pub fn paging(&self) -> &Paging {
        &self.template.shape.sides[self.side]
    }

    /// How the prompt is cut into spans.
    #[inline]
    pub fn pattern(&self) -> &Pattern {
        &self.template.pattern
    }

    /// The tokens of the prompt that move, as far as they lie in the pattern's spans.
    pub fn tokens(&self) -> Range<u32> {
        self.tokens.clone()
    }

    /// The tokens in the pattern's spans that come before the band's.
    pub fn skipped_tokens(&self) -> u32 {
        self.skipped_tokens
    }

    /// This side's block ids, by ordinal. No span of the band lies in a hole.
    #[inline]
    pub fn block_ids(&self) -> &[Option<u32>] {
        self.blocks.list(self.paging().group)
    }

    /// The packed bytes of one token, over all buffers.
    #[inline]
    pub fn token_bytes(&self) -> u64 {
        self.buffers.len() as u64 * u64::from(self.heads) * self.row_bytes
    }

    /// The numbers of its spans.
    pub fn spans(&self) -> Range<u32> {
        self.pattern().spans(&self.tokens)
    }

    /// The numbers of the spans that have bytes in `range` of the packed order.
    pub fn spans_within(&self, range: &Range<u64>) -> Range<u32> {
        let start = range.start.max(self.packed.start);
        let end = range.end.min(self.packed.end);
        if start >= end {
            return 0..0;
        }
        let token_at =
            |byte: u64| self.skipped_tokens + ((byte - self.packed.start) / self.token_bytes()) as u32;
        self.pattern().spans_of_packed(token_at(start)..token_at(end - 1) + 1)
    }

    /// One of its [`spans`](Self::spans).
    #[inline]
    pub fn span(&self, number: u32) -> Span {
        let cut = self.pattern().cut(number);
        let start = cut.start.max(self.tokens.start);
        let Paging { block_tokens, strides, .. } = self.paging();
        let block = self.block_ids().get((start / block_tokens) as usize).copied().flatten().unwrap_or(0);
        Span {
            offset: u64::from(block) * strides.block + strides.token_offset(start % block_tokens),
            tokens_before: cut.tokens_before + (start - cut.start) - self.skipped_tokens,
            tokens: cut.end.min(self.tokens.end) - start,
        }
    }

    /// Where one of its spans starts in the packed order.
    #[inline]
    pub fn packed_start(&self, span: &Span) -> u64 {
        self.packed.start + u64::from(span.tokens_before) * self.token_bytes()
    }

    /// The ordinal of the first block that a span lies in, and that is a hole.
    pub(super) fn first_hole(&self) -> Option<u32> {
        let Paging { group, block_tokens, held, .. } = *self.paging();
        let mut rest = self.tokens();
        while let Some(span) = self.pattern().split(rest.clone()).next() {
            let ordinal = span.start / block_tokens;
            match self.blocks.filled_through(group, ordinal, held.of) {
                Some(last) => rest.start = (last + 1).saturating_mul(block_tokens),
                None => return Some(ordinal),
            }
        }
        None
    }

    fn pairs_with(&self, other: &Self) -> bool {
        let has_same_spans = self.tokens == other.tokens
            && (Arc::ptr_eq(&self.template, &other.template) || self.pattern() == other.pattern());
        has_same_spans
            && self.packed == other.packed
            && self.heads == other.heads
            && self.row_bytes == other.row_bytes
            && self.unit_bytes == other.unit_bytes
            && self.token_axis == other.token_axis
            && self.axes.map(|axis| axis.count) == other.axes.map(|axis| axis.count)
            && self.buffers.len() == other.buffers.len()
    }
}

/// Where a slice's bytes lie on one side.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub(super) bands: Vec<Band>,
    pub(super) reach: Arc<[u64]>,
}

impl View {
    /// The bands, none of them empty.
    pub fn bands(&self) -> &[Band] {
        &self.bands
    }

    /// The bytes that move.
    pub fn len(&self) -> u64 {
        self.bands.last().map_or(0, |band| band.packed.end)
    }

    /// Whether nothing moves.
    pub fn is_empty(&self) -> bool {
        self.bands.is_empty()
    }

    /// The size that each region must have for any view of the same plan to lie inside it.
    pub fn reach(&self) -> &[u64] {
        &self.reach
    }

    /// Whether the two are the sides of one copy.
    pub fn pairs_with(&self, other: &Self) -> bool {
        self.bands.len() == other.bands.len()
            && self.bands.iter().zip(&other.bands).all(|(ours, theirs)| ours.pairs_with(theirs))
    }
}
