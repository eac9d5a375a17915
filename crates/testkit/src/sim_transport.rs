//! A transport inside one process, whose operations a test can hold, release and fail.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use disagg_core::planner::{Address, Run};
use disagg_core::{Error, Latch, Result, ensure, error};
use disagg_memory::Region;
use disagg_transport::{
    Carriage, Direct, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Ring, Transport, async_trait,
};
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::gate::Gate;

/// In one-sided mode, runs that average this many bytes are written from page to page.
pub const DIRECT_FROM: u64 = 256;

/// The `sim` transport, and the handle that controls it. Give clones of one value to both ends.
///
/// An operation is one chunk, or one batch of direct writes. Each takes a while that the seed decides, so
/// they end out of order.
#[derive(Clone)]
pub struct SimTransport(Arc<Network>);

struct Network {
    carriage: Carriage,
    gate: Gate,
    fences: Gate,
    rng: Mutex<Rng>,
    failure: Mutex<Option<Failure>>,
    /// The links whose inlet is made, until their outlet takes them.
    offers: Mutex<BTreeMap<u64, Arc<Wire>>>,
}

struct Failure {
    error: Error,
    /// How many more links it breaks.
    links: u32,
}

/// A chunk on its way through a two-sided link.
struct SentChunk {
    slot: u32,
    bytes: Vec<u8>,
}

/// What the two ends of a link share.
struct Wire {
    ring: Ring,
    pools: Arc<[Region]>,
    /// In two-sided mode, the chunks on their way through each stream.
    streams: Vec<mpsc::Sender<SentChunk>>,
    /// Set when either end goes, and by the fence.
    cut: Latch,
    /// Once this is set, every operation fails with it.
    failure: OnceLock<Error>,
    /// Held while bytes land, so that the fence can wait for them.
    landing: Mutex<()>,
}

impl SimTransport {
    /// Like RDMA: chunks are put into the receiver's ring, and long runs straight into its pages.
    pub fn one_sided(seed: u64) -> Self {
        Self::new(Carriage::OneSided, seed)
    }

    /// Like NCCL: each chunk is sent and received.
    pub fn two_sided(seed: u64) -> Self {
        Self::new(Carriage::TwoSided, seed)
    }

    /// Holds every operation, on all links, before it has moved a byte. One whose link is cut fails instead.
    pub fn hold(&self) {
        self.hold_after(0);
    }

    /// Lets `count` more operations pass, and holds the rest.
    pub fn hold_after(&self, count: usize) {
        self.0.gate.hold_after(count);
    }

    /// Holds every fence, like a link that cannot prove at once that its writes have stopped.
    pub fn hold_fences(&self) {
        self.0.fences.hold_after(0);
    }

    /// Lets all go on.
    pub fn release(&self) {
        self.0.gate.open();
        self.0.fences.open();
    }

    /// Resolves once an operation is being held. It runs on any executor.
    pub async fn holding(&self) {
        self.0.gate.holding().await;
    }

    /// Breaks so many `links` in a row, each at the next operation of its that passes.
    pub fn fail_next(&self, links: u32, error: Error) {
        *self.0.failure.lock() = Some(Failure { error, links });
    }

    /// How many operations have passed.
    pub fn operations(&self) -> usize {
        self.0.gate.passed()
    }

    fn new(carriage: Carriage, seed: u64) -> Self {
        Self(Arc::new(Network {
            carriage,
            gate: Gate::default(),
            fences: Gate::default(),
            rng: Mutex::new(Rng::with_seed(seed)),
            failure: Mutex::default(),
            offers: Mutex::default(),
        }))
    }

    fn profile(&self, setup: &LinkSetup) -> Result<(Ring, Profile)> {
        let ring = if setup.device.is_gpu() && setup.peer_on_gpu {
            Ring::new(Region::allocate(setup.device, Ring::bytes(setup.ring))?, setup.ring)?
        } else {
            Ring::on_host(setup.ring, setup.device)?
        };
        let profile = Profile::staged(ring.clone(), self.0.carriage);
        let writes = setup.allow_direct && self.0.carriage == Carriage::OneSided;
        Ok((ring, if writes { profile.with_writes(DIRECT_FROM) } else { profile }))
    }
}

#[async_trait]
impl Transport for SimTransport {
    fn name(&self) -> &str {
        "sim"
    }

    async fn outlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Outlet>> {
        let offer = relay.receive().await?;
        let wire = self.0.offers.lock().remove(&offer);
        let wire =
            wire.ok_or_else(|| error!(Unavailable, "the two ends do not share one simulated transport"))?;
        let network = self.0.clone();
        let pools = setup.pools.clone();
        let (_, profile) = self.profile(setup)?;
        let outlet = SimOutlet { profile, network, pools, wire };
        relay.send(&())?;
        Ok(Box::new(outlet))
    }

