//! Writes a job as the table that the copy kernel walks. The layout is that of the structs in `kernels.cu`.

use std::ops::Range;

use disagg_core::planner::{Band, Side};

use crate::CopyJob;

/// Room for the most buffers that a model may have, and 20,000 blocks besides. More takes further launches.
pub(super) const TABLE_WORDS: usize = 128 << 10;
const PIECE_BYTES: u64 = 4096;
const WIDEST_WORD: u64 = 16;
const BAND_WORDS: usize = 15;
const SPAN_WORDS: usize = 3;

/// One launch: as much of a job, from a given point on, as a table has room for.
pub(super) struct Table {
    pub words: Vec<u64>,
    /// One for each warp's piece.
    pub items: u64,
    /// The part of the packed order that it copies.
    pub range: Range<u64>,
    bands_at: usize,
    band_count: usize,
    packed_end: u64,
    packed_origin: u64,
}

impl Table {
    /// `bases` are the addresses of the job's regions, and `range` is part of its own.
    pub fn new(job: &CopyJob, bases: &[Vec<u64>; 2], range: Range<u64>) -> Self {
        let start = range.start;
        let views = [&job.from, &job.to]
            .map(|end| if let Side::Pages(view) = end.side() { Some(view) } else { None });
        let packed_end = views.iter().position(Option::is_none);
        let mut table = Self {
            words: Vec::new(),
            items: 0,
            range,
            bands_at: 0,
            band_count: 0,
            packed_end: packed_end.unwrap_or(2) as u64,
            packed_origin: packed_end.map_or(0, |end| bases[end][0].wrapping_sub(job.range.start)),
        };
        let mut headers = Vec::new();
        for (index, shape) in views[0].or(views[1]).iter().flat_map(|view| view.bands()).enumerate() {
            if shape.packed.end <= start || shape.packed.start >= table.range.end {
                continue;
            }
            let used = table.words.len() + headers.len() + BAND_WORDS + 2 * shape.bases.len();
            let spans = shape.spans_within(&table.range);
            let fitting =
                spans.start..spans.end.min(spans.start + TABLE_WORDS.saturating_sub(used) / SPAN_WORDS);
            if fitting.end < spans.end {
                table.range.end = shape.packed.start
                    + u64::from(shape.spans[fitting.end].tokens_before) * shape.token_bytes();
            }
            if !fitting.is_empty() {
                headers.extend(table.add(
                    shape,
                    views.map(|view| view.map(|view| &view.bands()[index])),
                    bases,
                    fitting,
                ));
            }
        }
        (table.bands_at, table.band_count) = (table.words.len(), headers.len() / BAND_WORDS);
        table.words.extend(headers);
        table
    }

    /// The kernel's arguments, for a copy of the words at `address`.
    pub fn arguments(&self, address: u64) -> [u64; 8] {
        let (bands_at, band_count) = (self.bands_at as u64, self.band_count as u64);
        [
            address,
            bands_at,
            band_count,
            self.items,
            self.range.start,
            self.range.end,
            self.packed_end,
            self.packed_origin,
        ]
    }

    /// Appends a band's bases and spans, and gives its header.
    fn add(
        &mut self,
        shape: &Band,
        sides: [Option<&Band>; 2],
        bases: &[Vec<u64>; 2],
        spans: Range<usize>,
    ) -> [u64; BAND_WORDS] {
        let per_side = |value: &dyn Fn(usize, &Band) -> u64| {
            [0, 1].map(|side| sides[side].map_or(0, |band| value(side, band)))
        };
        let ([from_head, to_head], [from_token, to_token]) =
            (per_side(&|_, band| band.head_stride), per_side(&|_, band| band.token_stride));
        let part = self.range.start.max(shape.packed.start) - shape.packed.start
            ..self.range.end.min(shape.packed.end) - shape.packed.start;
        // A word must divide all of these, and whatever else goes into an address.
        let mut low_bits = WIDEST_WORD
            | shape.row_bytes
            | from_head
            | to_head
            | from_token
            | to_token
            | part.start
            | part.end;
        if sides.contains(&None) {
            low_bits |= self.packed_origin.wrapping_add(shape.packed.start);
        }

        self.words.reserve(2 * shape.bases.len() + SPAN_WORDS * spans.len() + BAND_WORDS);
        let bases_at = self.words.len() as u64;
        for buffer in 0..shape.bases.len() {
            let addresses =
                per_side(&|side, band| bases[side][band.bases[buffer].region] + band.bases[buffer].offset);
            low_bits |= addresses[0] | addresses[1];
            self.words.extend(addresses);
        }
        let spans_at = self.words.len() as u64;
        for index in spans.clone() {
            let offset = |side: Option<&Band>| side.map_or(0, |band| band.spans[index].offset);
            let (from, to, span) = (offset(sides[0]), offset(sides[1]), shape.spans[index]);
            low_bits |= from | to;
            self.words.extend([from, to, u64::from(span.tokens_before) | u64::from(span.tokens) << 32]);
        }

        let (spans, buffers, heads) = (&shape.spans[spans], shape.bases.len() as u64, u64::from(shape.heads));
        let cell_bytes = |tokens: u32| u64::from(tokens) * heads * shape.row_bytes;
        let pieces =
            cell_bytes(spans.iter().map(|span| span.tokens).max().unwrap_or(1)).div_ceil(PIECE_BYTES);
        let item_of = |index: usize, byte: u64| {
            let (within, cell) = (
                byte - u64::from(spans[index].tokens_before) * shape.token_bytes(),
                cell_bytes(spans[index].tokens),
            );
            (index as u64 * buffers + within / cell) * pieces + within % cell / PIECE_BYTES
        };
        let (first_item, skipped) = (self.items, item_of(0, part.start));
        self.items += item_of(spans.len() - 1, part.end - 1) + 1 - skipped;
        let (token_major, word_bytes) = (shape.token_major.into(), 1 << low_bits.trailing_zeros());
        [
            first_item,
            skipped,
            shape.packed.start,
            bases_at,
            spans_at,
            from_head,
            to_head,
            from_token,
            to_token,
            buffers,
            heads,
            shape.row_bytes,
            token_major,
            pieces,
            word_bytes,
        ]
    }
}
