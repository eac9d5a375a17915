//! The receiver's end. It only keeps its workers polled, and sees to it that a late put does no harm.
//!
//! The fence always destroys our workers. What else it takes depends on the lanes of the sender's endpoint:
//!
//! | Lanes | Who writes | What else the fence does |
//! |---|---|---|
//! | `tcp`, `sysv`, `posix` | Our workers | Nothing. UCX checks no key there, so unregistering would protect nothing. |
//! | `rc_mlx5`, `rc_verbs` | Our card, whose queue pairs go with the workers | It revokes the keys of the pools |
//! | `cma`, `cuda_ipc` and other mappings | The sender or its GPU | It waits until the sender lets go or exits |

use std::mem::{ManuallyDrop, take};
use std::sync::{Arc, OnceLock};

use disagg_core::{Error, Latch, Result, ensure};
use disagg_memory::{Device, Region};
use disagg_transport::native::WorkerShare;
use disagg_transport::onesided::IssuedKeys;
use disagg_transport::same_host::SenderWatch;
use disagg_transport::{Direct, Inlet, LinkSetup, Profile, Relay, async_trait, blocking};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::domain::Domain;
use crate::handshake::{self, Address, Terms};
use crate::lanes::{Lane, Lanes};
use crate::memory::{Pools, Registration};
use crate::worker::Worker;
use crate::worker_task::WorkerTask;

type Keys = Arc<IssuedKeys<Pools<Registration>>>;

/// UCX itself allows 64.
const MAX_LANES: usize = 64;
const MAX_NAME_BYTES: usize = 64;

pub struct UcxInlet {
    profile: Profile,
    tasks: Vec<WorkerTask>,
    /// The lanes of the sender's endpoint.
    lanes: Lanes,
    /// `None` if the sender was given none.
    keys: Option<Keys>,
    ending: Arc<Ending>,
    exposure: Mutex<Exposure>,
    _domain: Arc<Domain>,
    _workers: WorkerShare,
}

/// Ends the task that has the relay.
#[derive(Default)]
struct Ending {
    latch: Latch,
    /// Why the sender could not be given new keys.
    failure: OnceLock<Error>,
}

impl UcxInlet {
    pub async fn accept(
        domain: Arc<Domain>,
        worker: Worker,
        watch: Option<SenderWatch>,
        setup: &LinkSetup,
        mut relay: Relay,
    ) -> Result<Self> {
        let mut exposure = Exposure { watch, gone: false, rings: Vec::new(), runtime: Handle::current() };
        let targets = worker.targets();
        let (first, address) = listen(&domain, worker).await?;
        relay.send(&address)?;
        let lanes = bounded(relay.receive().await?)?;
        let can_be_watched = exposure.watch.is_some();
        ensure!(
            can_be_watched || !lanes.any(Lane::is_mapping),
            Protocol,
            "the peer names lanes that we have not opened"
        );
        if !lanes.any(Lane::is_mapping) {
            exposure.watch = None;
        }
        let setup = &handshake::setup_on(setup, &lanes);

        let mut off_gpu = None;
        let mut devices = setup.ring_devices().into_iter();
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

        let mut keys = None;
        let may_write_pools = handshake::may_write_pools(setup, &ring, &lanes);
        let mut direct = may_write_pools.clone().map(|_| None);
        if may_write_pools == Ok(true) {
            let shared = domain.pools(setup);
            let lease = shared.lease().await;
            keys = lease.clone().ok().map(|lease| IssuedKeys::new(shared, lease));
            // Our workers write by address, so each holds its targets.
            targets.allow(&*setup.pools);
            relay.send(&blocking(move || lease?.registration.keys()).await)?;
            direct = relay.receive().await?;
        }

        let mut tasks = vec![first];
        let mut addresses = Vec::new();
        let workers = handshake::workers(setup, &data);
        for _ in 1..workers.count() {
            let Some(worker) = domain.worker_if_room(targets.clone()).await? else { break };
            let (task, address) = listen(&domain, worker).await?;
            task.keep(registration.clone());
            tasks.push(task);
            addresses.push(address);
        }
        relay.send(&addresses)?;
        let profile = Terms { data, off_gpu, direct }.profile(ring);
        let profile = domain.note_shortage(profile, setup, tasks.len() < workers.count());
        if profile.direct == Direct::Never {
            keys = None;
        }
        let ending = Arc::<Ending>::default();
        tokio::spawn(keep_keys_current(relay, keys.clone(), ending.clone()));
        let exposure = Mutex::new(exposure);
        Ok(Self { profile, tasks, lanes, keys, ending, exposure, _domain: domain, _workers: workers })
    }
}

#[async_trait]
impl Inlet for UcxInlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn broken(&self) -> Error {
        self.ending.latch.wait().await;
        match self.ending.failure.get() {
            Some(failure) => failure.clone(),
            None => std::future::pending().await,
        }
    }

    async fn fence(&self) {
        self.tasks.iter().for_each(WorkerTask::close);
        self.ending.latch.set();
        // Without direct writes, a late put can reach only the ring.
        let Some(keys) = &self.keys else { return };
        if self.lanes.any(Lane::is_card) {
            keys.revoke().await;
        }
        for task in &self.tasks {
            task.ended().await;
        }
        if self.lanes.any(Lane::is_mapping) {
            self.exposure.lock().await.ended().await;
        }
    }
}

impl Drop for UcxInlet {
    fn drop(&mut self) {
        self.ending.latch.set();
    }
}

/// Gives the sender new keys whenever another link's fence needs the old ones gone. The relay closes when this ends.
async fn keep_keys_current(mut relay: Relay, keys: Option<Keys>, ending: Arc<Ending>) {
    let Some(keys) = keys else { return ending.latch.wait().await };
    let renewing = async {
        loop {
            if let Err(error) = renew(&keys, &mut relay).await {
                return error.context("giving the sender new keys");
            }
        }
    };
    tokio::select! {
        biased;
        () = ending.latch.wait() => {}
        error = renewing => drop(ending.failure.set(error)),
    }
    keys.release();
    ending.latch.set();
}

async fn renew(keys: &Keys, relay: &mut Relay) -> Result<()> {
    let registration = keys.renewed().await?;
    relay.send(&blocking(move || registration.keys()).await?)?;
    relay.receive::<()>().await?;
    keys.confirm();
    Ok(())
}

async fn listen(domain: &Domain, worker: Worker) -> Result<(WorkerTask, Address)> {
    let (worker, address) = domain.prepare(worker, |worker| worker.address()).await?;
    Ok((WorkerTask::start(worker, domain, true)?, address.into()))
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
    /// kept until the sender has stopped.
    rings: Vec<Region>,
    runtime: Handle,
}

impl Exposure {
    /// Waits for proof that the sender writes no more.
    async fn ended(&mut self) {
        if !self.gone
            && let Some(watch) = &self.watch
        {
            watch.gone().await;
            self.gone = true;
        }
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