    async fn inlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Inlet>> {
        let (ring, profile) = self.profile(setup)?;
        let channels = (0..setup.ring.streams).map(|_| mpsc::channel(1));
        let (streams, ends) = channels.map(|(stream, end)| (stream, tokio::sync::Mutex::new(end))).unzip();
        let wire = Arc::new(Wire {
            ring,
            pools: setup.pools.clone(),
            streams,
            cut: Latch::default(),
            failure: OnceLock::new(),
            landing: Mutex::default(),
        });
        // No two live wires have one address.
        let offer = Arc::as_ptr(&wire).addr() as u64;
        self.0.offers.lock().insert(offer, wire.clone());
        let inlet = SimInlet { profile, network: self.0.clone(), offer, streams: ends, wire };
        relay.send(&offer)?;
        relay.receive::<()>().await?;
        Ok(Box::new(inlet))
    }
}

impl Network {
    /// Mostly a few turns of the executor, since a timer takes a millisecond at least.
    async fn delay(&self) {
        let turns = self.rng.lock().u32(..256);
        if turns == 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for _ in 0..turns % 4 {
            tokio::task::yield_now().await;
        }
    }

    async fn begin(&self, wire: &Wire) -> Result<()> {
        self.gate.pass().await;
        if let Some(failure) = &mut *self.failure.lock()
            && failure.links > 0
            && wire.failure.set(failure.error.clone()).is_ok()
        {
            failure.links -= 1;
        }
        if let Some(error) = wire.failure.get() {
            return Err(error.clone());
        }
        self.delay().await;
        Ok(())
    }
}

impl Wire {
    async fn unless_cut(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            done = work => done,
            () = self.cut.wait() => Err(cut()),
        }
    }

    fn land(&self, from: &Region, to: &Region) -> Result<()> {
        let _landing = self.landing.lock();
        if self.cut.is_set() { Err(cut()) } else { to.copy_from(from) }
    }
}

struct SimOutlet {
    profile: Profile,
    network: Arc<Network>,
    pools: Arc<[Region]>,
    wire: Arc<Wire>,
}

#[async_trait]
impl Outlet for SimOutlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let wire = &self.wire;
        let from = payload.slot();
        let send = async {
            self.network.begin(wire).await?;
            if self.network.carriage == Carriage::OneSided {
                return wire.land(from, &wire.ring.slot(slot, from.len())?);
            }
            let mut bytes = vec![0; from.len() as usize];
            from.read(0, &mut bytes)?;
            wire.streams[wire.ring.shape().stream_of(slot)]
                .send(SentChunk { slot, bytes })
                .await
                .map_err(|_| cut())
        };
        wire.unless_cut(send).await
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        ensure!(self.profile.direct != Direct::Never, Unavailable, "this link has no direct writes");
        let write = async {
            self.network.begin(&self.wire).await?;
            let mut runs = runs.to_vec();
            self.network.rng.lock().shuffle(&mut runs);
            for some in runs.chunks(runs.len().div_ceil(4).max(1)) {
                self.network.delay().await;
                for run in some {
                    self.wire.land(
                        &part(&self.pools, run.from, run.len)?,
                        &part(&self.wire.pools, run.to, run.len)?,
                    )?;
                }
            }
            Ok(())
        };
        self.wire.unless_cut(write).await
    }
}

impl Drop for SimOutlet {
    fn drop(&mut self) {
        self.wire.cut.set();
    }
}

struct SimInlet {
    profile: Profile,
    network: Arc<Network>,
    offer: u64,
    streams: Vec<tokio::sync::Mutex<mpsc::Receiver<SentChunk>>>,
    wire: Arc<Wire>,
}

#[async_trait]
impl Inlet for SimInlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn receive(&self, slot: u32, payload: &Payload) -> Result<()> {
        if self.network.carriage == Carriage::OneSided {
            return Ok(());
        }
        let receive = async {
            let stream = &self.streams[self.wire.ring.shape().stream_of(slot)];
            let sent = stream.lock().await.recv().await.ok_or_else(cut)?;
            let matches = sent.slot == slot && sent.bytes.len() as u64 == payload.slot().len();
            ensure!(matches, Protocol, "a receive into slot {slot} met another chunk's send");
            payload.slot().write(0, &sent.bytes)
        };
        self.wire.unless_cut(receive).await
    }

    async fn fence(&self) {
        self.network.fences.pass().await;
        self.wire.cut.set();
        // Waits for the bytes that are landing right now. Later ones see the cut.
        drop(self.wire.landing.lock());
    }
}

impl Drop for SimInlet {
    fn drop(&mut self) {
        self.wire.cut.set();
        self.network.offers.lock().remove(&self.offer);
    }
}

fn part(pools: &[Region], start: Address, len: u64) -> Result<Region> {
    let region =
        pools.get(start.region).ok_or_else(|| error!(Protocol, "there is no region {}", start.region))?;
    region.slice(start.offset..start.offset.saturating_add(len))
}

fn cut() -> Error {
    error!(PeerLost, "the simulated link is cut")
}
