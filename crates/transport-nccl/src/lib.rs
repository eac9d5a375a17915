//! Carries chunks between GPUs with NCCL's send and receive.
//!
//! Each pair of ranks has a communicator of its own, with its own stream. NCCL touches only the link's ring, never
//! the pools, so stopping our own readers is the whole fence.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.
#![allow(unsafe_code)]

mod communicator;
mod library;
#[deny(unsafe_code)]
mod protocol;
mod sys;
mod threads;

use std::path::PathBuf;
use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_memory::{Device, Region};
use disagg_transport::freed_aside;
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Ring, Transport, async_trait, blocking};

use library::{Library, has_rdma};
use protocol::{Cache, Parts};

const COMMUNICATORS: usize = 32;

/// The `nccl` transport, for caches on GPUs. Both ends need the same release of NCCL, 2.27 or later.
#[derive(Debug)]
pub struct Nccl {
    library: Option<PathBuf>,
    cache: Arc<Cache>,
}

impl Default for Nccl {
    fn default() -> Self {
        Self { library: None, cache: Cache::new(COMMUNICATORS) }
    }
}

impl Nccl {
    /// Loads this file, instead of the `libnccl.so.2` that the process has already or that the loader finds.
    #[must_use]
    pub fn library(self, library: Option<PathBuf>) -> Self {
        Self { library, ..self }
    }

    /// How many communicators to keep; 32 by default. Beyond that, the idle ones that were used longest ago are
    /// destroyed at both ends, and made again when a chunk needs them. One in use is never taken away.
    #[must_use]
    pub fn max_communicators(self, bound: usize) -> Self {
        Self { cache: Cache::new(bound), ..self }
    }

    /// Checks whether NCCL can be of use to a rank whose settings do not name it. This loads nothing.
    ///
    /// # Errors
    /// If `device` is no GPU, or NCCL has no RDMA device to use.
    pub fn check_worth_loading(&self, device: Device) -> Result<()> {
        gpu(device)?;
        ensure!(has_rdma(), Unavailable, "without an RDMA device NCCL is slower than tcp");
        Ok(())
    }

    async fn parts(&self, setup: &LinkSetup, relay: &mut Relay) -> Result<Parts> {
        let device = setup.device;
        let ordinal = gpu(setup.device)?;
        ensure!(
            setup.peer_on_gpu,
            Unavailable,
            "NCCL needs both caches on GPUs, and the peer's is on the host"
        );
        if !setup.named {
            self.check_worth_loading(device)?;
        }
        relay.send(&has_rdma())?;
        let both_have_rdma = relay.receive::<bool>().await? && has_rdma();
        let shape = protocol::ring_shape(setup.ring, both_have_rdma && !setup.is_narrow);
        // Left to itself, NCCL falls back to sockets if its RDMA network does not start, and those are slower than `tcp`.
        let network = if setup.named { None } else { Some(c"IB") };
        let path = self.library.clone();
        let cache = self.cache.clone();
        blocking(move || {
            let library = Library::load(path.as_deref())?;
            let ring = Ring::new(freed_aside(Region::allocate(device, Ring::bytes(shape))?)?, shape)?;
            let backend = Box::new(threads::Gpu { library, ordinal, network });
            Ok(Parts { backend, version: library.version, cache, ring, lanes: lanes() })
        })
        .await
    }
}

#[async_trait]
impl Transport for Nccl {
    fn name(&self) -> &str {
        "nccl"
    }

    fn probe(&self, device: Device) -> Result<String> {
        let Library { version, .. } = Library::load(self.library.as_deref())?;
        gpu(device).map_err(|error| error.context(format_args!("version {version} is here")))?;
        Ok(format!("NCCL {version}, over {}", lanes()))
    }

    async fn outlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Outlet>> {
        protocol::outlet(self.parts(setup, &mut relay).await?, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Inlet>> {
        protocol::inlet(self.parts(setup, &mut relay).await?, relay).await
    }
}

fn gpu(device: Device) -> Result<u32> {
    match device {
        Device::Cuda(ordinal) => Ok(ordinal),
        _ => Err(error!(Unavailable, "NCCL needs the cache on a GPU; use another transport for host memory")),
    }
}

/// What NCCL may carry the bytes over. It has no call that tells which it chose.
fn lanes() -> &'static str {
    if has_rdma() { "RDMA or GPU peer-to-peer" } else { "sockets or GPU peer-to-peer" }
}
