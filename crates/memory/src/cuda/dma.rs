//! Copies by the GPU's DMA engines, which need no SM and so never wait for a model's kernel.

use disagg_core::Result;

use super::CudaStream;
use super::context::Gpu;
use super::driver::{CopyAttributes, Location, cu};

/// With a call for each run, more than these are slower than one launch and one copy.
pub(super) const MAX_SINGLE_RUNS: usize = 4;
/// In a batch, a run of 32 KiB takes twice as long as its bytes alone would, and that still outruns a socket.
const SHORTEST_BATCHED_RUN: u64 = 32 << 10;
/// Each of a chunk's two ends may cut a run short.
const CUT_RUNS: usize = 2;
const READ_IN_STREAM_ORDER: u32 = 1;
const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

/// Runs that do not overlap, in the three lists that the driver takes.
#[derive(Default)]
pub(super) struct DmaCopies {
    sources: Vec<u64>,
    targets: Vec<u64>,
    lengths: Vec<usize>,
}

/// In how many runs at most `bytes` are worth moving by DMA.
pub(super) fn most_runs(gpu: &Gpu, bytes: u64) -> usize {
    let batched = if gpu.copies_in_batches { (bytes / SHORTEST_BATCHED_RUN) as usize + CUT_RUNS } else { 0 };
    batched.max(MAX_SINGLE_RUNS)
}

impl DmaCopies {
    pub fn push(&mut self, from: u64, to: u64, len: u64) {
        self.sources.push(from);
        self.targets.push(to);
        self.lengths.push(len as usize);
    }

    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// # Safety
    /// The GPU must be current, and each run's memory must stay valid until the stream has passed it.
    pub unsafe fn queue_on(&self, stream: &CudaStream) -> Result<()> {
        if self.len() <= MAX_SINGLE_RUNS || !stream.gpu.copies_in_batches {
            for ((&to, &from), &len) in self.targets.iter().zip(&self.sources).zip(&self.lengths) {
                // SAFETY: the caller's promise.
                unsafe { cu!(cuMemcpyAsync(to, from, len, stream.raw()))? };
            }
            return Ok(());
        }
        let attributes = CopyAttributes {
            source_order: READ_IN_STREAM_ORDER,
            source_hint: Location::default(),
            target_hint: Location::default(),
            flags: PREFER_OVERLAP_WITH_COMPUTE,
        };
        let first_run_with_them = 0;
        // SAFETY: the caller's promise. The lists are of one length, and the driver reads them before it returns.
        unsafe {
            cu!(cuMemcpyBatchAsync_v2(
                self.targets.as_ptr(),
                self.sources.as_ptr(),
                self.lengths.as_ptr(),
                self.len(),
                &attributes,
                &first_run_with_them,
                1,
                stream.raw(),
            ))
        }
    }
}
