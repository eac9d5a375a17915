//! The sender's end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use disagg_core::planner::Run;
use disagg_core::{Error, Latch, Result, ensure, error};
use disagg_memory::Device;
use disagg_transport::native::WorkerShare;
use disagg_transport::onesided::{rest_of, stripe};
use disagg_transport::same_host::ReleaseGuard;
use disagg_transport::{LinkSetup, Outlet, Payload, Profile, Relay, async_trait, first_of};
use tokio::sync::RwLock;

use crate::connection::{Connection, RingPair, TriedRing};
use crate::domain::{Domain, PoolKeys};
use crate::handshake::{self, Address, Terms};
use crate::lanes::Lanes;
use crate::memory::{Key, Operation, Place, Pools, Registration};
use crate::worker::{Verb, Worker};
use crate::worker_task::WorkerTask;

/// A write is dealt out to the workers in shares of at least this.
const LEAST_SHARE: u64 = 256 << 10;

pub struct UcxOutlet {
    profile: Profile,
    tasks: Arc<[WorkerTask]>,
    rings: RingPair,
    /// `None` if the link only stages.
    pools: Option<PoolPair>,
    verb: Verb,
    /// Counts the shares so far, so that the workers take them in turn.
    turn: AtomicUsize,
    closed: Latch,
    _domain: Arc<Domain>,
    _workers: WorkerShare,
}

struct PoolPair {
    /// Each write takes a lease of its own, so that this link holds up no fence of a rank that also receives.
    ours: PoolKeys,
    /// Each write reads them for as long as it runs, so new keys take their place only once the old are unused.
    theirs: Arc<RwLock<Pools<Key>>>,
}

impl UcxOutlet {
    pub async fn connect(
        domain: Arc<Domain>,
        worker: Worker,
        release_guard: Option<ReleaseGuard>,
        setup: &LinkSetup,
        mut relay: Relay,
    ) -> Result<Self> {
        let release_guard = Arc::new(release_guard);
        let mut first = Connection::new(&domain, worker, relay.receive().await?, &release_guard).await?;
        let lanes = Lanes::of_endpoint(&first.description);
        relay.send(&lanes)?;
        let setup = &handshake::setup_on(setup, &lanes);

        let mut off_gpu = None;
        let mut devices = setup.ring_devices().into_iter();
        let TriedRing { ring, rings, data } = loop {
            let device = devices.next().unwrap_or(Device::Host);
            let tried = first.try_ring(&domain, setup, device, relay.receive().await?).await;
            relay.send(&tried.as_ref().map(|tried| &tried.data))?;
            match tried {
                Err(reason) if device.is_gpu() => off_gpu = Some(reason),
                tried => break tried?,
            }
        };

        let mut pools = None;
        let may_write_pools = handshake::may_write_pools(setup, &ring, &lanes);
        let mut direct = may_write_pools.clone().map(|_| None);
        if may_write_pools == Ok(true) {
            let tried = first.try_pools(&domain, setup, &rings, relay.receive().await?).await;
            if let Err(reason) = &tried {
                // Staging is a fallback only if the task has survived.
                first.trial(Verb::TrialPut, &rings.ours, &rings.theirs).await.map_err(|_| reason.clone())?;
            }
            direct = match &tried {
                Ok(Some(_)) => Ok(Some(data.direct_from())),
                Ok(None) => Ok(None),
                Err(reason) => Err(reason.clone()),
            };
            if let Ok(Some(theirs)) = tried {
                pools = Some(PoolPair { ours: domain.pools(setup), theirs: Arc::new(RwLock::new(theirs)) });
            }
            relay.send(&direct)?;
        }

        let mut addresses: Vec<Address> = relay.receive().await?;
        let mut workers = handshake::workers(setup, &data);
        workers.keep(1 + addresses.len());
        addresses.truncate(workers.count() - 1);
        let verb = first.verb(&rings.ours, &data);
        let mut tasks = vec![first.into_task(&domain, &ring).await?];
        for address in addresses {
            let Some(worker) = domain.worker_if_room(Arc::default()).await? else { break };
            let mut next = Connection::new(&domain, worker, address, &release_guard).await?;
            // The receiver has chosen its fence by the first endpoint's lanes, so the others must be alike.
            let alike = Lanes::of_endpoint(&next.description).0.iter().all(|lane| lanes.has(&lane.transport))
                && next.verb(&rings.ours, &data) == verb;
            ensure!(alike, Mismatch, "UCX chose different lanes for two endpoints of one link");
            next.trial(Verb::TrialPut, &rings.ours, &rings.theirs).await?;
            tasks.push(next.into_task(&domain, &ring).await?);
        }

        let tasks: Arc<[WorkerTask]> = tasks.into();
        let closed = Latch::default();
        let their_keys = pools.as_ref().map(|pools| pools.theirs.clone());
        tokio::spawn(follow_relay(relay, their_keys, closed.clone(), tasks.clone()));
        let profile = Terms { data, off_gpu, direct }.profile(ring);
        let profile = domain.note_shortage(profile, setup, tasks.len() < workers.count());
        let turn = AtomicUsize::new(0);
        Ok(Self { profile, tasks, rings, pools, verb, turn, closed, _domain: domain, _workers: workers })
    }
}

