//! What the links of one transceiver share: a context, and the registrations of the pools.

use std::sync::Arc;

use disagg_core::{ErrorKind, Result, ensure};
use disagg_memory::{Device, Region};
use disagg_transport::onesided::SharedKeys;
use disagg_transport::{LinkSetup, Profile, Ring, blocking, drop_aside};
use parking_lot::Mutex;

use crate::active_message::Targets;
use crate::context::Context;
use crate::lanes::{Lane, Lanes};
use crate::memory::{self, Pools, Registration};
use crate::scope::Scope;
use crate::sys::Api;
use crate::worker::Worker;

pub type PoolKeys = Arc<SharedKeys<Pools<Registration>>>;

pub struct Domain {
    pub scope: Scope,
    pub lanes: Lanes,
    context: Arc<Context>,
    pools: Mutex<Vec<KnownPools>>,
}

/// A cache's pools, and their registrations with this context.
struct KnownPools {
    regions: Arc<[Region]>,
    keys: PoolKeys,
}

impl Domain {
    /// Opens a context with those of the `found` lanes that `scope` allows. This blocks.
    pub fn open(api: Api, scope: Scope, found: &Lanes) -> Result<Self> {
        let lanes = scope.narrow(found)?;
        let context = Context::open(api, scope.device, &scope.settings(&api, &lanes))?;
        Ok(Self { scope, lanes, context: Arc::new(context), pools: Mutex::default() })
    }

    /// Makes a worker, which takes a port if the lanes have tcp.
    pub async fn worker(&self, targets: Arc<Targets>) -> Result<Worker> {
        let context = self.context.clone();
        blocking(move || {
            let _current = context.device.enter()?;
            Worker::new(&context, targets)
        })
        .await
    }

    /// Makes a worker, unless the range of ports may be used up.
    pub async fn worker_if_room(&self, targets: Arc<Targets>) -> Result<Option<Worker>> {
        let takes_a_port_of_few = self.scope.has_port_range() && self.lanes.has("tcp");
        match self.worker(targets).await {
            Err(error) if error.kind() == ErrorKind::Exhausted && takes_a_port_of_few => Ok(None),
            made => made.map(Some),
        }
    }

    /// Runs `prepare` on a thread that may block, to connect a worker or to ask for its address.
    pub async fn prepare<T: Send + 'static>(
        &self,
        mut worker: Worker,
        prepare: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<(Worker, T)> {
        let device = self.scope.device;
        blocking(move || {
            let _current = device.enter()?;
            let prepared = prepare(&mut worker)?;
            Ok((worker, prepared))
        })
        .await
    }

    /// Marks a link as a fallback if it is on a spare card, `lacks_workers`, or listens beyond the ports of its `setup`.
    pub fn note_shortage(&self, mut profile: Profile, setup: &LinkSetup, lacks_workers: bool) -> Profile {
        if self.scope.has_spare_card {
            profile = profile.on_spare_card();
        }
        let outcome = if !self.scope.keeps_to(&setup.ports) {
            "listens on other ports"
        } else if lacks_workers {
            "has fewer workers"
        } else {
            return profile;
        };
        profile.also_fallback(format_args!(
            "ucx {outcome}, since ports is used up; it needs one for each stream of each link"
        ))
    }

    /// Whether bytes may go by datagrams, which UCX acknowledges and sends again only while it is polled.
    pub fn carries_by_datagrams(&self) -> bool {
        self.lanes.any(Lane::is_datagram) && !self.lanes.any(Lane::is_connection)
    }

    /// A new ring on `device`: the host, or the cache's GPU. CUDA IPC takes `cudaMalloc`'s memory everywhere.
    pub async fn ring(&self, setup: &LinkSetup, device: Device) -> Result<(Ring, Arc<Registration>)> {
        let memory = self.allocate(device, Ring::bytes(setup.ring)).await?;
        Ok((Ring::new(memory.region.clone(), setup.ring)?, memory))
    }

    pub async fn allocate(&self, device: Device, len: u64) -> Result<Arc<Registration>> {
        let context = self.context.clone();
        blocking(move || {
            Registration::new(&context, memory::allocate(device, len)?.reachable_from(context.device)?, None)
        })
        .await
    }

    /// The registration of the link's pools, which all links share. The first lease makes it.
    pub fn pools(&self, setup: &LinkSetup) -> PoolKeys {
        let mut known = self.pools.lock();
        // Forget the pools that only this list still holds.
        let forgotten = Vec::from_iter(known.extract_if(.., |entry| Arc::strong_count(&entry.regions) == 1));
        if !forgotten.is_empty() {
            drop_aside(forgotten);
        }
        if let Some(entry) = known.iter().find(|entry| Arc::ptr_eq(&entry.regions, &setup.pools)) {
            return entry.keys.clone();
        }
        let context = self.context.clone();
        let regions = setup.pools.to_vec();
        let keys = SharedKeys::new(move |witness| Pools::register(&context, &regions, &witness));
        known.push(KnownPools { regions: setup.pools.clone(), keys: keys.clone() });
        keys
    }

    /// Before 1.19 the peer's worker answers every get in peer-error mode. A trial by gets would then always fail,
    /// and over tcp UCX aborts the peer if we die before its answer.
    pub fn emulates_gets(&self) -> bool {
        !self.context.api.is_at_least(19)
    }

    pub fn check_gpu_support(&self) -> Result<()> {
        gpu_support(&self.context.api, &self.lanes)
    }
}

/// Whether UCX may be given GPU memory at all.
pub fn gpu_support(api: &Api, lanes: &Lanes) -> Result<()> {
    ensure!(api.is_at_least(16), Unavailable, "UCX puts GPU memory only from version 1.16 on");
    ensure!(lanes.has("cuda_copy"), Unavailable, "UCX is built without CUDA, or UCX_TLS lacks cuda_copy");
    Ok(())
}

#[cfg(test)]
mod tests {
    use disagg_core::staging::RingShape;
    use disagg_testkit::present;

    use super::*;
    use crate::Ucx;

    #[tokio::test]
    async fn pools_are_registered_once_and_not_kept_beyond_their_owner() {
        let setup = || {
            let pools = [Region::allocate_private(4096).unwrap()].into();
            LinkSetup::new(pools, Device::Host, RingShape::new(1, 1, 64))
        };
        let ucx = Ucx::default();
        let first = setup();
        let second = setup();
        let Some(domain) = present("ucx", ucx.domain(Scope::of(&first, true), 0).await) else { return };
        let registered = Arc::downgrade(&domain.pools(&first).lease().await.unwrap().registration);
        let again =
            ucx.domain(Scope::of(&first, true), 0).await.unwrap().pools(&first).lease().await.unwrap();
        assert_eq!(registered.as_ptr(), Arc::as_ptr(&again.registration));
        drop((first, again));
        domain.pools(&second);
        let freed = async {
            while registered.strong_count() > 0 {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(30), freed).await.unwrap();
    }
}
