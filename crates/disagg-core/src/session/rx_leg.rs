//! A receiving session's account of what one context rank has delivered.

use std::sync::Arc;

use super::Pairing;
use super::coverage::{ByteRanges, Coverage, intersect};
use super::rx_checksums::Checksums;
use crate::planner::{Area, View, Wanted};
use crate::request::Grant;
use crate::wire::Chunk;
use crate::{Result, ensure, error};

/// A ring sends a request's slices in order, so at most one more is open than the ring has slots.
const MAX_OPEN_SLICES: usize = 1024;

/// How much the sender has been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Told {
    Nothing,
    Claim,
    Grant,
    Landed,
    /// The outcome; or the connection is gone, and nothing more can be said.
    Everything,
}

/// What a slice added to the request, by the way that it came.
#[derive(Clone, Copy, Default)]
pub(super) struct Arrival {
    pub direct_bytes: u64,
    pub staged_bytes: u64,
}

/// A slice of which some chunks have come.
struct OpenSlice {
    area: Area,
    view: Arc<View>,
    direct_bytes: u64,
    arrived: ByteRanges,
}

pub(crate) struct RxLeg {
    pub dp_rank: u32,
    /// `None` until the connection is up.
    pub pairing: Option<Arc<Pairing>>,
    pub(super) told: Told,
    /// Whether the sender has failed the transfer. It remembers that until we withdraw.
    pub(super) dismissed: bool,
    /// Whether the sender may write to the granted pages by itself. Only proof clears this.
    pub exposed: bool,
    /// Set with the grant. The covered areas are disjoint, so none are missing exactly when this is 0.
    missing_bytes: Option<u64>,
    owed_nothing: bool,
    pub(super) checksums: Checksums,
    covered: Coverage,
    open: Vec<OpenSlice>,
}

impl RxLeg {
    pub fn new(dp_rank: u32, pairing: Option<Arc<Pairing>>) -> Self {
        Self {
            dp_rank,
            pairing,
            told: Told::Nothing,
            dismissed: false,
            exposed: false,
            missing_bytes: None,
            owed_nothing: true,
            checksums: Checksums::default(),
            covered: Coverage::default(),
            open: Vec::new(),
        }
    }

    pub fn on_granted(&mut self, pairing: &Pairing, wanted: Wanted) {
        let bytes = pairing.plan.bytes(wanted, &Area::ALL);
        self.missing_bytes = Some(bytes);
        self.owed_nothing = bytes == 0;
        self.exposed = bytes > 0 && pairing.direct_path().is_some();
    }

    pub fn carries_aux(&self) -> bool {
        self.pairing.as_ref().is_some_and(|pairing| pairing.carries_aux)
    }

    pub fn is_complete(&self) -> bool {
        self.missing_bytes == Some(0) && self.checksums.is_idle()
    }

    /// Whether the sender's deadline runs until it hears that its bytes have landed.
    pub fn awaits_landed(&self) -> bool {
        self.is_complete() && !self.owed_nothing && self.told == Told::Grant
    }

    /// A repeat adds nothing.
    pub(super) fn on_written(&mut self, area: Area, wanted: Wanted) -> Result<Arrival> {
        let pairing = self.granted()?;
        let bytes = pairing.plan.bytes(wanted, &area);
        check_direct_write(&pairing, bytes)?;
        let is_new = self.cover(area, bytes)?;
        Ok(Arrival { direct_bytes: if is_new { bytes } else { 0 }, staged_bytes: 0 })
    }

    pub fn on_checksums(&mut self, area: Area, sums: Vec<u8>, grant: &Grant) -> Result<()> {
        let pairing = self.granted()?;
        ensure!(pairing.checksums, Protocol, "it sent checksums that were not agreed on");
        let pages = pairing.plan.destination(grant.wanted, &area, &grant.pages.lists)?;
        self.checksums.on_sums(area, pages, sums)
    }

    /// Compares a slice's checksums with the sender's.
    pub fn on_checksummed(&mut self, area: &Area, found: Result<Vec<u32>>, wanted: Wanted) -> Result<()> {
        // The check ends even if the sums could not be computed, since it keeps the pages from being released.
        let wrong_cell = self.checksums.end(area, found.as_deref().unwrap_or_default());
        let pairing = self.granted()?;
        found?;
        let Some(cell) = wrong_cell else { return Ok(()) };
        let (layer, block) = pairing.plan.locate_cell(wanted, area, cell).unwrap_or_default();
        Err(error!(Corrupt, "block {block} of layer {layer} does not match the checksum of {}", pairing.name))
    }

