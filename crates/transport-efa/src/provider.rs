//! A provider of the loaded library: which of its NICs to use, and how to open rails on them.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_memory::{Device, Region};
use disagg_transport::onesided::Segment;
use disagg_transport::{LinkSetup, Ring};

use crate::fabric::{Access, Api, Endpoint, Nic, Registration};
use crate::registry::{self, RING, Registered, Registry};
use crate::window::MAX_WINDOW;
use crate::{Efa, pcie};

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

/// One end of a rail.
pub struct Rail {
    pub endpoint: Endpoint,
    pub nic: Nic,
    /// The writes that its queues have room for.
    pub depth: usize,
    /// Its memory, by the endpoint's numbers.
    pub segments: Vec<Segment<usize>>,
    /// Keeps the registry's entry alive. It is `None` for registrations that are bound to the endpoint, since only
    /// the endpoint may close those.
    _pools: Option<Arc<Registered>>,
}

impl Provider {
    /// Loads the library. This blocks, as do the other methods.
    pub fn load(efa: &Efa) -> Result<Self> {
        let name = efa.provider.clone().unwrap_or_else(|| "efa".into());
        Ok(Self { api: Api::load(efa.library.as_deref())?, name, registry: efa.registry.clone() })
    }

    /// The cards that are nearest to `device`; for a provider in software, the one interface that has `ip`.
    pub fn nics(&self, device: Device, gpu_memory: bool, ip: IpAddr) -> Result<Vec<Nic>> {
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
        if let Some(gpu) = device.pci_address()? {
            nics = pcie::nearest(Path::new("/sys"), &gpu, nics, |nic| nic.pci_address.as_deref());
        }
        nics.truncate(MAX_NICS);
        Ok(nics)
    }

    /// Opens `count` rails, which take the NICs in turn, and the ring that all of them reach.
    pub fn open(
        &self,
        setup: &LinkSetup,
        reach: Reach,
        count: usize,
        access: Access,
    ) -> Result<(Ring, Vec<Rail>)> {
        let device = if reach.pools || reach.ring_on_gpu { setup.device } else { Device::Host };
        let nics = self.nics(setup.device, device.is_gpu(), setup.local_ip)?;
        let _current = device.enter()?;
        let ring = if reach.ring_on_gpu {
            Ring::new(Region::allocate_plain(device, Ring::bytes(setup.ring))?, setup.ring)?
        } else {
            Ring::on_host(setup.ring, setup.device)?
        };
        let regions = if reach.pools { Some(&setup.pools) } else { None };
        let open = |nic: &Nic| {
            let pools = self.registry.open(nic, regions, access)?;
            let queue = if access == Access::Source { nic.transmit_queue } else { nic.receive_queue };
            // With a power of two, a place in the queue tells a write's number by wrapping arithmetic.
            let depth = 1 << queue.clamp(1, MAX_WINDOW).ilog2();
            let mut endpoint = Endpoint::open(&pools.domain, device, depth)?;
            let mut memory = pools.segments.clone();
            registry::register(&pools.domain, RING, ring.region(), access, &mut memory)?;
            let pools = if nic.binds_registrations() {
                drop(pools);
                None
            } else {
                Some(pools)
            };
            let adopt = |segment: &Segment<Arc<Registration>>| {
                endpoint.adopt(segment.handle.clone()).map(|number| segment.with(number))
            };
            let segments = memory.iter().map(adopt).collect::<Result<_>>()?;
            Ok(Rail { endpoint, nic: nic.clone(), depth, segments, _pools: pools })
        };
        let on_nic = |nic: &Nic| open(nic).map_err(|error: disagg_core::Error| error.context(&nic.name));
        let rails = nics.iter().cycle().take(count).map(on_nic).collect::<Result<_>>()?;
        Ok((ring, rails))
    }
}

/// As in `efa on rdmap16s0-rdm, rdmap17s0-rdm`.
pub fn describe(nics: &[Nic]) -> Result<String> {
    let first = nics.first().ok_or_else(|| error!(Unavailable, "there is no NIC"))?;
    Ok(format!("{} on {}", first.provider, Vec::from_iter(nics.iter().map(|nic| &*nic.name)).join(", ")))
}
