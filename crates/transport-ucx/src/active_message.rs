//! Stands in for puts over tcp: an active message whose header says where the parts of its data go.
//!
//! In peer-error mode UCX only emulates those puts, and the receiver answers each fragment. If the sender has
//! died meanwhile, that answer fails, and UCX aborts the receiver's process (`ucp_progress_rma_cmpl`, up to
//! 1.22). Active messages need no answer, since a flush over tcp is itself answered only after all that came before
//! it. They also carry many runs at once, and the receiver checks where each goes.

use std::collections::{BTreeMap, VecDeque};

use disagg_core::{Result, error};
use disagg_memory::Region;
use parking_lot::RwLock;

use crate::memory::Operation;

/// The most data in one message. Over loopback, UCX's default of 8 KiB moves 0.6 GB/s, and any size
/// from 128 to 512 KiB about 3.
const BYTES: u64 = 256 << 10;
/// UCX keeps 8 KiB for a header.
const MAX_PARTS: usize = 256;
/// What the header holds for each part: an address and a length.
const PART_BYTES: usize = 16;
/// A tcp segment of this size holds any message whole.
pub const SEGMENT_BYTES: u64 = BYTES + (8 << 10);

/// The one message that a sender has under way. One is enough, since the socket's buffer does the pipelining.
#[derive(Default)]
pub struct ActiveMessage {
    pub header: Vec<u8>,
    buffer: Option<Region>,
}

impl ActiveMessage {
    /// Takes as much of `puts` as fits, and gives its data: a lone part where it lies, and several in a buffer.
    pub fn pack(&mut self, puts: &mut VecDeque<Operation>) -> Result<Region> {
        let mut parts = Vec::new();
        let mut len = 0;
        self.header.clear();
        while len < BYTES
            && parts.len() < MAX_PARTS
            && let Some(put) = puts.front_mut()
        {
            let part = put.len.min(BYTES - len);
            parts.push((len, put.ours.memory.region.slice(put.ours.offset..put.ours.offset + part)?));
            self.header.extend([put.target(), part].map(u64::to_le_bytes).as_flattened());
            put.advance(part);
            len += part;
            puts.pop_front_if(|put| put.len == 0);
        }
        if let [(_, lone)] = &parts[..] {
            return Ok(lone.clone());
        }
        let buffer = match &self.buffer {
            Some(buffer) => buffer,
            None => self.buffer.insert(Region::allocate_private(BYTES)?),
        };
        for (start, part) in &parts {
            buffer.slice(*start..len)?.copy_from(part)?;
        }
        buffer.slice(0..len)
    }
}

/// The host memory to which one link's messages may write.
#[derive(Default)]
pub struct Targets(RwLock<BTreeMap<Bounds, Region>>);

/// Where a region lies. They sort by address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bounds {
    start: u64,
    len: u64,
}

impl Targets {
    pub fn allow<'a>(&self, regions: impl IntoIterator<Item = &'a Region>) {
        let on_host = regions.into_iter().filter(|region| !region.device().is_gpu());
        let entry = |region: &Region| {
            (Bounds { start: region.as_ptr().addr() as u64, len: region.len() }, region.clone())
        };
        self.0.write().extend(on_host.map(entry));
    }

    /// Copies a message's parts to their places. It fails at the first part that lies in no allowed region.
    pub fn unpack(&self, header: &[u8], mut data: &[u8]) -> Result<()> {
        let regions = self.0.read();
        let stray = || error!(Protocol, "an active message strays outside the pools");
        for part in header.as_chunks::<PART_BYTES>().0 {
            let part = u128::from_le_bytes(*part);
            let address = part as u64;
            let len = (part >> 64) as u64;
            let bytes = data.split_off(..len as usize).ok_or_else(stray)?;
            // Regions may overlap, so the last one that starts before the part need not be the one that holds it.
            let mut starting_before = regions.range(..=Bounds { start: address, len: u64::MAX });
            let holds = |bounds: &Bounds| (address - bounds.start).saturating_add(len) <= bounds.len;
            let (bounds, region) = starting_before.rfind(|(bounds, _)| holds(bounds)).ok_or_else(stray)?;
            region.write(address - bounds.start, bytes)?;
        }
        if data.is_empty() { Ok(()) } else { Err(stray()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_lands_only_inside_memory_that_is_allowed() {
        let whole = Region::allocate_private(30).unwrap();
        let targets = Targets::default();
        targets.allow([&whole.slice(10..20).unwrap()]);
        let unpack = |offset: u64, len: u64, data: &[u8]| {
            let address = (whole.as_ptr().addr() as u64).wrapping_add(offset);
            targets.unpack([address, len].map(u64::to_le_bytes).as_flattened(), data).is_ok()
        };
        for (offset, len) in [(9, 2), (19, 2), (20, 2), (u64::MAX >> 1, 2), (10, 3), (10, u64::MAX)] {
            assert!(!unpack(offset, len, &[1, 1]), "{len} bytes at {offset}");
        }
        assert!(unpack(18, 2, &[7, 8]));
        let mut bytes = [0; 30];
        whole.read(0, &mut bytes).unwrap();
        assert_eq!(bytes[..], [&[0; 18][..], &[7, 8], &[0; 10]].concat());
    }
}
