//! The chunks that one kernel carries.

use std::time::Duration;

use disagg_core::{Result, ensure};
use disagg_memory::Region;
use disagg_transport::Ring;
use serde::{Deserialize, Serialize};

/// How often a chunk is sent before the link fails.
pub const MAX_TRIES: u32 = 3;
/// How long a kernel may wait for the peer's on the first try. Each later try has four times as long.
pub const STALL: Duration = Duration::from_secs(1);
/// Large batches get more, as if on a link of this many bytes a second.
const SLOWEST_LINK: f64 = 100e6;

/// A slot, and how many bytes it holds. It goes over the wire as a pair.
pub type Chunk = (u32, u64);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub chunks: Vec<Chunk>,
    pub failed_tries: u32,
}

impl Batch {
    /// The chunks' memory in `ring`. This also checks the batch, which may come from the peer.
    pub fn buffers(&self, ring: &Ring) -> Result<Vec<Region>> {
        ensure!(
            (1..=ring.shape().slots() as usize).contains(&self.chunks.len())
                && self.chunks.iter().all(|&(_, len)| len > 0)
                && self.failed_tries < MAX_TRIES,
            Protocol,
            "its nccl link sent an empty chunk, or a batch beyond the limits"
        );
        self.chunks.iter().map(|&(slot, len)| ring.slot(slot, len)).collect()
    }

    /// How long the kernel of a checked batch may run.
    pub fn allowance(&self) -> Duration {
        let bytes: u64 = self.chunks.iter().map(|&(_, len)| len).sum();
        (STALL + Duration::from_secs_f64(bytes as f64 / SLOWEST_LINK)) * 4_u32.pow(self.failed_tries)
    }
}
