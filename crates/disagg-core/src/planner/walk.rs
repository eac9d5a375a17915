//! Visits the contiguous runs of a copy, without listing them.

use std::ops::{ControlFlow, Range};

use super::{Address, Band, View};

/// One end of a copy.
#[derive(Clone, Copy, Debug)]
pub enum Side<'a> {
    /// A rank's pages.
    Pages(&'a View),
    /// Region 0, which holds the walked range in packed order from its start.
    Packed,
}

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// Where they are.
    pub from: Address,
    /// Where they go.
    pub to: Address,
    /// How many there are.
    pub len: u64,
}

/// Calls `visit` with the longest possible runs of `range` of the packed order, until it breaks.
///
/// Two views must [pair](View::pairs_with). Between two packed sides there is nothing to walk.
#[inline]
pub fn walk(
    from: Side,
    to: Side,
    range: Range<u64>,
    mut visit: impl FnMut(Run) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let shape = match (from, to) {
        (Side::Pages(view), _) | (_, Side::Pages(view)) => view,
        (Side::Packed, Side::Packed) => return ControlFlow::Continue(()),
    };
    // A run is held back until the next one is known, in case that continues it on both sides.
    let mut pending = Run::default();
    let mut merge = |run: Run| {
        let end = |start: Address| Address { offset: start.offset + pending.len, ..start };
        if end(pending.from) == run.from && end(pending.to) == run.to {
            pending.len += run.len;
            return ControlFlow::Continue(());
        }
        let done = std::mem::replace(&mut pending, run);
        if done.len == 0 { ControlFlow::Continue(()) } else { visit(done) }
    };
    for (index, band) in shape.bands().iter().enumerate() {
        let sides = [from, to].map(|side| match side {
            Side::Pages(view) => Some(&view.bands()[index]),
            Side::Packed => None,
        });
        walk_band(band, sides, &range, &mut merge)?;
    }
    if pending.len == 0 { ControlFlow::Continue(()) } else { visit(pending) }
}

#[inline]
fn walk_band(
    shape: &Band,
    sides: [Option<&Band>; 2],
    range: &Range<u64>,
    visit: &mut impl FnMut(Run) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let bases = sides.map(|side| side.map(Band::bases));
    for number in shape.spans_within(range) {
        let spans = sides.map(|side| side.map(|band| band.span(number)));
        let Some(span) = spans[0].or(spans[1]) else { break };
        let grid = Grid::new(shape, sides, span.tokens);
        let span_start = shape.packed_start(&span);
        let first = range.start.saturating_sub(span_start) / grid.bytes;
        for buffer in first as usize..shape.bases().len() {
            let cell_start = span_start + buffer as u64 * grid.bytes;
            if cell_start >= range.end {
                break;
            }
            // The packed side's cell may begin before the range: its offset wraps, and wraps back.
            let origins = [0, 1].map(|side| match bases[side].zip(spans[side]) {
                Some((bases, span)) => {
                    Address { offset: bases[buffer].offset + span.offset, ..bases[buffer] }
                }
                None => Address { region: 0, offset: cell_start.wrapping_sub(range.start) },
            });
            grid.walk(
                origins,
                range.start.saturating_sub(cell_start)..grid.bytes.min(range.end - cell_start),
                visit,
            )?;
        }
    }
    ControlFlow::Continue(())
}

/// One span of one buffer, as rows and columns of equal runs.
struct Grid {
    bytes: u64,
    /// The bytes of each run.
    run: u64,
    columns: u64,
    /// One for each side.
    strides: [GridStrides; 2],
}

/// The distances between a grid's rows, and between its columns.
struct GridStrides {
    row: u64,
    column: u64,
}

impl Grid {
    #[inline]
    fn new(shape: &Band, sides: [Option<&Band>; 2], tokens: u32) -> Self {
        let heads = u64::from(shape.heads);
        let tokens = u64::from(tokens);
        let mut run = shape.row_bytes;
        let bytes = heads * tokens * run;
        let mut columns = if shape.token_major { heads } else { tokens };
        let strides = sides.map(|side| match side.map(|band| &band.paging().strides) {
            Some(strides) if shape.token_major => GridStrides { row: strides.token, column: strides.head },
            Some(strides) => GridStrides { row: strides.head, column: strides.token },
            None => GridStrides { row: columns * run, column: run },
        });
        // Columns that are adjacent on both sides merge into one run, and then so may the rows.
        if columns == 1 || strides.iter().all(|stride| stride.column == run) {
            run *= columns;
            columns = 1;
            if strides.iter().all(|stride| stride.row == run) {
                run = bytes;
            }
        }
        Self { bytes, run, columns, strides }
    }

    #[inline]
    fn walk(
        &self,
        origins: [Address; 2],
        part: Range<u64>,
        visit: &mut impl FnMut(Run) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let mut row = 0;
        let mut column = 0;
        // The bytes of the first run that lie before `part`.
        let mut skip = 0;
        // Nearly every cell is walked from its start, which needs no division.
        if part.start > 0 {
            let runs_before = part.start / self.run;
            row = runs_before / self.columns;
            column = runs_before % self.columns;
            skip = part.start % self.run;
        }
        let mut left = part.end - part.start;
        while left > 0 {
            let [from, to] = [0, 1].map(|side| {
                let within = row * self.strides[side].row + column * self.strides[side].column + skip;
                Address { offset: origins[side].offset.wrapping_add(within), ..origins[side] }
            });
            let len = left.min(self.run - skip);
            visit(Run { from, to, len })?;
            left -= len;
            skip = 0;
            column += 1;
            if column == self.columns {
                row += 1;
                column = 0;
            }
        }
        ControlFlow::Continue(())
    }
}
