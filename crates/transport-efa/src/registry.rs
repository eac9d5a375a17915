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
/// The limit for one rank on one NIC. That is 128 GiB in the smallest VMM chunks, and about 2 MB of keys.
const MAX_SEGMENTS: usize = 1 << 16;

pub type Segments = Vec<Segment<Arc<Registration>>>;

/// An open NIC, with the pools that it has registered, if any.
pub struct Registered {
    pub domain: Arc<Domain>,
    pub segments: Segments,
    nic_name: String,
    access: Access,
    pools: Option<Arc<[Region]>>,
}

impl Registered {
    fn open(nic: &Nic, pools: Option<&Arc<[Region]>>, access: Access) -> Result<Arc<Self>> {
        let domain = Domain::open(nic)?;
        let mut segments = Vec::new();
        if let Some(pools) = pools {
            for (index, pool) in pools.iter().enumerate() {
                register(&domain, index, pool, access, &mut segments)?;
            }
        }
        Ok(Arc::new(Self { domain, segments, nic_name: nic.name.clone(), access, pools: pools.cloned() }))
    }

    fn matches(&self, nic: &Nic, pools: &Arc<[Region]>, access: Access) -> bool {
        self.nic_name == nic.name
            && self.access == access
            && self.pools.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, pools))
    }
}

/// An entry lasts for as long as a link uses it.
#[derive(Debug, Default)]
pub struct Registry(Mutex<Vec<Weak<Registered>>>);

impl Registry {
    /// Opens `nic` and registers `pools` with it, or finds an entry that has done so.
    ///
    /// Links share a card's entry, since pinning pools takes seconds and a card can pin only so much. A provider in
    /// software pins nothing, but has one lock for each domain, so there every rail gets its own.
    pub fn open(&self, nic: &Nic, pools: Option<&Arc<[Region]>>, access: Access) -> Result<Arc<Registered>> {
        // EFA leaves a closed endpoint's emulated writes on a list of the domain's, freed, and any other
        // endpoint's poll would walk that list.
        let must_be_alone = nic.binds_registrations() || (nic.is_efa() && access == Access::Source);
        let pools = match pools {
            Some(pools) if nic.is_card() && !must_be_alone => pools,
            _ => return Registered::open(nic, pools, access),
        };
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.strong_count() > 0);
        if let Some(entry) =
            entries.iter().filter_map(Weak::upgrade).find(|entry| entry.matches(nic, pools, access))
        {
            return Ok(entry);
        }
        let entry = Registered::open(nic, Some(pools), access)?;
        entries.push(Arc::downgrade(&entry));
        Ok(entry)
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
