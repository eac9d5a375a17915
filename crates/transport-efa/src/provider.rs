//! A provider of the loaded library: which of its NICs to use, and how to open rails on them.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use disagg_core::{Result, ensure, error};
use disagg_memory::{Device, Region};
use disagg_transport::native::{Choice, choose_cards, pci_device};
use disagg_transport::onesided::{Lease, Segment};
use disagg_transport::{LinkSetup, Ring};

use crate::Efa;
use crate::fabric::{Access, Api, Domain, Endpoint, Key, Nic};
use crate::registry::{self, Cards, RING, Registry, Segments};
use crate::window::MAX_WINDOW;

/// The most NICs that a rank uses.
pub const MAX_NICS: usize = 8;

pub struct Provider {
    pub api: Api,
    name: String,
    registry: Arc<Registry>,
}

/// Which memory a link registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reach {
    pub pools: bool,
    pub ring_on_gpu: bool,
}

/// One end of a link, before it is connected.
pub struct End {
    pub ring: Ring,
    pub rails: Vec<Rail>,
    /// `None` if the link has registered its pools by itself, or not at all.
    pub shared: Option<SharedPools>,
}

/// A link's hold on the registration that it shares with the others.
pub struct SharedPools {
    pub cards: Arc<Cards>,
    pub lease: Lease<Vec<Segments>>,
}

/// One end of a rail.
pub struct Rail {
    pub endpoint: Endpoint,
    pub nic: Nic,
    /// Which of the rank's NICs that is.
    pub nic_index: usize,
    /// The writes that its queues have room for.
    pub depth: usize,
    /// A sender's memory, by the endpoint's numbers.
    pub sources: Vec<Segment<usize>>,
    /// A receiver's memory, by the keys that the sender is to have.
    pub targets: Vec<Segment<Key>>,
    /// Keeps the pools alive until the endpoint is closed.
    _cards: Option<Arc<Cards>>,
}

/// Links that use only some of the cards begin at each in turn.
static NEXT_NIC: AtomicUsize = AtomicUsize::new(0);

impl Provider {
    /// Loads the library. This blocks, as do the other methods.
    pub fn load(efa: &Efa) -> Result<Self> {
        let api = Api::load(efa.library.as_deref())?;
        let name = match efa.provider.as_deref() {
            None => "efa",
            // What later versions call `tcp` is `net` in 1.17, whose own `tcp` takes 70 MB for each endpoint.
            Some("tcp") if !api.is_at_least(1, 18) => "net",
            Some(name) => name,
        };
        Ok(Self { api, name: name.into(), registry: efa.registry.clone() })
    }

    /// The cards that are nearest to `device`, or on a later `turn` a spare one. For a provider in software, it is the
    /// one interface that has `ip`.
    pub fn nics(&self, device: Device, gpu_memory: bool, ip: IpAddr, turn: u32) -> Result<Choice<Nic>> {
        let name = &self.name;
        let version = self.api.version();
        // As EFA's provider starts, it allocates on the current GPU, and would make a context on GPU 0 for that.
        let _current = device.enter()?;
        let mut nics = Nic::list(self.api, name, gpu_memory, None)?;
        if nics.first().is_some_and(|nic| !nic.is_card()) {
            if nics[0].uses_ip {
                nics = Nic::list(self.api, name, gpu_memory, Some(ip))?;
            }
            nics.truncate(1);
        }
        ensure!(
            !nics.is_empty() || !gpu_memory,
            Device,
            "libfabric {version} cannot reach GPU memory with provider {name}; that takes a provider with \
             FI_HMEM, in a libfabric configured --with-cuda"
        );
        ensure!(
            !nics.is_empty(),
            Unavailable,
            "libfabric {version} finds no device of provider {name} that does RDM writes; attach one and \
             install its driver, or name another provider (`fi_info -t FI_EP_RDM` lists them)"
        );
        if nics[0].is_efa() {
            self.api.check_fork_is_safe()?;
        }
        let place = |address: &str| pci_device(Path::new("/sys"), address);
        let gpu = device.pci_address()?.as_deref().map(place);
        let mut choice = choose_cards(nics, gpu, turn, |nic| nic.pci_address.as_deref().map(place));
        choice.cards.truncate(MAX_NICS);
        Ok(choice)
    }

    /// Registers a little of a GPU's memory. Some builds without CUDA list NICs for it all the same.
    pub fn try_gpu_memory(&self, device: Device, ip: IpAddr) -> Result<()> {
        let nic = &self.nics(device, true, ip, 0)?.cards[0];
        let _current = device.enter()?;
        let spans = registry::spans([(RING, &Region::allocate_plain(device, 4096)?)], nic)?;
        registry::register(&Domain::open(nic)?, &spans, Access::Target, None)?;
        Ok(())
    }

