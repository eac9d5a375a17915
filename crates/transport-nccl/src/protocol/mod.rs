//! What the two ends of a link agree on, apart from NCCL itself: the order of chunks, and when a communicator
//! is made and destroyed. The sender decides all of it, and the relay keeps its messages in order.
//!
//! Chunks go in batches, one kernel at a time. The receiver launches its kernel only when the sender's is
//! running. So a receive never waits for work that is queued behind something else, be it another link or the
//! engine's collective, and no cycle of waits can pass through a rank that only receives. Only a
//! communicator's very first kernels are launched without that order, and they have a limit of their own.
//!
//! A kernel that spins holds up more than its link: the streams that share its hardware queue, and, behind any
//! `cudaFree`, every launch of the process. So one that has waited a second is aborted. The link lives on, and
//! when the peer answers again, a new communicator carries the chunks that it lacks.

mod batch;
mod cache;
mod link;
mod peer;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use disagg_core::staging::RingShape;
use disagg_core::{Error, Result, error};
use disagg_memory::Region;
use disagg_transport::{Ring, async_trait};
use tokio::sync::oneshot;

use batch::{Batch, Chunk, MAX_TRIES};
pub use cache::Cache;
pub use link::{inlet, outlet};

use crate::communicator::Role;
use crate::library::Version;
use crate::sys::UniqueId;

/// The ring is GPU memory, which a link keeps even while it has no communicator. Over sockets, 16 slots were no faster.
const MAX_SLOTS: u32 = 8;
/// One batch is under way at a time, while the next is gathered, and about 200 µs pass between two. At 400 Gb/s a
/// batch of 32 MiB would keep the card busy for three quarters of the time. It is not measured.
const SLOTS_OVER_RDMA: u32 = 32;

/// Makes communicators.
#[async_trait]
pub trait Backend: Send + Sync {
    async fn unique_id(&self) -> Result<UniqueId>;

    /// Resolves once the other end has joined too.
    async fn join(&self, id: UniqueId, role: Role) -> Result<Box<dyn Pipe>>;
}

/// An end of a communicator. Dropping it aborts, and loses whatever the receiver does not have yet.
#[async_trait]
pub trait Pipe: Send + Sync {
    /// Sends or receives. A sender fires `started` once its kernel runs.
    async fn transfer(&mut self, buffers: Vec<Region>, started: oneshot::Sender<()>) -> Result<()>;

    /// Drops it, and resolves once its kernel is gone.
    async fn abort(self: Box<Self>) -> Result<()>;
}

/// What an end makes its link from.
pub struct Parts {
    pub backend: Box<dyn Backend>,
    pub version: Version,
    pub cache: Arc<Cache>,
    /// Its shape comes from [`ring_shape`].
    pub ring: Ring,
    pub lanes: &'static str,
}

/// Each slot is a stream, so that the pipeline offers every chunk that it has ready. They share one CUDA stream.
pub fn ring_shape(agreed: RingShape, is_deep: bool) -> RingShape {
    let slots = if is_deep { SLOTS_OVER_RDMA } else { agreed.slots().min(MAX_SLOTS) };
    RingShape::new(slots, 1, agreed.slot_bytes)
}

fn dropped() -> Error {
    error!(Shutdown, "the link was dropped")
}
