//! What the links of one transceiver share: a context, and the registrations of the pools.

use std::sync::Arc;

use disagg_core::{Result, ensure};
use disagg_memory::{Device, Region};
use disagg_transport::{LinkSetup, Ring, blocking};
use parking_lot::Mutex;

use crate::context::Context;
use crate::lanes::Lanes;
use crate::memory::{self, Pools, Registration};
use crate::parcel::Targets;
use crate::scope::Scope;
use crate::sys::Api;
use crate::worker::Worker;

type Registered = Arc<Pools<Registration>>;

pub struct Domain {
    pub scope: Scope,
    pub lanes: Lanes,
    context: Arc<Context>,
    pools: Mutex<Vec<(Arc<[Region]>, Registered)>>,
}

impl Domain {
    /// It blocks.
    pub fn open(api: Api, scope: Scope, found: &Lanes) -> Result<Self> {
        let lanes = scope.narrow(found)?;
        let context = Context::open(api, scope.device, &scope.settings(&api, &lanes))?;
        Ok(Self { scope, lanes, context: Arc::new(context), pools: Mutex::default() })
    }

    /// Makes a worker, and has `prepare` connect it or ask its address.
    pub async fn worker<T: Send + 'static>(
        &self,
        targets: Arc<Targets>,
        prepare: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<(Worker, T)> {
        let context = self.context.clone();
        blocking(move || {
            let _current = context.device.enter()?;
            let mut worker = Worker::new(&context, targets)?;
            prepare(&mut worker).map(|prepared| (worker, prepared))
        })
        .await
    }

    /// A new ring on `device`: the host, or the cache's GPU. CUDA IPC takes `cudaMalloc`'s memory everywhere.
    pub async fn ring(&self, setup: &LinkSetup, device: Device) -> Result<(Ring, Arc<Registration>)> {
        let memory = self.allocate(device, Ring::bytes(setup.ring)).await?;
        Ok((Ring::new(memory.region.clone(), setup.ring)?, memory))
    }

    pub async fn allocate(&self, device: Device, len: u64) -> Result<Arc<Registration>> {
        let context = self.context.clone();
        blocking(move || {
            Registration::new(&context, memory::allocate(device, len)?.reachable_from(context.device)?)
        })
        .await
    }

    /// Registers them the first time that they are asked for.
    pub async fn pools(self: &Arc<Self>, setup: &LinkSetup) -> Result<Registered> {
        let (domain, pools) = (self.clone(), setup.pools.clone());
        blocking(move || {
            let mut known = domain.pools.lock();
            known.retain(|(pools, _)| Arc::strong_count(pools) > 1);
            if let Some((_, registered)) = known.iter().find(|(other, _)| Arc::ptr_eq(other, &pools)) {
                return Ok(registered.clone());
            }
            let registered = Arc::new(Pools::register(&domain.context, &pools)?);
            known.push((pools, registered.clone()));
            Ok(registered)
        })
        .await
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
        let (ucx, first, second) = (Ucx::default(), setup(), setup());
        let Some(domain) = present("ucx", ucx.domain(&first).await) else { return };
        let registered = Arc::downgrade(&domain.pools(&first).await.unwrap());
        let again = ucx.domain(&first).await.unwrap().pools(&first).await.unwrap();
        assert_eq!(registered.as_ptr(), Arc::as_ptr(&again));
        drop((first, again));
        domain.pools(&second).await.unwrap();
        assert!(registered.upgrade().is_none());
    }
}