    /// Registers the pools with the best cards, if links will share that.
    pub fn register_ahead(&self, setup: &LinkSetup) -> Result<()> {
        let nics = self.nics(setup.device, false, setup.local_ip, 0)?;
        if setup.allow_direct && nics.cards[0].is_card() && is_shared(&nics.cards[0], Access::Target) {
            let nics = self.nics(setup.device, setup.device.is_gpu(), setup.local_ip, 0)?;
            let _current = setup.device.enter()?;
            self.share(&nics, setup)?;
        }
        Ok(())
    }

    /// Opens `count` rails, which take the NICs in turn, and the ring that all of them reach.
    pub fn open(&self, setup: &LinkSetup, reach: Reach, count: usize, access: Access) -> Result<End> {
        let device = if reach.pools || reach.ring_on_gpu { setup.device } else { Device::Host };
        let choice = self.nics(setup.device, device.is_gpu(), setup.local_ip, setup.card_turn)?;
        let nics = &choice.cards;
        let _current = device.enter()?;
        let ring = if reach.ring_on_gpu {
            Ring::new(Region::allocate_plain(device, Ring::bytes(setup.ring))?, setup.ring)?
        } else {
            Ring::on_host(setup.ring, setup.device)?
        };
        let is_shared = reach.pools && is_shared(&nics[0], access);
        let shared = if is_shared { Some(self.share(&choice, setup)?) } else { None };
        let own_pools = if reach.pools && !is_shared { &setup.pools[..] } else { &[] };
        let own = registry::spans(own_pools.iter().enumerate().chain([(RING, ring.region())]), &nics[0])?;

        let first = if count < nics.len() { NEXT_NIC.fetch_add(count, Ordering::Relaxed) } else { 0 };
        let mut rails = Vec::new();
        for turn in 0..count {
            let index = first.wrapping_add(turn) % nics.len();
            let rail = Rail::open(&nics[index], index, shared.as_ref(), &own, device, access);
            rails.push(rail.map_err(|error| error.context(&nics[index].name))?);
        }
        Ok(End { ring, rails, shared })
    }

    fn share(&self, nics: &Choice<Nic>, setup: &LinkSetup) -> Result<SharedPools> {
        let cards = self.registry.open(&nics.cards, nics.is_spare, &setup.pools, setup.device)?;
        Ok(SharedPools { lease: cards.keys.lease_blocking()?, cards })
    }
}

/// A provider in software pins nothing, but has one lock for each domain, so there every rail gets its own.
fn is_shared(nic: &Nic, access: Access) -> bool {
    let may_share_domain = access == Access::Target || nic.lets_senders_share_a_domain();
    nic.has_hardware_keys() && !nic.binds_registrations() && may_share_domain
}

impl Rail {
    /// `own` is the memory that is registered for this rail alone.
    fn open(
        nic: &Nic,
        nic_index: usize,
        shared: Option<&SharedPools>,
        own: &[registry::Span],
        device: Device,
        access: Access,
    ) -> Result<Self> {
        let (domain, pools) = match shared {
            Some(SharedPools { cards, lease }) => {
                (cards.domains[nic_index].clone(), lease.registration[nic_index].clone())
            }
            None => (Domain::open(nic)?, Vec::new()),
        };
        let queue = if access == Access::Source { nic.transmit_queue } else { nic.receive_queue };
        // With a power of two, a place in the queue tells a write's number by wrapping arithmetic.
        let depth = 1 << queue.clamp(1, MAX_WINDOW).ilog2();
        let mut endpoint = Endpoint::open(&domain, device, depth)?;
        let own = registry::register(&domain, own, access, None)?;
        let mut sources = Vec::new();
        let mut targets = Vec::new();
        if access == Access::Source {
            for segment in pools.iter().chain(&own) {
                sources.push(segment.with(endpoint.adopt(segment.handle.clone())?));
            }
        } else {
            // The endpoint must not hold the shared registration, whose keys another link's fence may have to revoke.
            for segment in &own {
                endpoint.adopt(segment.handle.clone())?;
            }
            targets = [registry::keys_of(&pools)?, registry::keys_of(&own)?].concat();
        }
        let cards = shared.map(|shared| shared.cards.clone());
        Ok(Self { endpoint, nic: nic.clone(), nic_index, depth, sources, targets, _cards: cards })
    }
}

/// As in `efa on rdmap16s0-rdm, rdmap17s0-rdm`.
pub fn describe(nics: &[Nic]) -> Result<String> {
    let first = nics.first().ok_or_else(|| error!(Unavailable, "there is no NIC"))?;
    let provider = first.provider_name();
    Ok(format!("{provider} on {}", Vec::from_iter(nics.iter().map(|nic| &*nic.name)).join(", ")))
}
