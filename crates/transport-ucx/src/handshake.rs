//! What the ends tell each other, in this order:
//!
//! 1. The receiver says whether it can watch the sender's process, which shows that they share a host.
//! 2. It sends a worker's [`Address`], and the sender answers with its endpoint's [`Lanes`].
//! 3. It offers a ring on each of the [`LinkSetup::ring_devices`], until the sender names the lanes that reach one.
//! 4. If writes [may be direct](may_write_pools), it offers its pools, and the sender says whether they will be.
//! 5. It sends the addresses of any further workers.
//!
//! Later the receiver may send new keys for its pools, and the sender answers once it uses no others. The relay closes
//! with the control connection, before any fence, so it can carry no proof of that link's own.

use disagg_core::{Result, ensure};
use disagg_transport::native::WorkerShare;
use disagg_transport::{Carriage, LinkSetup, Profile, Ring};

use crate::lanes::{Lane, Lanes};

pub type Address = serde_bytes::ByteBuf;

/// The link's setup, once the `lanes` of its endpoint are known.
pub fn setup_on(setup: &LinkSetup, lanes: &Lanes) -> LinkSetup {
    if lanes.any(Lane::is_card) { setup.for_a_card() } else { setup.clone() }
}

/// Direct writes are tried only if both caches lie where the ring does: all on GPUs, or all on the host.
///
/// # Errors
/// If they would be, but the endpoint's `lanes` have no fence.
pub fn may_write_pools(setup: &LinkSetup, ring: &Ring, lanes: &Lanes) -> Result<bool> {
    let on_gpu = ring.region().device().is_gpu();
    let may_write = setup.allow_direct && setup.device.is_gpu() == on_gpu && setup.peer_on_gpu == on_gpu;
    ensure!(
        !may_write || lanes.have_fence(),
        Unavailable,
        "nothing could stop a lost sender's writes over {lanes}"
    );
    Ok(may_write)
}

/// The workers that this end can give a link. Where processors do the copying, each stream of the ring gets a worker,
/// and so a thread. One worker is enough to feed a card or a GPU.
pub fn workers(setup: &LinkSetup, data: &Lanes) -> WorkerShare {
    if data.end_in_a_worker() || data.has("cma") { WorkerShare::take(setup) } else { WorkerShare::default() }
}

/// What both ends conclude.
pub struct Terms {
    /// The lanes that carry the bytes.
    pub data: Lanes,
    /// Why the ring is not on the GPU, though both caches are.
    pub off_gpu: Option<disagg_core::Error>,
    /// The average run length from which writes are direct, or `None` if they never are. An error says why direct
    /// writes were tried and failed.
    pub direct: Result<Option<u64>>,
}

impl Terms {
    pub fn profile(self, ring: Ring) -> Profile {
        let profile = Profile::staged(ring, Carriage::OneSided).over(self.data.to_string());
        match (self.off_gpu, self.direct) {
            (Some(reason), _) => {
                profile.fallback(format_args!("ucx stages GPU memory through the host: {reason}"))
            }
            (None, Err(reason)) => profile.fallback(format_args!("ucx stages every byte: {reason}")),
            (None, Ok(Some(from))) => profile.with_writes(from),
            (None, Ok(None)) => profile,
        }
    }
}
