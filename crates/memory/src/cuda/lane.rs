//! One stream of the GPU's copy engine, and what it queues for a job.

use std::ops::ControlFlow;

use disagg_core::Result;
use disagg_core::planner::{Run, walk};
use disagg_core::request::Signal;

use super::context::Gpu;
use super::driver::cu;
use super::table::{TABLE_WORDS, Table};
use super::{CudaEvent, CudaStream};
use crate::{CopyJob, Device, End, Region};

/// The longest short job. Under a cap, long jobs are cut to this size and take turns with the rest.
pub(super) const SHORT_BYTES: u64 = 32 << 20;
const TABLE_BYTES: u64 = (TABLE_WORDS * size_of::<u64>()) as u64;
/// A staging chunk of the default size.
const BOUNCE_BYTES: u64 = 2 << 20;
/// Beyond this, the two launches and the one copy of the other way are fewer calls to the driver.
const MAX_DMA_RUNS: usize = 4;
const WARP: u32 = 32;
const THREADS: u32 = 256;
/// Under a cap each block should fill its SM.
const CAPPED_THREADS: u32 = 1024;
/// Enough to saturate PCIe, which leaves the other SMs to the model while a copy waits on the bus.
const BLOCKS_OVER_PCIE: u32 = 16;
const MAX_BLOCKS: u32 = 1 << 20;

/// The stream comes first, so that dropping a lane waits for its work before it frees the memory.
pub(super) struct Lane {
    stream: CudaStream,
    end: CudaEvent,
    host_table: Region,
    device_table: Region,
    bounce: Region,
    pub class: usize,
}

impl Lane {
    pub fn several(ordinal: u32, count: u64, priority: i32, class: usize) -> Result<Vec<Self>> {
        let (gpu, device) = (Gpu::get(ordinal)?, Device::Cuda(ordinal));
        let host_tables = Region::allocate_private(count * TABLE_BYTES)?.reachable_from(device)?;
        let (tables, bounces) =
            (Region::allocate(device, count * TABLE_BYTES)?, Region::allocate(device, count * BOUNCE_BYTES)?);
        let lane = |index: u64| {
            let part =
                |whole: &Region| whole.slice(index * whole.len() / count..(index + 1) * whole.len() / count);
            Ok(Self {
                stream: CudaStream::with_priority(ordinal, priority)?,
                end: CudaEvent::new(gpu)?,
                host_table: part(&host_tables)?,
                device_table: part(&tables)?,
                bounce: part(&bounces)?,
                class,
            })
        };
        (0..count).map(lane).collect()
    }

    /// Queues as much of `job` from `start` on as it can, and gives the end of that. The caller keeps the job, and
    /// queues nothing more, until the lane [has ended](Self::has_ended). After an error nothing is queued.
    pub fn launch(&self, job: &CopyJob, start: u64, max_sms: Option<u32>) -> Result<u64> {
        let _current = self.stream.gpu.enter()?;
        let queued =
            self.queue(job, start, max_sms).and_then(|end| self.end.record_on(&self.stream).map(|()| end));
        // SAFETY: the stream is live.
        queued.inspect_err(|_| _ = unsafe { cu!(cuStreamSynchronize(self.stream.raw())) })
    }

    pub fn has_ended(&self) -> Result<bool> {
        self.end.fired()
    }

    fn queue(&self, job: &CopyJob, start: u64, max_sms: Option<u32>) -> Result<u64> {
        let (bases, ends) = (job.bases(self.bounce.device())?, [&job.from, &job.to]);
        let is_on_host = |end: &End| end.regions().iter().any(|region| !region.device().is_gpu());
        if let Some(packed) = ends.iter().position(|end| matches!(end, End::Packed(_)) && is_on_host(end)) {
            return self.queue_chunk(job, start, bases, packed, max_sms);
        }
        let end = max_sms.map_or(job.range.end, |_| job.range.end.min(start + SHORT_BYTES));
        let over_pcie = ends.into_iter().any(is_on_host).then_some(BLOCKS_OVER_PCIE);
        let table = Table::new(job, &bases, start..end);
        self.queue_kernel(&table, max_sms.into_iter().chain(over_pcie).min()).map(|()| table.range.end)
    }

    /// A chunk whose `packed` end is on the host crosses the bus by DMA, so that no SM waits for it: a few long
    /// runs as they lie, and short ones through the lane's buffer.
    fn queue_chunk(
        &self,
        job: &CopyJob,
        start: u64,
        mut bases: [Vec<u64>; 2],
        packed: usize,
        max_sms: Option<u32>,
    ) -> Result<u64> {
        let (range, skipped) = (start..job.range.end.min(start + BOUNCE_BYTES), start - job.range.start);
        bases[packed][0] += skipped;
        let mut runs = Vec::new();
        let listed = walk(job.from.side(), job.to.side(), range.clone(), |Run { from, to, len }| {
            runs.push((bases[0][from.region] + from.offset, bases[1][to.region] + to.offset, len));
            if runs.len() > MAX_DMA_RUNS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        // SAFETY: each copy lies in the lane's buffer or, as `CopyJob::new` checked, in the job's regions.
        let dma = |(from, to, len): (u64, u64, u64)| unsafe {
            cu!(cuMemcpyAsync(to, from, len as usize, self.stream.raw()))
        };
        if listed.is_continue() {
            return runs.into_iter().try_for_each(dma).map(|()| range.end);
        }
        let (host, bounce) = (bases[packed][0], self.bounce.addresses().start);
        bases[packed][0] = bounce.wrapping_sub(skipped);
        let table = Table::new(job, &bases, range);
        let len = table.range.end - start;
        match job.from {
            End::Packed(_) => dma((host, bounce, len)).and_then(|()| self.queue_kernel(&table, max_sms))?,
            End::Pages(..) => self.queue_kernel(&table, max_sms).and_then(|()| dma((bounce, host, len)))?,
        }
        Ok(table.range.end)
    }

    fn queue_kernel(&self, table: &Table, cap: Option<u32>) -> Result<()> {
        let threads = if cap.is_some() { CAPPED_THREADS } else { THREADS };
        let blocks =
            table.items.div_ceil((threads / WARP).into()).min(cap.unwrap_or(MAX_BLOCKS).max(1).into()) as u32;
        let (gpu, stream, words) = (self.stream.gpu, self.stream.raw(), table.words.len() as u64);
        let host = self.host_table.slice(0..size_of_val(&table.words[..]) as u64)?;
        let (from, to) =
            (host.address_from(self.device_table.device())?, self.device_table.addresses().start);
        // SAFETY: the words fit the lane's tables, which nothing else uses until it has ended. The kernel stays
        // inside the lane's buffer and the job's regions, as `CopyJob::new` checked, and those live until then too.
        unsafe {
            host.as_ptr().copy_from_nonoverlapping(table.words.as_ptr().cast(), host.len() as usize);
            gpu.fetch_table.launch(
                stream,
                words.div_ceil(THREADS.into()) as u32,
                THREADS,
                [from, to, words],
            )?;
            gpu.copy_bands.launch(stream, blocks, threads, table.arguments(to))
        }
    }
}