    /// Where a chunk goes, unless its slice is already whole.
    pub fn locate(&mut self, chunk: &Chunk, grant: &Grant) -> Result<Option<Arc<View>>> {
        let pairing = self.granted()?;
        if self.covered.touches(&chunk.area) {
            return Ok(None);
        }
        let index = match self.open.iter().position(|slice| slice.area == chunk.area) {
            Some(index) => index,
            None => self.open_slice(chunk, &pairing, grant)?,
        };
        let slice = &self.open[index];
        let Chunk { offset, len, direct_bytes, .. } = *chunk;
        let size = slice.view.len();
        ensure!(
            len > 0 && offset.checked_add(len).is_some_and(|end| end <= size),
            Protocol,
            "it sent {len} bytes at {offset} of a slice of {size}"
        );
        ensure!(
            direct_bytes == slice.direct_bytes && direct_bytes <= size - len,
            Protocol,
            "its chunks do not add up to their slice"
        );
        Ok(Some(slice.view.clone()))
    }

    /// A slice adds nothing until its last chunk is placed.
    pub(super) fn on_placed(&mut self, chunk: &Chunk) -> Result<Arrival> {
        let Some(index) = self.open.iter().position(|slice| slice.area == chunk.area) else {
            return Ok(Arrival::default());
        };
        let slice = &mut self.open[index];
        slice.arrived.add(chunk.offset..chunk.offset + chunk.len)?;
        let staged_bytes = slice.view.len() - slice.direct_bytes;
        if slice.arrived.bytes() < staged_bytes {
            return Ok(Arrival::default());
        }
        let OpenSlice { area, view, direct_bytes, .. } = self.open.swap_remove(index);
        let is_new = self.cover(area, view.len())?;
        Ok(if is_new { Arrival { direct_bytes, staged_bytes } } else { Arrival::default() })
    }

    /// Gives the new slice's place among the open ones.
    fn open_slice(&mut self, chunk: &Chunk, pairing: &Pairing, grant: &Grant) -> Result<usize> {
        ensure!(
            self.open.len() < MAX_OPEN_SLICES,
            Protocol,
            "it has begun more than {MAX_OPEN_SLICES} slices"
        );
        // Otherwise each of them could hold a view of the whole request.
        ensure!(
            !self.open.iter().any(|slice| intersect(&slice.area, &chunk.area)),
            Protocol,
            "it has begun two slices that overlap"
        );
        check_direct_write(pairing, chunk.direct_bytes)?;
        let view = pairing.plan.destination(grant.wanted, &chunk.area, &grant.pages.lists)?;
        self.open.push(OpenSlice {
            area: chunk.area.clone(),
            view: Arc::new(view),
            direct_bytes: chunk.direct_bytes,
            arrived: ByteRanges::default(),
        });
        Ok(self.open.len() - 1)
    }

    fn granted(&self) -> Result<Arc<Pairing>> {
        match &self.pairing {
            Some(pairing) if self.missing_bytes.is_some() => Ok(pairing.clone()),
            _ => Err(error!(Protocol, "it sent data before the grant")),
        }
    }

    /// Accounts for a whole slice, and gives whether it is new.
    fn cover(&mut self, area: Area, bytes: u64) -> Result<bool> {
        if area.is_empty() || self.covered.touches(&area) {
            return Ok(false);
        }
        self.covered.add(area.clone())?;
        if bytes > 0 && self.granted()?.checksums {
            self.checksums.on_arrived(area)?;
        }
        self.missing_bytes = self.missing_bytes.map(|missing| missing.saturating_sub(bytes));
        // A sender writes each byte once and reports it afterwards, so it has nothing left in flight.
        if self.missing_bytes == Some(0) {
            self.exposed = false;
        }
        Ok(true)
    }
}

fn check_direct_write(pairing: &Pairing, bytes: u64) -> Result<()> {
    ensure!(
        bytes == 0 || pairing.direct_path().is_some(),
        Protocol,
        "it claims a direct write on a staged link"
    );
    Ok(())
}
