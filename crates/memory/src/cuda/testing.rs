//! An engine's side of the GPU: its allocators, its compute and its graphs.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use disagg_core::wire::compression::compressed_len;
use disagg_core::{Result, ensure};

use super::CudaStream;
use super::compression::{Conversions, Forms};
use super::context::{Gpu, Kernel};
use super::driver::{self, cu};
use super::memory::{FILE_HANDLE, Handle, granularity, map_chunks};
use crate::testing::Allocator;
use crate::{Device, Region};

pub(crate) fn allocate(allocator: Allocator, len: u64) -> Result<Region> {
    let gpu = Gpu::get(0)?;
    let _current = gpu.enter()?;
    let shared_as = if allocator == Allocator::VmmChunks {
        FILE_HANDLE
    } else {
        sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE
    };
    let chunk = granularity(gpu)?;
    map_chunks(gpu, &vec![chunk; len.div_ceil(chunk) as usize], |size| Handle::create(gpu, size, shared_as))
}

/// Captured work, which can be replayed on its stream. Dropping it waits for the replays.
pub struct CudaGraph<'a> {
    stream: &'a CudaStream,
    graph: sys::CUgraphExec,
}

impl CudaStream {
    /// Queues a kernel that takes `time`.
    ///
    /// # Errors
    /// If the device fails.
    #[doc(hidden)]
    pub fn keep_busy(&self, time: Duration) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the kernel takes one number, and touches no memory.
        unsafe { self.gpu.keep_busy.launch(self.raw(), 1, 1, [time.as_nanos() as u64]) }
    }

    /// Queues a kernel that takes `time`, and leaves no SM room for another.
    ///
    /// # Errors
    /// If the device fails.
    #[doc(hidden)]
    pub fn fill_gpu(&self, time: Duration) -> Result<()> {
        const THREADS: u32 = 512;
        let sms = self.gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as u32)?;
        let threads_per_sm =
            self.gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR as u32)?;
        let blocks = sms as u32 * (threads_per_sm as u32 / THREADS);
        let _current = self.gpu.enter()?;
        // SAFETY: the kernel takes one number, and touches no memory.
        unsafe { self.gpu.keep_busy.launch(self.raw(), blocks, THREADS, [time.as_nanos() as u64]) }
    }

    /// Queues a copy of all of `from` to `to`. The stream keeps both alive.
    ///
    /// # Errors
    /// If their sizes differ, or the device fails.
    #[doc(hidden)]
    pub fn copy(&self, from: &Region, to: &Region) -> Result<()> {
        self.keep(from);
        self.keep(to);
        self.copy_unkept(from, to)
    }

    /// Like [`copy`](Self::copy), but keeps neither alive, as an engine's kernels do not. A graph must not capture it.
    ///
    /// # Errors
    /// If their sizes differ, or the device fails.
    #[doc(hidden)]
    pub fn copy_unkept(&self, from: &Region, to: &Region) -> Result<()> {
        let _current = self.gpu.enter()?;
        let device = Device::Cuda(self.gpu.ordinal);
        ensure!(from.len() == to.len(), Invalid, "the regions differ in size");
        // SAFETY: both are whole regions that a GPU can reach, which outlive the work that is queued.
        unsafe {
            cu!(cuMemcpyAsync(
                to.address_from(device)?,
                from.address_from(device)?,
                from.len() as usize,
                self.raw()
            ))
        }
    }

    /// Queues one launch that compresses each plain region into the compressed one beside it. The stream keeps all alive.
    ///
    /// # Errors
    /// If they are too many or do not fit each other, or the device fails.
    #[doc(hidden)]
    pub fn compress(&self, chunks: &[[Region; 2]], refusal: &Region) -> Result<()> {
        self.convert(self.gpu.compress_chunks, chunks, refusal)
    }

    /// Undoes [`compress`](Self::compress).
    ///
    /// # Errors
    /// As for that.
    #[doc(hidden)]
    pub fn expand(&self, chunks: &[[Region; 2]], refusal: &Region) -> Result<()> {
        self.convert(self.gpu.expand_chunks, chunks, refusal)
    }

    fn convert(&self, kernel: Kernel, chunks: &[[Region; 2]], refusal: &Region) -> Result<()> {
        let address = |region: &Region| {
            self.keep(region);
            region.address_from(Device::Cuda(self.gpu.ordinal))
        };
        let mut conversions = Conversions::default();
        let is_refused = address(&refusal.slice(0..1)?)?;
        for [plain, compressed] in chunks {
            let forms = Forms { plain: address(plain)?, compressed: address(compressed)?, is_refused };
            let fits = plain.len() <= u32::MAX.into() && compressed.len() == compressed_len(plain.len());
            let is_aligned = (forms.plain | forms.compressed).is_multiple_of(16);
            ensure!(fits && is_aligned && !conversions.is_full(), Invalid, "these chunks make no launch");
            conversions.push(forms, plain.len() as u32);
        }
        let _current = self.gpu.enter()?;
        // SAFETY: the sizes were just checked, and the stream keeps the regions.
        unsafe { conversions.queue_on(self, kernel, None) }
    }

    /// Captures what `work` queues, in the strictest mode: an unsafe call on any thread spoils the capture.
    ///
    /// # Errors
    /// If `work` fails, or the capture was spoilt.
    #[doc(hidden)]
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph<'_>> {
        let mut template = null_mut();
        let mut graph = null_mut();
        // SAFETY: the stream is live, and every pointer valid. The template is not needed once instantiated.
        unsafe {
            self.gpu.enter().and_then(|_current| {
                cu!(cuStreamBeginCapture_v2(
                    self.raw(),
                    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
                ))
            })?;
            let worked = work();
            let _current = self.gpu.enter()?;
            cu!(cuStreamEndCapture(self.raw(), &mut template))?;
            let made = worked.and_then(|()| cu!(cuGraphInstantiateWithFlags(&mut graph, template, 0)));
            driver::cuGraphDestroy(template);
            made.map(|()| CudaGraph { stream: self, graph })
        }
    }
}

impl CudaGraph<'_> {
    /// Queues one replay.
    ///
    /// # Errors
    /// If the device fails.
    pub fn replay(&self) -> Result<()> {
        let _current = self.stream.gpu.enter()?;
        // SAFETY: the graph is live, and so is the stream, which keeps the memory that the graph touches.
        unsafe { cu!(cuGraphLaunch(self.graph, self.stream.raw())) }
    }
}

impl Drop for CudaGraph<'_> {
    fn drop(&mut self) {
        let _current = self.stream.gpu.enter();
        // SAFETY: both handles are live, and the graph is not used again.
        unsafe {
            driver::cuStreamSynchronize(self.stream.raw());
            driver::cuGraphExecDestroy(self.graph);
        }
    }
}
