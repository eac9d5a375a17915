//! A receiver's account of one sender's checksums. A slice is checked once its bytes and its sums have both come.

use std::sync::Arc;

use crate::planner::{Area, View};
use crate::session::coverage::Coverage;
use crate::{Result, ensure};

/// A sender's slices end roughly in order, so its sums are never far from their bytes.
const MAX_UNCHECKED: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Checksums {
    announced: Coverage,
    /// Slices whose bytes came first.
    arrived: Vec<Area>,
    /// Slices whose sums came first, with their pages.
    expected: Vec<Expected>,
    /// Those that have both, and wait to be given to the driver.
    due: Vec<Expected>,
    /// Those that the driver is working on.
    begun: Vec<Expected>,
}

struct Expected {
    area: Area,
    pages: Arc<View>,
    sums: Vec<u8>,
}

impl Checksums {
    pub fn is_idle(&self) -> bool {
        self.arrived.is_empty() && self.due.is_empty() && self.begun.is_empty()
    }

    pub fn is_computing(&self) -> bool {
        !self.begun.is_empty()
    }

    pub fn on_arrived(&mut self, area: Area) -> Result<()> {
        match self.expected.iter().position(|expected| expected.area == area) {
            Some(index) => self.due.push(self.expected.swap_remove(index)),
            None => self.arrived.push(area),
        }
        self.check_limit()
    }

    pub fn on_sums(&mut self, area: Area, pages: View, sums: Vec<u8>) -> Result<()> {
        ensure!(
            !pages.is_empty() && sums.len() == 4 * pages.cell_count(),
            Protocol,
            "its checksums do not fit their slice"
        );
        if self.announced.touches(&area) {
            return Ok(());
        }
        self.announced.add(area.clone())?;
        let has_arrived = self.arrived.extract_if(.., |arrived| *arrived == area).count() > 0;
        let list = if has_arrived { &mut self.due } else { &mut self.expected };
        list.push(Expected { area, pages: Arc::new(pages), sums });
        self.check_limit()
    }

    /// The next slice to compute the sums of.
    pub fn begin(&mut self) -> Option<(Area, Arc<View>)> {
        self.begun.push(self.due.pop()?);
        self.begun.last().map(|begun| (begun.area.clone(), begun.pages.clone()))
    }

    /// Ends a slice's check, and gives its first cell that is not as `found`.
    pub fn end(&mut self, area: &Area, found: &[u32]) -> Option<usize> {
        let sums = self.begun.extract_if(.., |begun| begun.area == *area).next()?.sums;
        let mut cells = sums.as_chunks().0.iter().enumerate();
        cells.position(|(cell, sum)| found.get(cell) != Some(&u32::from_le_bytes(*sum)))
    }

    fn check_limit(&self) -> Result<()> {
        let unpaired = self.arrived.len() + self.expected.len();
        ensure!(
            unpaired <= MAX_UNCHECKED,
            Protocol,
            "over {MAX_UNCHECKED} slices and their checksums are apart"
        );
        Ok(())
    }
}
