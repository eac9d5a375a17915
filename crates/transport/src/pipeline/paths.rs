//! Chooses for each band of a slice whether a library writes it from page to page, or it is staged.

use std::ops::{ControlFlow, Range};

use disagg_core::planner::{Run, Side, View, walk};

/// All of a band is cut alike, so its start tells how fragmented it is.
const SAMPLE_BYTES: u64 = 1 << 20;

/// A slice's packed order, divided between the two paths.
#[derive(Default)]
pub(super) struct Paths {
    pub direct: Vec<Range<u64>>,
    pub staged: Vec<Range<u64>>,
}

impl Paths {
    /// Writes pay off where their runs average `least` bytes.
    pub fn choose(source: &View, destination: &View, least: u64) -> Self {
        let pays_off = |runs: u128, bytes: u64| runs <= bytes.div_ceil(least.max(1)).into();
        let mut paths = Self::default();
        let mut all_runs = 0;
        for band in source.bands() {
            let runs = estimate_runs(source, destination, &band.packed);
            all_runs += runs;
            let is_direct = pays_off(runs, band.packed.end - band.packed.start);
            append(if is_direct { &mut paths.direct } else { &mut paths.staged }, band.packed.clone());
        }
        // A few short runs among long ones cost less than a trip through the ring.
        if pays_off(all_runs, source.len()) {
            paths = Self::default();
            paths.direct.push(0..source.len());
        }
        paths
    }
}

pub(super) fn bytes_in(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

pub(super) fn for_each_run(source: &View, destination: &View, range: Range<u64>, mut visit: impl FnMut(Run)) {
    let _ = walk(Side::Pages(source), Side::Pages(destination), range, |run| {
        visit(run);
        ControlFlow::Continue(())
    });
}

fn estimate_runs(source: &View, destination: &View, band: &Range<u64>) -> u128 {
    let bytes = band.end - band.start;
    let sample = bytes.min(SAMPLE_BYTES);
    let mut runs = 0;
    for_each_run(source, destination, band.start..band.start + sample, |_| runs += 1);
    runs * u128::from(bytes) / u128::from(sample)
}

/// Neighbouring bands join, so that a chunk or a batch may span them.
fn append(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == next.start => last.end = next.end,
        _ => ranges.push(next),
    }
}
