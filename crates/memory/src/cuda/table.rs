//! Writes copies as the table that the copy kernel walks. The layout is that of the structs in `kernels.cu`.
//!
//! For each band a table has one period of its cuts, and its block ids if they are few. The bands' headers come last.
//! Buffer addresses and longer block lists are [resident](super::resident).

use std::ops::Range;

use disagg_core::planner::{Band, Side};

use super::resident::{Resident, block_ids};
use crate::copy::{FROM, TO};
use crate::task::Task;

/// The most that a launch uploads: room for the most buffers that a model may have, and 60,000 blocks besides. More
/// takes further launches.
pub(super) const UPLOAD_WORDS: usize = 256 << 10;
/// A table of up to this size travels in the kernel's arguments.
pub(super) const INLINE_WORDS: usize = 320;
/// Up to this many ids of one end go into the table, which spares a short request an upload.
const FEW_IDS: usize = 128;
const PORTION_BYTES: u64 = 4096;
const WIDEST_WORD: u64 = 16;
const HEADER_WORDS: usize = 60;
const CUT_WORDS: usize = 3;
const ADDRESS_WORDS: usize = 2;
/// Headers and addresses are read 16 bytes at a time.
pub(super) const ALIGNMENT_WORDS: usize = 4;
const PAGING_WORDS: usize = 16;
const NEITHER: u32 = 2;

/// What the kernel must know to find its way into a table.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct TableShape {
    items: u64,
    headers_at: u32,
    bands: u32,
}

/// The copies of one launch.
#[derive(Default)]
pub(super) struct Table {
    words: Vec<u32>,
    headers: Vec<u32>,
    items: u64,
}

/// Both ends of one band of a job. A packed end has none.
struct Ends<'a> {
    shape: &'a Band,
    bands: [Option<&'a Band>; 2],
    regions: &'a [Vec<u64>; 2],
    /// Where the packed end has the band's first byte, or would have it.
    packed_origin: Option<u64>,
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.items == 0
    }

    /// One for each warp's portion.
    pub fn items(&self) -> u64 {
        self.items
    }

    /// Takes as much of `range` of a job as it has room for, and gives the end of that. If an end of the job is
    /// packed, `packed_start` is where that has the first byte of `range`.
    pub fn add(
        &mut self,
        resident: &mut Resident,
        task: &Task,
        range: Range<u64>,
        packed_start: Option<u64>,
    ) -> u64 {
        let views = [&task.job.from, &task.job.to].map(|end| match end.side() {
            Side::Pages(view) => Some(view),
            Side::Packed => None,
        });
        let Some(view) = views[FROM].or(views[TO]) else { return range.end };
        for (index, shape) in view.bands().iter().enumerate() {
            let spans = shape.spans_within(&range);
            if spans.is_empty() {
                continue;
            }
            let ends = Ends {
                shape,
                bands: views.map(|view| view.map(|view| &view.bands()[index])),
                regions: &task.bases,
                packed_origin: packed_start
                    .map(|start| start.wrapping_sub(range.start).wrapping_add(shape.packed.start)),
            };
            let mut fitting = spans.clone();
            while !fitting.is_empty() && ends.words(&fitting) > self.free_words(resident) {
                fitting.end = fitting.start + fitting.len() as u32 / 2;
            }
            let start = range.start.max(shape.packed.start);
            if fitting.is_empty() {
                return start;
            }
            if fitting == spans {
                self.add_band(resident, &ends, fitting, start..range.end.min(shape.packed.end));
                continue;
            }
            let end = shape.packed_start(&shape.span(fitting.end));
            self.add_band(resident, &ends, fitting, start..end);
            return end;
        }
        range.end
    }

    /// Appends the headers. Nothing may be added afterwards.
    pub fn finish(&mut self) -> TableShape {
        let headers_at = self.align();
        let bands = (self.headers.len() / HEADER_WORDS) as u32;
        self.words.append(&mut self.headers);
        TableShape { items: self.items, headers_at, bands }
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    fn free_words(&self, resident: &Resident) -> usize {
        // A band aligns up to four resident arrays, and the table its headers and its end.
        let used = resident.upload_words() + self.words.len() + self.headers.len() + 6 * ALIGNMENT_WORDS;
        UPLOAD_WORDS.saturating_sub(used)
    }

    fn align(&mut self) -> u32 {
        self.words.resize(self.words.len().next_multiple_of(ALIGNMENT_WORDS), 0);
        self.words.len() as u32
    }

    /// `spans` are those that have bytes in `range` of the packed order.
    fn add_band(&mut self, resident: &mut Resident, ends: &Ends, spans: Range<u32>, range: Range<u64>) {
        let shape = ends.shape;
        let pattern = shape.pattern();
        let part = range.start - shape.packed.start..range.end - shape.packed.start;
        // The width of a copied word must divide everything that goes into an address.
        let mut low_bits =
            WIDEST_WORD | shape.unit_bytes | part.start | part.end | ends.packed_origin.unwrap_or(0);

        let cuts_at = self.words.len() as u32;
        let cuts = ends.cuts(&spans);
        for cut in cuts.clone().map(|number| pattern.cut(number)) {
            self.words.extend([cut.start, cut.end, cut.tokens_before]);
        }

        let portions = ends.portions_in_a_cell();
        let skipped_items = ends.item_of(&spans, spans.start, range.start);
        let items = ends.item_of(&spans, spans.end - 1, range.end - 1) + 1 - skipped_items;
        let wide = [self.items, skipped_items, part.start, part.end, ends.packed_origin.unwrap_or(0)];
        self.headers.extend(wide.into_iter().flat_map(halves));
        self.items += items;
        for (band, regions) in ends.bands.into_iter().zip(ends.regions) {
            match band {
                Some(band) => low_bits |= self.add_paging(resident, band, regions, &spans),
                None => self.headers.extend([0; PAGING_WORDS]),
            }
        }
        let packed_end = ends.bands.iter().position(Option::is_none).map_or(NEITHER, |end| end as u32);
        self.headers.extend(shape.axes(1).map(|axis| axis.count));
        self.headers.extend([
            cuts_at,
            cuts.len() as u32,
            pattern.period(),
            pattern.tokens_in_period(),
            shape.tokens().start,
            shape.tokens().end,
            shape.skipped_tokens(),
            shape.bases().len() as u32,
            shape.heads * shape.row_bytes as u32,
            shape.unit_bytes as u32,
            portions as u32,
            1 << low_bits.trailing_zeros(),
            packed_end,
            shape.token_axis as u32,
            (shape.unit_bytes < shape.row_bytes).into(),
        ]);
    }

    /// Appends one end's part of the header. Gives the low bits of its addresses and strides.
    fn add_paging(
        &mut self,
        resident: &mut Resident,
        band: &Band,
        regions: &[u64],
        spans: &Range<u32>,
    ) -> u64 {
        let paging = band.paging();
        let sub_block = paging.strides.sub_block.map_or(0, |(_, stride)| stride);
        let [outer, middle, inner] = band.axes(1).map(|axis| axis.stride);
        let strides = [paging.strides.block, sub_block, outer, middle, inner];
        let ordinals = ordinals(band, spans);
        let bases = resident.bases(band, regions);
        let has_resident_ids = ordinals.len() > FEW_IDS;
        let ids_at = if has_resident_ids {
            resident.block_ids(band, ordinals.clone())
        } else {
            let at = self.words.len() as u32;
            self.words.extend(block_ids(band, ordinals.clone()));
            at
        };
        self.headers.extend(strides.into_iter().flat_map(halves));
        self.headers.extend([
            paging.block_tokens,
            paging.unit(),
            bases.at + (ADDRESS_WORDS * band.buffers().start) as u32,
            ordinals.start as u32,
            ids_at,
            has_resident_ids.into(),
        ]);
        strides.into_iter().fold(bases.bits, |bits, stride| bits | stride)
    }
}

