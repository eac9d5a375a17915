//! Communicators on the host that are as strict as NCCL's: they match by order alone, and a send returns before
//! its bytes have arrived, which an abort then loses.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use disagg_core::staging::RingShape;
use disagg_core::{Result, ensure, error};
use disagg_memory::{Device, Region};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Ring, Transport, async_trait};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::communicator::Role;
use crate::library::Version;
use crate::protocol::{self, Backend, Cache, Parts, Pipe};
use crate::sys::UniqueId;

pub const VERSION: Version = Version(22_809);

#[derive(Default)]
pub struct Fabric {
    /// By the first byte of their id.
    wires: Mutex<Vec<Arc<Wire>>>,
    /// Holds a sender's kernel back, as a busy GPU does.
    pub queued: watch::Sender<bool>,
    /// How many of the senders' next kernels hang, after stale bytes that complete the receive.
    pub hangs: AtomicUsize,
    /// How many of the receivers' next kernels fail.
    pub faults: AtomicUsize,
    /// How long bytes are on their way.
    pub delay_ms: AtomicU64,
    /// The ends that live, those ever made, and the kernels that receivers have launched.
    pub ends: AtomicUsize,
    pub joins: AtomicUsize,
    pub receives: AtomicUsize,
}

type Wire = Mutex<Vec<Vec<u8>>>;

#[derive(Clone)]
pub struct Rank {
    fabric: Arc<Fabric>,
    cache: Arc<Cache>,
}

struct End {
    fabric: Arc<Fabric>,
    wire: Arc<Wire>,
    role: Role,
}

impl Rank {
    pub fn new(fabric: &Arc<Fabric>, cache: &Arc<Cache>) -> Self {
        Self { fabric: fabric.clone(), cache: cache.clone() }
    }

    pub fn parts(&self, ring: RingShape) -> Parts {
        let ring = Ring::on_host(protocol::ring_shape(ring, false), Device::Host).unwrap();
        Parts {
            backend: Box::new(self.clone()),
            version: VERSION,
            cache: self.cache.clone(),
            ring,
            lanes: "",
        }
    }
}

#[async_trait]
impl Transport for Rank {
    fn name(&self) -> &str {
        "fake"
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        protocol::outlet(self.parts(setup.ring), relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        protocol::inlet(self.parts(setup.ring), relay).await
    }
}

#[async_trait]
impl Backend for Rank {
    async fn unique_id(&self) -> Result<UniqueId> {
        let mut wires = self.fabric.wires.lock();
        wires.push(Arc::default());
        Ok(UniqueId { internal: [(wires.len() - 1).try_into().unwrap(); _] })
    }

    async fn join(&self, id: UniqueId, role: Role) -> Result<Box<dyn Pipe>> {
        self.fabric.joins.fetch_add(1, SeqCst);
        self.fabric.ends.fetch_add(1, SeqCst);
        let wire = self.fabric.wires.lock()[usize::from(id.internal[0])].clone();
        Ok(Box::new(End { fabric: self.fabric.clone(), wire, role }))
    }
}

#[async_trait]
impl Pipe for End {
    async fn transfer(&mut self, buffers: Vec<Region>, started: oneshot::Sender<()>) -> Result<()> {
        if self.role == Role::Sender {
            _ = self.fabric.queued.subscribe().wait_for(|queued| !queued).await;
            let hangs = take_one(&self.fabric.hangs);
            for buffer in buffers {
                let mut bytes = vec![0; buffer.len() as usize];
                if !hangs {
                    buffer.read(0, &mut bytes)?;
                }
                self.wire.lock().insert(0, bytes);
            }
            _ = started.send(());
            return if hangs { std::future::pending().await } else { Ok(()) };
        }
        self.fabric.receives.fetch_add(1, SeqCst);
        ensure!(!take_one(&self.fabric.faults), Device, "the network is down");
        if let delay @ 1.. = self.fabric.delay_ms.load(SeqCst) {
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
        for buffer in buffers {
            let bytes = self.wire.lock().pop().ok_or_else(|| error!(PeerLost, "the bytes are lost"))?;
            ensure!(bytes.len() as u64 == buffer.len(), Device, "a receive does not match its send");
            buffer.write(0, &bytes)?;
        }
        Ok(())
    }

    async fn abort(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

fn take_one(count: &AtomicUsize) -> bool {
    count.try_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok()
}

impl Drop for End {
    fn drop(&mut self) {
        self.wire.lock().clear();
        self.fabric.ends.fetch_sub(1, SeqCst);
    }
}
