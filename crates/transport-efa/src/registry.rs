//! Registers memory, and shares the cards' registration of the pools among all links of a rank.

use std::sync::{Arc, Weak};

use disagg_core::{Result, ensure, error};
use disagg_memory::{Device, Region};
use disagg_transport::onesided::{Segment, SharedKeys, Witness};
use parking_lot::Mutex;

use crate::fabric::{Access, DmaBuf, Domain, Key, Nic, Registration};

/// The ring counts as a region, after any pool.
pub const RING: usize = u32::MAX as usize;
/// EFA has been reported to fail on single registrations of 4 GiB.
const LARGEST_SEGMENT: u64 = 1 << 30;
/// The limit for one rank on one NIC. That is 128 GiB in the smallest VMM chunks, and about 2 MB of keys.
const MAX_SEGMENTS: usize = 1 << 16;

pub type Segments = Vec<Segment<Arc<Registration>>>;

/// Open cards, and the pools' registration with each. Pinning pools takes seconds, and a card can pin only so much.
pub struct Cards {
    pub domains: Vec<Arc<Domain>>,
    /// It has an entry for each of the domains.
    pub keys: Arc<SharedKeys<Vec<Segments>>>,
    pools: Arc<[Region]>,
}

#[derive(Default)]
pub struct Registry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    all: Vec<Weak<Cards>>,
    /// Those of the best cards last for as long as their pools, and those of spare ones for as long as a link uses them.
    kept: Vec<Arc<Cards>>,
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}

impl Registry {
    /// Opens `nics` for `pools` on `device`, or finds an entry that has done so. The first lease registers them.
    pub fn open(
        &self,
        nics: &[Nic],
        is_spare: bool,
        pools: &Arc<[Region]>,
        device: Device,
    ) -> Result<Arc<Cards>> {
        let mut entries = self.0.lock();
        let matches = |cards: &Arc<Cards>| {
            let names = cards.domains.iter().map(|domain| &domain.nic().name);
            Arc::ptr_eq(&cards.pools, pools) && names.eq(nics.iter().map(|nic| &nic.name))
        };
        if let Some(cards) = entries.all.iter().filter_map(Weak::upgrade).find(matches) {
            return Ok(cards);
        }
        entries.kept.retain(|cards| Arc::strong_count(&cards.pools) > 1);
        entries.all.retain(|cards| cards.strong_count() > 0);
        let domains = nics.iter().map(Domain::open).collect::<Result<Vec<_>>>()?;
        let registering = domains.clone();
        let regions = pools.to_vec();
        let keys =
            SharedKeys::new(move |witness| register_with_all(&registering, &regions, device, &witness));
        let cards = Arc::new(Cards { domains, keys, pools: pools.clone() });
        entries.all.push(Arc::downgrade(&cards));
        if !is_spare {
            entries.kept.push(cards.clone());
        }
        Ok(cards)
    }
}

/// A part of a region that one registration may hold. One dma-buf can span VMM chunks, which an address range cannot.
pub struct Span {
    segment: Segment<Region>,
    dma_buf: Result<DmaBuf>,
}

/// Cuts the regions, each with its number, for registering with any card like `nic`.
pub fn spans<'a>(regions: impl IntoIterator<Item = (usize, &'a Region)>, nic: &Nic) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    for (index, region) in regions {
        for offset in (0..region.len()).step_by(LARGEST_SEGMENT as usize) {
            let part = region.slice(offset..region.len().min(offset + LARGEST_SEGMENT))?;
            let dma_buf = DmaBuf::export(part.clone(), nic);
            spans.push(Span {
                segment: Segment { region: index, offset, len: part.len(), handle: part },
                dma_buf,
            });
        }
    }
    Ok(spans)
}

pub fn register(
    domain: &Arc<Domain>,
    spans: &[Span],
    access: Access,
    witness: Option<&Witness>,
) -> Result<Segments> {
    let mut segments = Vec::new();
    for Span { segment: Segment { region, offset, handle: memory, .. }, dma_buf } in spans {
        let registrations = match dma_buf.clone().and_then(|file| domain.register_dma_buf(file, access)) {
            Ok(whole) => {
                tracing::debug!("registered {memory:?} by dma-buf");
                vec![whole]
            }
            Err(reason) => {
                tracing::debug!("registering {memory:?} by address: {reason}");
                let parts = memory.allocations()?;
                parts.into_iter().map(|part| domain.register(part, access)).collect::<Result<_>>()?
            }
        };
        let mut offset = *offset;
        for registration in registrations {
            let len = registration.len();
            let handle = Arc::new(registration.witnessed_by(witness));
            segments.push(Segment { region: *region, offset, len, handle });
            offset += len;
        }
        ensure!(
            segments.len() <= MAX_SEGMENTS,
            Exhausted,
            "the cache takes more than {MAX_SEGMENTS} registrations; allocate it in larger chunks"
        );
    }
    Ok(segments)
}

/// What a peer needs in order to write to `segments`.
pub fn keys_of(segments: &Segments) -> Result<Vec<Segment<Key>>> {
    segments.iter().map(|segment| Ok(segment.with(segment.handle.key()?))).collect()
}

/// Each card has a thread, since each pins the pools by itself.
fn register_with_all(
    domains: &[Arc<Domain>],
    pools: &[Region],
    device: Device,
    witness: &Witness,
) -> Result<Vec<Segments>> {
    let Some(first) = domains.first() else { return Ok(Vec::new()) };
    let spans = spans(pools.iter().enumerate(), first.nic())?;
    let register_with = |domain: &Arc<Domain>| {
        let _current = device.enter()?;
        register(domain, &spans, Access::Both, Some(witness))
            .map_err(|error| error.context(&domain.nic().name))
    };
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for domain in domains {
            let thread = std::thread::Builder::new().name("disagg-link".into());
            let started = thread.spawn_scoped(scope, || register_with(domain));
            threads.push(started.map_err(|cause| error!(Exhausted, "cannot start a thread: {cause}"))?);
        }
        let panicked = |_| error!(Device, "the thread that was registering the pools panicked");
        threads.into_iter().map(|thread| thread.join().map_err(panicked)?).collect()
    })
}
