//! Registers memory, and shares a card's registration of the pools among the links that use that card.

use std::sync::{Arc, Weak};

use disagg_core::{Result, ensure};
use disagg_memory::Region;
use disagg_transport::onesided::Segment;
use parking_lot::Mutex;

use crate::fabric::{Access, Domain, Nic, Registration};

/// The ring counts as a region, after any pool.
pub const RING: usize = u32::MAX as usize;
/// EFA has been reported to fail on single registrations of 4 GiB.
const LARGEST_SEGMENT: u64 = 1 << 30;
/// Of one rank on one NIC. That is 128 GiB in the smallest VMM chunks, and about 2 MB of keys.
const MAX_SEGMENTS: usize = 1 << 16;

pub type Segments = Vec<Segment<Arc<Registration>>>;

/// An open NIC, with the pools that it has registered, if any.
pub struct Registered {
    pub domain: Arc<Domain>,
    pub segments: Segments,
    /// What tells it from the others.
    identity: (String, Access, Option<Arc<[Region]>>),
}

/// An entry lasts for as long as a link uses it.
#[derive(Debug, Default)]
pub struct Registry(Mutex<Vec<Weak<Registered>>>);

impl Registry {
    /// Pinning pools takes a card seconds, and it can pin only so much. A provider in software pins nothing,
    /// but has one lock for each domain, so there every rail gets its own.
    pub fn open(&self, nic: &Nic, pools: Option<&Arc<[Region]>>, access: Access) -> Result<Arc<Registered>> {
        let open = || {
            let domain = Domain::open(nic)?;
            let mut segments = Vec::new();
            for (index, pool) in pools.into_iter().flat_map(|pools| pools.iter()).enumerate() {
                register(&domain, index, pool, access, &mut segments)?;
            }
            Ok(Arc::new(Registered {
                domain,
                segments,
                identity: (nic.name.clone(), access, pools.cloned()),
            }))
        };
        // EFA leaves a closed endpoint's emulated writes on a list of the domain's, freed, and any other
        // endpoint's poll would walk that list.
        let must_be_alone = nic.binds_registrations() || (nic.is_efa() && access == Access::Source);
        let Some(pools) = pools.filter(|_| nic.is_card() && !must_be_alone) else {
            return open();
        };
        let is_wanted = |entry: &Arc<Registered>| {
            let (name, purpose, registered) = &entry.identity;
            (name, *purpose) == (&nic.name, access)
                && registered.iter().any(|theirs| Arc::ptr_eq(theirs, pools))
        };
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.strong_count() > 0);
        match entries.iter().filter_map(Weak::upgrade).find(is_wanted) {
            Some(entry) => Ok(entry),
            None => open().inspect(|entry| entries.push(Arc::downgrade(entry))),
        }
    }
}

/// Adds the segments of region number `index`. One dma-buf can span VMM chunks, which an address range cannot.
pub fn register(
    domain: &Arc<Domain>,
    index: usize,
    region: &Region,
    access: Access,
    segments: &mut Segments,
) -> Result<()> {
    let mut offset = 0;
    let mut by_dma_buf = 0;
    let mut refusal = None;
    while offset < region.len() {
        let span = region.slice(offset..region.len().min(offset + LARGEST_SEGMENT))?;
        let registrations = match domain.register_dma_buf(span.clone(), access) {
            Ok(whole) => {
                by_dma_buf += whole.len();
                vec![whole]
            }
            Err(reason) => {
                refusal = Some(reason);
                let parts = span.allocations()?;
                parts.into_iter().map(|part| domain.register(part, access)).collect::<Result<_>>()?
            }
        };
        for registration in registrations {
            let len = registration.len();
            segments.push(Segment { region: index, offset, len, handle: Arc::new(registration) });
            offset += len;
        }
        ensure!(
            segments.len() <= MAX_SEGMENTS,
            Exhausted,
            "the cache takes more than {MAX_SEGMENTS} registrations; allocate it in larger chunks"
        );
    }
    match refusal {
        None => tracing::debug!("registered {region:?} by dma-buf"),
        Some(reason) if by_dma_buf == 0 => tracing::debug!("registered {region:?} by address: {reason}"),
        Some(reason) => {
            tracing::debug!("registered {region:?} by address, but for {by_dma_buf} by dma-buf: {reason}")
        }
    }
    Ok(())
}
