//! Checksums of host pages.

use std::ops::ControlFlow;

use disagg_core::planner::{Side, View, checksum, walk};
use disagg_core::{Halt, Result};

use crate::Region;

/// A peer may be writing, so each cell is copied out first.
pub(crate) fn checksums(regions: &[Region], view: &View, halt: &Halt) -> Result<Vec<u32>> {
    let mut packed = Vec::new();
    let sum = |(cell, row_bytes): (std::ops::Range<u64>, usize)| {
        let mut read = Ok(());
        packed.resize((cell.end - cell.start) as usize, 0);
        let _ = walk(Side::Pages(view), Side::Packed, cell, |run| {
            let part = &mut packed[run.to.offset as usize..][..run.len as usize];
            read = regions[run.from.region].read(run.from.offset, part);
            if read.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        read.map(|()| checksum(&packed, row_bytes))
    };
    view.cells().take_while(|_| !halt.is_set()).map(sum).collect()
}
