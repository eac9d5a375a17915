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

/// Runs of one length, at a fixed distance from one another on each side.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    /// The first of them.
    pub first: Run,
    /// How many there are.
    pub count: u64,
    /// From each to the next: where they are, and where they go.
    pub strides: [u64; 2],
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
    // A run is held back until the next one is known, in case that continues it on both sides.
    let mut pending = Run::default();
    walk_lines(from, to, range, |Line { first: mut run, count, strides }| {
        for _ in 0..count {
            let end = |start: Address| Address { offset: start.offset + pending.len, ..start };
            if end(pending.from) == run.from && end(pending.to) == run.to {
                pending.len += run.len;
            } else {
                let done = std::mem::replace(&mut pending, run);
                if done.len > 0 {
                    visit(done)?;
                }
            }
            run.from.offset = run.from.offset.wrapping_add(strides[0]);
            run.to.offset = run.to.offset.wrapping_add(strides[1]);
        }
        ControlFlow::Continue(())
    })?;
    if pending.len == 0 { ControlFlow::Continue(()) } else { visit(pending) }
}

/// Like [`walk`], but a line at a time, for runs that are too short to be worth a visit each.
#[inline]
pub fn walk_lines(
    from: Side,
    to: Side,
    range: Range<u64>,
    mut visit: impl FnMut(Line) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let shape = match (from, to) {
        (Side::Pages(view), _) | (_, Side::Pages(view)) => view,
        (Side::Packed, Side::Packed) => return ControlFlow::Continue(()),
    };
    for (index, band) in shape.bands().iter().enumerate() {
        let sides = [from, to].map(|side| match side {
            Side::Pages(view) => Some(&view.bands()[index]),
            Side::Packed => None,
        });
        walk_band(band, sides, &range, &mut visit)?;
    }
    ControlFlow::Continue(())
}

#[inline]
fn walk_band(
    shape: &Band,
    sides: [Option<&Band>; 2],
    range: &Range<u64>,
    visit: &mut impl FnMut(Line) -> ControlFlow<()>,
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

/// One span of one buffer, as equal runs along three axes.
struct Grid {
    bytes: u64,
    /// The bytes of each run.
    run: u64,
    /// The innermost first.
    axes: [GridAxis; 3],
}

#[derive(Clone, Copy)]
struct GridAxis {
    count: u64,
    /// One for each side.
    strides: [u64; 2],
}

impl Grid {
    #[inline]
    fn new(shape: &Band, sides: [Option<&Band>; 2], tokens: u32) -> Self {
        let paged = sides.map(|side| side.map(|band| band.axes(tokens)));
        let mut grid = Self {
            bytes: shape.unit_bytes,
            run: shape.unit_bytes,
            axes: [GridAxis { count: 1, strides: [0; 2] }; 3],
        };
        let mut used = 0;
        for (index, axis) in shape.axes(tokens).into_iter().enumerate().rev() {
            let count = u64::from(axis.count);
            let strides = paged.map(|axes| axes.map_or(grid.bytes, |axes| axes[index].stride));
            if used == 0 && strides == [grid.run; 2] {
                // Its steps are adjacent on both sides, so they make one run.
                grid.run *= count;
            } else if count > 1 {
                grid.axes[used] = GridAxis { count, strides };
                used += 1;
            }
            grid.bytes *= count;
        }
        grid
    }

    #[inline]
    fn walk(
        &self,
        origins: [Address; 2],
        part: Range<u64>,
        visit: &mut impl FnMut(Line) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let [inner, middle, _] = self.axes;
        let mut steps = [0; 3];
        // The bytes of the first run that lie before `part`.
        let mut skip = 0;
        // Nearly every cell is walked from its start, which needs no division.
        if part.start > 0 {
            let runs = part.start / self.run;
            let lines = runs / inner.count;
            steps = [runs % inner.count, lines % middle.count, lines / middle.count];
            skip = part.start % self.run;
        }
        let mut left = part.end - part.start;
        while left > 0 {
            let [from, to] = [0, 1].map(|side| {
                let within: u64 =
                    steps.iter().zip(&self.axes).map(|(step, axis)| step * axis.strides[side]).sum();
                Address { offset: origins[side].offset.wrapping_add(within + skip), ..origins[side] }
            });
            let len = left.min(self.run - skip);
            let rest_of_line = inner.count - steps[0];
            let count = if len < self.run {
                1
            } else if left >= rest_of_line * len {
                rest_of_line
            } else {
                left / len
            };
            visit(Line { first: Run { from, to, len }, count, strides: inner.strides })?;
            left -= count * len;
            skip = 0;
            steps[0] += count;
            if steps[0] == inner.count {
                steps[0] = 0;
                steps[1] += 1;
                if steps[1] == middle.count {
                    steps = [0, 0, steps[2] + 1];
                }
            }
        }
        ControlFlow::Continue(())
    }
}
