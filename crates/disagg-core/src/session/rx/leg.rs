//! A receiving session's account of what one context rank has delivered.

use std::sync::Arc;

use super::checksums::Checksums;
use crate::planner::{Area, View, Wanted};
use crate::request::Grant;
use crate::session::coverage::{ByteRanges, Coverage, intersect};
use crate::session::{DpRank, Pairing, PeerId};
use crate::wire::{Chunk, PartialSlice, Resumed};
use crate::{Error, Result, ensure, error};

/// A ring sends a request's slices in order, so at most one more is open than the ring has slots.
const MAX_OPEN_SLICES: usize = 1024;
/// A request fails when this many links in a row have broken before they brought any of its bytes.
const MAX_FRUITLESS_LINKS: u32 = 3;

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

/// What a leg keeps of its broken links.
#[derive(Default)]
pub(super) struct Breaks {
    /// Their connections, which the checksums that were begun then still name.
    pub peers: Vec<PeerId>,
    /// Why the last one broke, until the next is up.
    pub unmended: Option<Error>,
    /// The one whose sender may still write the pages. They are not granted again before its fence.
    pub unfenced: Option<(PeerId, Arc<Pairing>)>,
    fruitless: u32,
}

pub(crate) struct RxLeg {
    pub dp_rank: DpRank,
    /// `None` until the connection is up.
    pub pairing: Option<Arc<Pairing>>,
    pub(super) told: Told,
    /// Whether the sender has failed the transfer. It remembers that until we withdraw.
    pub(super) dismissed: bool,
    /// Whether the sender may write to the granted pages by itself. Only proof clears this.
    pub exposed: bool,
    pub(super) breaks: Breaks,
    /// Whether the sender has sent anything of the request.
    pub(super) has_begun: bool,
    /// Set with the grant. The covered areas are disjoint, so none are missing exactly when this is 0.
    missing_bytes: Option<u64>,
    owed_nothing: bool,
    pub(super) checksums: Checksums,
    covered: Coverage,
    open: Vec<OpenSlice>,
}

impl RxLeg {
    pub fn new(dp_rank: DpRank, pairing: Option<Arc<Pairing>>) -> Self {
        Self {
            dp_rank,
            pairing,
            told: Told::Nothing,
            dismissed: false,
            exposed: false,
            breaks: Breaks::default(),
            has_begun: false,
            missing_bytes: None,
            owed_nothing: true,
            checksums: Checksums::default(),
            covered: Coverage::default(),
            open: Vec::new(),
        }
    }

    pub fn on_granted(&mut self, pairing: &Pairing, wanted: Wanted) {
        let bytes = pairing.plan.bytes(wanted, &Area::ALL);
        let missing_bytes = *self.missing_bytes.get_or_insert(bytes);
        self.owed_nothing = bytes == 0;
        self.exposed = missing_bytes > 0 && pairing.direct_path().is_some();
    }

    pub fn on_connected(&mut self, pairing: &Arc<Pairing>) {
        self.pairing = Some(pairing.clone());
        self.breaks.unmended = None;
        // A new link may divide a slice between its paths in another way. Only one that is wholly staged can go on.
        let only_stages = pairing.direct_path().is_none();
        self.open.retain(|slice| only_stages && slice.direct_bytes == 0);
    }

    /// Counts a break of its link, and says whether another link is worth trying.
    pub fn survives_break(&mut self) -> bool {
        if self.told == Told::Grant && self.missing_bytes != Some(0) {
            self.breaks.fruitless += 1;
        }
        self.breaks.fruitless < MAX_FRUITLESS_LINKS
    }

    /// Leaves the connection to `peer`. It will tell the next one everything afresh, and what has arrived.
    pub fn leave(&mut self, peer: PeerId, reason: &Error) {
        if self.exposed {
            self.exposed = false;
            self.breaks.unfenced = self.pairing.clone().map(|pairing| (peer, pairing));
        }
        self.told = Told::Nothing;
        self.breaks.peers.push(peer);
        self.breaks.unmended = Some(reason.clone());
    }

    /// `error`, with the break that led to it if it is that of making a new link.
    pub fn after_break(&self, error: &Error) -> Error {
        match &self.breaks.unmended {
            Some(reason) => error.clone().context(format_args!("{reason}, and no new link was made")),
            None => error.clone(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.pairing.is_some() && self.breaks.unmended.is_none()
    }

    /// What its claims say of earlier links, if there were any.
    pub fn resumed(&self) -> Option<Box<Resumed>> {
        if self.breaks.peers.is_empty() {
            return None;
        }
        let partial =
            |slice: &OpenSlice| PartialSlice { area: slice.area.clone(), bytes: slice.arrived.prefix() };
        Some(Box::new(Resumed {
            has_begun: self.has_begun,
            awaits_fence: self.breaks.unfenced.is_some(),
            covered: self.covered.areas().to_vec(),
            partial: self.open.iter().map(partial).collect(),
        }))
    }

    /// Whether some link, broken or not, may write the pages.
    pub fn may_be_written(&self) -> bool {
        self.exposed || self.breaks.unfenced.is_some()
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
        self.has_begun = true;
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
        self.breaks.fruitless = 0;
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
        if bytes > 0 {
            self.breaks.fruitless = 0;
        }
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