#[async_trait]
impl Outlet for UcxOutlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let RingPair { ours, theirs } = &self.rings;
        // A slot has the same offset in both rings.
        let offset = payload.slot().as_ptr().addr().wrapping_sub(ours.region.as_ptr().addr()) as u64;
        let put = Operation {
            ours: Place::new(ours, offset),
            theirs: Place::new(theirs, offset),
            len: payload.slot().len(),
        };
        self.tasks[slot as usize % self.tasks.len()].submit(self.verb, vec![put]).await?;
        Ok(())
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        let pools = self.pools.as_ref().ok_or_else(|| error!(Invalid, "this link only stages"))?;
        let ours = pools.ours.lease().await?.registration;
        let theirs = pools.theirs.read().await;
        let shares = stripe(runs, self.tasks.len(), LEAST_SHARE);
        let shares = shares.iter().map(|runs| puts(runs, &ours, &theirs)).collect::<Result<Vec<_>>>()?;
        let turn = self.turn.fetch_add(shares.len(), Ordering::Relaxed);
        let tasks = self.tasks.iter().cycle().skip(turn % self.tasks.len());
        let writes = Vec::from_iter(tasks.zip(shares).map(|(task, puts)| task.submit(self.verb, puts)));
        // Wait for all shares even after an error, since any of them may still read our pages.
        let mut outcome = Ok(());
        for write in writes {
            if let Err(error) = write.await {
                self.close();
                outcome = outcome.and(Err(error));
            }
        }
        outcome
    }

    async fn broken(&self) -> Error {
        first_of(self.tasks.iter().map(WorkerTask::failure)).await
    }

    fn close(&self) {
        self.closed.set();
        self.tasks.iter().for_each(WorkerTask::close);
    }
}

impl Drop for UcxOutlet {
    fn drop(&mut self) {
        self.close();
    }
}

/// Cuts runs where an allocation of either side ends.
fn puts(runs: &[Run], ours: &Pools<Registration>, theirs: &Pools<Key>) -> Result<Vec<Operation>> {
    let mut puts = Vec::new();
    for mut run in runs.iter().copied() {
        while run.len > 0 {
            let from = ours.find(run.from)?;
            let to = theirs.find(run.to)?;
            let len = run.len.min(from.room).min(to.room);
            let ours = Place::new(from.handle, from.offset);
            let theirs = Place::new(to.handle, to.offset);
            puts.push(Operation { ours, theirs, len });
            run = rest_of(run, len);
        }
    }
    Ok(puts)
}

/// Takes the receiver's new keys. Shared memory gives no sign when the receiver's worker has gone, but its relay closes.
async fn follow_relay(
    mut relay: Relay,
    keys: Option<Arc<RwLock<Pools<Key>>>>,
    closed: Latch,
    tasks: Arc<[WorkerTask]>,
) {
    let following = async { while take_new_keys(&mut relay, keys.as_deref()).await.is_ok() {} };
    tokio::select! {
        () = closed.wait() => {}
        () = following => tasks.iter().for_each(WorkerTask::close),
    }
}

async fn take_new_keys(relay: &mut Relay, keys: Option<&RwLock<Pools<Key>>>) -> Result<()> {
    let new_keys = Pools::of_peer(relay.receive().await?)?;
    let keys = keys.ok_or_else(|| error!(Protocol, "the peer sends keys to a link that only stages"))?;
    *keys.write().await = new_keys;
    relay.send(&())
}