impl Ends<'_> {
    /// The room that some spans take if nothing is resident. Each layer of a request is thus cut alike.
    fn words(&self, spans: &Range<u32>) -> usize {
        let of_end = |band: &&Band| ADDRESS_WORDS * band.all_bases().len() + ordinals(band, spans).len();
        let of_ends: usize = self.bands.iter().flatten().map(of_end).sum();
        HEADER_WORDS + CUT_WORDS * self.cuts(spans).len() + of_ends
    }

    /// The first period of `spans`, from which the kernel finds the others.
    fn cuts(&self, spans: &Range<u32>) -> Range<u32> {
        spans.start..spans.end.min(spans.start + self.shape.pattern().spans_in_period())
    }

    fn cell_bytes(&self, tokens: u32) -> u64 {
        u64::from(tokens) * u64::from(self.shape.heads) * self.shape.row_bytes
    }

    /// Enough for the longest span.
    fn portions_in_a_cell(&self) -> u64 {
        let longest = self.shape.pattern().longest_span().min(self.shape.tokens().len() as u32);
        self.cell_bytes(longest).div_ceil(PORTION_BYTES)
    }

    /// The item that copies `byte` of the packed order, which lies in span `number`. They count from the first span.
    fn item_of(&self, spans: &Range<u32>, number: u32, byte: u64) -> u64 {
        let span = self.shape.span(number);
        let within = byte - self.shape.packed_start(&span);
        let cell_bytes = self.cell_bytes(span.tokens);
        let cell = u64::from(number - spans.start) * self.shape.bases().len() as u64 + within / cell_bytes;
        cell * self.portions_in_a_cell() + within % cell_bytes / PORTION_BYTES
    }
}

/// From the first to the last of the blocks that some spans lie in.
fn ordinals(band: &Band, spans: &Range<u32>) -> Range<usize> {
    let ordinal = |number| (band.pattern().cut(number).start / band.paging().block_tokens) as usize;
    ordinal(spans.start)..ordinal(spans.end - 1) + 1
}

/// Both the host and the GPU are little-endian.
pub(super) fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}
