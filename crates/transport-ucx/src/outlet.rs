//! The sender's end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use disagg_core::planner::Run;
use disagg_core::{Error, Latch, Result, ensure, error};
use disagg_memory::Device;
use disagg_transport::onesided::{rest_of, stripe};
use disagg_transport::same_host::ReleaseGuard;
use disagg_transport::{LinkSetup, Outlet, Payload, Profile, Relay, async_trait, first_of};

use crate::connection::{Connection, Pair};
use crate::domain::Domain;
use crate::engine::Engine;
use crate::handshake::{self, Address, Terms};
use crate::lanes::Lanes;
use crate::memory::{Key, Operation, Pools, Registration};
use crate::worker::{Verb, Worker};

/// A write is dealt out to the workers in shares of at least this.
const LEAST_SHARE: u64 = 256 << 10;

pub struct UcxOutlet {
    profile: Profile,
    engines: Arc<[Engine]>,
    rings: Pair<Registration, Key>,
    pools: Option<Pair<Pools<Registration>, Pools<Key>>>,
    verb: Verb,
    turn: AtomicUsize,
    closed: Latch,
}

impl UcxOutlet {
    pub async fn connect(
        domain: Arc<Domain>,
        worker: Worker,
        setup: &LinkSetup,
        mut relay: Relay,
    ) -> Result<Self> {
        let release_guard = Arc::new(ReleaseGuard::offer(&mut relay).await?);
        let mut first = Connection::new(&domain, worker, relay.receive().await?, &release_guard).await?;
        relay.send(&Lanes::of_endpoint(&first.description))?;

        let mut off_gpu = None;
        let mut devices = handshake::ring_devices(setup).into_iter();
        let (ring, rings, data) = loop {
            let device = devices.next().unwrap_or(Device::Host);
            let tried = first.try_ring(&domain, setup, device, relay.receive().await?).await;
            relay.send(&tried.as_ref().map(|(.., data)| data))?;
            match tried {
                Err(reason) if device.is_gpu() => off_gpu = Some(reason),
                tried => break tried?,
            }
        };

        let mut pools = None;
        let mut direct = Ok(None);
        if handshake::may_write_pools(setup, &ring) {
            let tried = first.try_pools(&domain, setup, &rings, relay.receive().await?).await;
            if let Err(reason) = &tried {
                // Staging is a fallback only if the engine has survived.
                first.trial(Verb::TrialPut, &rings.0, &rings.1).await.map_err(|_| reason.clone())?;
            }
            direct = tried.clone().map(|pools| pools.map(|_| data.direct_from()));
            pools = tried.unwrap_or_default();
            relay.send(&direct)?;
        }

        let addresses: Vec<Address> = relay.receive().await?;
        ensure!(
            addresses.len() < handshake::workers(setup, &data),
            Protocol,
            "the peer has too many workers"
        );
        let verb = if first.takes_parcels(&rings.0) { Verb::Parcel } else { Verb::Put };
        let lanes = Lanes::of_endpoint(&first.description);
        let mut engines = vec![first.into_engine(&domain, &ring).await?];
        let wanted = 1 + addresses.len();
        for address in addresses {
            let Some(worker) = domain.worker_if_room(Arc::default()).await? else { break };
            let mut next = Connection::new(&domain, worker, address, &release_guard).await?;
            // The receiver has chosen its fence by the first.
            let alike = Lanes::of_endpoint(&next.description).end_in_a_worker() == lanes.end_in_a_worker()
                && next.takes_parcels(&rings.0) == (verb == Verb::Parcel);
            ensure!(alike, Mismatch, "UCX chose different lanes for two endpoints of one link");
            next.trial(Verb::TrialPut, &rings.0, &rings.1).await?;
            engines.push(next.into_engine(&domain, &ring).await?);
        }

        let (engines, closed): (Arc<[Engine]>, _) = (engines.into(), Latch::default());
        tokio::spawn(close_with_relay(relay, closed.clone(), engines.clone()));
        let profile = Terms { data, off_gpu, direct }.profile(ring);
        let profile = domain.note_shortage(profile, setup, engines.len() < wanted);
        Ok(Self { profile, engines, rings, pools, verb, turn: AtomicUsize::new(0), closed })
    }
}

#[async_trait]
impl Outlet for UcxOutlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let (ours, theirs) = self.rings.clone();
        let offset = payload.slot().as_ptr().addr().wrapping_sub(ours.region.as_ptr().addr()) as u64;
        let put = Operation { ours: (ours, offset), theirs: (theirs, offset), len: payload.slot().len() };
        self.engines[slot as usize % self.engines.len()].submit(self.verb, vec![put]).await.map(drop)
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        let (ours, theirs) = self.pools.as_ref().ok_or_else(|| error!(Invalid, "this link only stages"))?;
        let shares = stripe(runs, self.engines.len(), LEAST_SHARE);
        let shares = shares.iter().map(|runs| puts(runs, ours, theirs)).collect::<Result<Vec<_>>>()?;
        let turn = self.turn.fetch_add(shares.len(), Ordering::Relaxed);
        let engines = self.engines.iter().cycle().skip(turn % self.engines.len());
        let writes = Vec::from_iter(engines.zip(shares).map(|(engine, puts)| engine.submit(self.verb, puts)));
        let mut outcome = Ok(());
        for write in writes {
            outcome = outcome.and(write.await.map(drop).inspect_err(|_| self.close()));
        }
        outcome
    }

    async fn broken(&self) -> Error {
        first_of(self.engines.iter().map(Engine::failure)).await
    }

    fn close(&self) {
        self.closed.set();
        self.engines.iter().for_each(Engine::close);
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
            let ours = (from.handle.clone(), from.offset);
            let theirs = (to.handle.clone(), to.offset);
            puts.push(Operation { ours, theirs, len });
            run = rest_of(run, len);
        }
    }
    Ok(puts)
}

/// Shared memory gives no sign when the receiver's worker has gone, but its relay closes.
async fn close_with_relay(mut relay: Relay, closed: Latch, engines: Arc<[Engine]>) {
    tokio::select! {
        () = closed.wait() => {}
        _ = relay.receive_bytes() => engines.iter().for_each(Engine::close),
    }
}
