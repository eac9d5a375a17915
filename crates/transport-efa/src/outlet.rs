//! The sender's end. It deals bytes out to the rails, and waits until all have arrived.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use disagg_core::planner::{Address, Run};
use disagg_core::{Error, Result, error};
use disagg_transport::native::WorkerShare;
use disagg_transport::{LinkSetup, Outlet, Payload, Profile, Relay, async_trait};
use tokio::sync::{mpsc, oneshot};

use crate::Efa;
use crate::fabric::Access;
use crate::handshake::{self, Agreement};
use crate::link::Link;
use crate::rails::spread;
use crate::registry::RING;
use crate::sending::{Job, Sending};

/// How long the first write on each rail may take.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct EfaOutlet {
    profile: Profile,
    link: Link,
    /// The pipeline bounds these queues: a call has at most one job in each.
    rails: Vec<mpsc::UnboundedSender<Job>>,
    next_rail: AtomicUsize,
    slot_bytes: u64,
    _workers: WorkerShare,
}

impl EfaOutlet {
    pub async fn new(efa: &Efa, setup: &LinkSetup, mut relay: Relay) -> Result<Self> {
        let Agreement { profile, rails, shared, neighbour, workers } =
            handshake::agree(efa, setup, &mut relay, Access::Source).await?;
        let count = rails.len();
        let (rails, roles) = rails.into_iter().map(|(rail, offer)| Sending::new(rail, offer, count)).unzip();
        let link = Link::start(roles, relay, neighbour.release_guard)?;
        // On a rank that also receives, our endpoints hold what a fence may have to deregister.
        if let Some(shared) = shared {
            let outdated = shared.lease.outdated();
            link.run_beside(|_| async {
                outdated.await;
                error!(PeerLost, "the sender has had to register its pools again")
            });
        }
        let slot_bytes = setup.ring.slot_bytes;
        let outlet = Self { profile, link, rails, next_rail: 0.into(), slot_bytes, _workers: workers };

        // RDM endpoints connect on first use. Doing that now lets another transport take over if it fails.
        let trial = outlet.carry(0, vec![vec![in_ring(0, 1)]; count]);
        tokio::time::timeout(TRIAL_TIMEOUT, trial).await.map_err(|_| {
            error!(
                Timeout,
                "no write crossed {} within {TRIAL_TIMEOUT:?}; on EFA, both hosts must be in one availability \
                 zone, and in a security group that allows all traffic to and from itself",
                outlet.profile.lanes
            )
        })??;
        outlet.link.confirm().await?;
        Ok(outlet)
    }

    /// Gives one part to each rail, from `first` on. It waits for all, since any may still read its source.
    async fn carry(&self, first: usize, parts: Vec<Vec<Run>>) -> Result<()> {
        let mut ends = Vec::with_capacity(parts.len());
        for (turn, runs) in (first..).zip(parts) {
            let (done, end) = oneshot::channel();
            let rail = turn % self.rails.len();
            // If the rail has stopped, this drops `done`, which fails the wait below.
            let _ = self.rails[rail].send(Job { runs: runs.into(), done });
            self.link.wake(rail);
            ends.push(end);
        }
        let mut result = Ok(());
        for end in ends {
            result = result.and(end.await);
        }
        result.map_err(|_| self.link.reason())
    }
}

#[async_trait]
impl Outlet for EfaOutlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let chunk = in_ring(u64::from(slot) * self.slot_bytes, payload.slot().len());
        let parts = spread(&[chunk], self.rails.len());
        self.carry(slot as usize * parts.len(), parts).await
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        let parts = spread(runs, self.rails.len());
        let first = self.next_rail.fetch_add(parts.len(), Ordering::Relaxed) % self.rails.len();
        self.carry(first, parts).await
    }

    async fn broken(&self) -> Error {
        self.link.ending().await
    }

    fn close(&self) {
        self.link.end();
    }
}

/// Bytes that go to the same place in the peer's ring.
fn in_ring(offset: u64, len: u64) -> Run {
    let start = Address { region: RING, offset };
    Run { from: start, to: start, len }
}
