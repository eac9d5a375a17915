//! The receiver's end. It only keeps its workers polled, and sees to it that a late put does no harm.
//!
//! UCX checks no key over tcp or shared memory, so unregistering protects nothing. The fence depends on who writes:
//!
//! | The endpoint's lanes | Who writes | Proof that it has stopped |
//! |---|---|---|
//! | Only `tcp`, `sysv`, `posix` | Our workers | They are destroyed |
//! | Any other | The sender, its GPU or a card | On one host, it lets go or exits. Between hosts, none |

use std::mem::{ManuallyDrop, take};
use std::sync::Arc;

use disagg_core::{Result, ensure};
use disagg_memory::{Device, Region};
use disagg_transport::same_host::SenderWatch;
use disagg_transport::{Direct, Inlet, LinkSetup, Profile, Relay, async_trait, blocking};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::domain::Domain;
use crate::handshake::{self, Address, Terms};
use crate::lanes::{Lane, Lanes};
use crate::worker::Worker;
use crate::worker_task::WorkerTask;

/// UCX itself allows 64.
const MAX_LANES: usize = 64;
const MAX_NAME_BYTES: usize = 64;

pub struct UcxInlet {
    profile: Profile,
    tasks: Vec<WorkerTask>,
    /// The lanes of the sender's endpoint.
    lanes: Lanes,
    /// Held only for the sender to see it close.
    relay: parking_lot::Mutex<Option<Relay>>,
    exposure: Mutex<Exposure>,
}

impl UcxInlet {
    pub async fn accept(
        domain: Arc<Domain>,
        worker: Worker,
        setup: &LinkSetup,
        mut relay: Relay,
    ) -> Result<Self> {
        let when_elsewhere = |reason| {
            // Refuse here, since UCX would print its own failure to connect.
            let has_network = domain.lanes.any(|lane| lane.is_tcp() || lane.is_card());
            ensure!(has_network || setup.named, Unavailable, "UCX has no RDMA device, and {reason}");
            Ok(())
        };
        let watch = SenderWatch::accept(&mut relay, when_elsewhere).await?;
        let mut exposure = Exposure { watch, gone: false, rings: Vec::new(), runtime: Handle::current() };

        let targets = worker.targets();
        let (first, address) = listen(&domain, worker).await?;
        relay.send(&address)?;
        let lanes = bounded(relay.receive().await?)?;

        let mut off_gpu = None;
        let mut devices = handshake::ring_devices(setup).into_iter();
        let (ring, registration, data) = loop {
            let device = devices.next().unwrap_or(Device::Host);
            let made = async {
                if device.is_gpu() {
                    domain.check_gpu_support()?;
                    ensure!(!lanes.end_in_a_worker(), Unavailable, "its only lanes to the peer are {lanes}");
                }
                domain.ring(setup, device).await
            };
            let made = made.await;
            if let Ok((ring, registration)) = &made {
                first.keep(registration.clone());
                targets.allow([ring.region()]);
                if lanes.any(Lane::is_mapping) {
                    exposure.rings.push(ring.region().clone());
                }
            }
            relay.send(&made.clone().and_then(|(_, registration)| registration.key()))?;
            let data = relay.receive::<Result<Lanes>>().await?.and_then(bounded);
            match made.and_then(|(ring, registration)| Ok((ring, registration, data?))) {
                Err(reason) if device.is_gpu() => off_gpu = Some(reason),
                tried => break tried?,
            }
        };

        let mut pools = None;
        let mut direct = Ok(None);
        if handshake::may_write_pools(setup, &ring) {
            let registered = domain.pools(setup).await;
            pools = registered.clone().ok();
            targets.allow(&*setup.pools);
            if let Some(pools) = &pools {
                first.keep(pools.clone());
            }
            relay.send(&blocking(move || registered?.keys()).await)?;
            direct = relay.receive().await?;
        }

        let mut tasks = vec![first];
        let mut addresses = Vec::new();
        let wanted = handshake::workers(setup, &data);
        for _ in 1..wanted {
            let Some(worker) = domain.worker_if_room(targets.clone()).await? else { break };
            let (task, address) = listen(&domain, worker).await?;
            task.keep(Arc::new((registration.clone(), pools.clone())));
            tasks.push(task);
            addresses.push(address);
        }
        relay.send(&addresses)?;
        let profile = Terms { data, off_gpu, direct }.profile(ring);
        let profile = domain.note_shortage(profile, setup, tasks.len() < wanted);
        Ok(Self { profile, tasks, lanes, relay: Some(relay).into(), exposure: Mutex::new(exposure) })
    }
}

#[async_trait]
impl Inlet for UcxInlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn fence(&self) {
        self.tasks.iter().for_each(WorkerTask::close);
        self.relay.lock().take();
        // Without direct writes, a late put can reach only the ring.
        if self.profile.direct == Direct::Never {
            return;
        }
        for task in &self.tasks {
            task.ended().await;
        }
        if !self.lanes.end_in_a_worker() && !self.exposure.lock().await.has_ended().await {
            // No proof can come, so the pages stay in quarantine.
            std::future::pending().await
        }
    }
}

async fn listen(domain: &Domain, worker: Worker) -> Result<(WorkerTask, Address)> {
    let (worker, address) = domain.prepare(worker, |worker| worker.address()).await?;
    Ok((WorkerTask::start(worker, domain.scope.device, true)?, address.into()))
}

/// Checks lanes that the peer has named, since they end up in logs and errors.
fn bounded(lanes: Lanes) -> Result<Lanes> {
    let is_name =
        |name: &str| name.len() <= MAX_NAME_BYTES && name.bytes().all(|byte| byte.is_ascii_graphic());
    let has_names = lanes.0.iter().all(|lane| is_name(&lane.transport) && is_name(&lane.device));
    ensure!(lanes.0.len() <= MAX_LANES && has_names, Protocol, "the peer names impossible lanes");
    Ok(lanes)
}

/// The memory of ours that a sender can write without our workers, and the means to learn that it has stopped.
struct Exposure {
    watch: Option<SenderWatch>,
    gone: bool,
    /// The rings that it writes by their address. If one were freed, that address would soon be reused. So they are
    /// kept until the sender has stopped, and for good if that is never known.
    rings: Vec<Region>,
    runtime: Handle,
}

impl Exposure {
    /// Waits for proof that the sender writes no more. False if none can come.
    async fn has_ended(&mut self) -> bool {
        if !self.gone
            && let Some(watch) = &self.watch
        {
            watch.gone().await;
            self.gone = true;
        }
        self.gone
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if self.gone || self.rings.is_empty() {
            return;
        }
        // They leak unless the task below runs to its end.
        let rings = ManuallyDrop::new(take(&mut self.rings));
        if let Some(watch) = self.watch.take() {
            self.runtime.spawn(async move {
                watch.gone().await;
                drop(ManuallyDrop::into_inner(rings));
            });
        }
    }
}
