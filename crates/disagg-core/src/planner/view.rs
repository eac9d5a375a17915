//! One side's pages for one slice, in packed order.
//!
//! The packed order runs through the bands; in a band through the spans; in a span through the buffers;
//! and in that cell by head and then token, or the reverse if the band is token-major. Both ends derive it,
//! so it is part of the wire protocol.

use std::ops::Range;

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

/// Buffers of one shape, which differ only in their base address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Band {
    /// The band's bytes in the packed order.
    pub packed: Range<u64>,
    /// The heads that move, of each buffer.
    pub heads: u32,
    /// The bytes of one token of one head.
    pub row_bytes: u64,
    /// Whether a cell is packed by token first.
    pub token_major: bool,
    /// From one head to the next.
    pub head_stride: u64,
    /// From one token to the next.
    pub token_stride: u64,
    /// The first head that moves, of block 0 of each buffer.
    pub bases: Vec<Address>,
    /// The tokens that move.
    pub spans: Vec<Span>,
}

impl Band {
    /// The packed bytes of one token, over all buffers.
    pub fn token_bytes(&self) -> u64 {
        self.bases.len() as u64 * u64::from(self.heads) * self.row_bytes
    }

    /// The spans that have bytes in `range` of the packed order.
    pub fn spans_within(&self, range: &Range<u64>) -> Range<usize> {
        let start = |tokens: u32| self.packed.start + u64::from(tokens) * self.token_bytes();
        let first = self.spans.partition_point(|span| start(span.tokens_before + span.tokens) <= range.start);
        first..first.max(self.spans.partition_point(|span| start(span.tokens_before) < range.end))
    }

    /// How far past a base the band reaches.
    fn reach(&self) -> u64 {
        let last_token =
            self.spans.iter().map(|span| span.offset + u64::from(span.tokens - 1) * self.token_stride);
        last_token.max().unwrap_or(0) + u64::from(self.heads - 1) * self.head_stride + self.row_bytes
    }
}

/// Where a slice's bytes lie on one side. Its size is O(layers + blocks), however many fragments it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    bands: Vec<Band>,
    /// For each region, the end of the last byte touched.
    reach: Vec<u64>,
}

impl View {
    pub(super) fn push(&mut self, band: Band) {
        let reach = band.reach();
        for base in &band.bases {
            if self.reach.len() <= base.region {
                self.reach.resize(base.region + 1, 0);
            }
            self.reach[base.region] = self.reach[base.region].max(base.offset + reach);
        }
        self.bands.push(band);
    }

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

    /// The size that each region must have for the view to lie inside it.
    pub fn reach(&self) -> &[u64] {
        &self.reach
    }

    /// Whether the two are the sides of one copy.
    pub fn pairs_with(&self, other: &Self) -> bool {
        let shape = |band: &Band| {
            (band.packed.clone(), band.heads, band.row_bytes, band.token_major, band.bases.len())
        };
        let same = |(a, b): (&Band, &Band)| {
            shape(a) == shape(b)
                && a.spans.iter().map(|span| span.tokens).eq(b.spans.iter().map(|span| span.tokens))
        };
        self.bands.len() == other.bands.len() && self.bands.iter().zip(&other.bands).all(same)
    }
}
