//! Takes the copies that are ready from a schedule, and decides how each moves: by the kernel, by DMA, or by both.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use disagg_core::planner::{Run, walk};
use disagg_core::schedule::{Piece, Schedule};
use disagg_core::wire::compression::compressed_len;
use parking_lot::Mutex;

use super::compression::{Conversions, Forms};
use super::context::Gpu;
use super::dma::{self, DmaCopies};
use super::resident::Resident;
use super::table::Table;
use super::traffic::gains_by_kernel;
use crate::copy::{FROM, TO};
use crate::task::Task;
use crate::{CopyJob, Region};

/// A transfer gets at least this much in one turn.
const TURN_BYTES: u64 = 32 << 20;
/// Bounds the time for which the poller plans one batch.
pub(super) const MAX_PIECES: usize = 256;
/// The driver takes about a microsecond to queue each, in which the poller does nothing else.
const MAX_DMA_RUNS: usize = 256;
const BOUNCE_ALIGNMENT: u64 = 256;
/// Enough to saturate PCIe, which leaves the other SMs to the model while a copy waits on the bus.
const SMS_FOR_THE_HOST: u32 = 16;
/// Within an H200 as many move 500 GB/s, which is more than its NVLink carries one way.
const SMS_FOR_ANOTHER_GPU: u32 = 32;

/// What one batch may take.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub bytes: u64,
    /// The size of the buffer through which fragmented chunks pass to and from the host.
    pub bounce_bytes: u64,
    pub max_sms: Option<u32>,
}

/// The stream for which a batch is made.
pub(super) struct Place<'a> {
    pub gpu: &'a Gpu,
    pub room: Room,
    /// The address of its bounce buffer.
    pub bounce: u64,
    pub resident: &'a mut Resident,
    /// Whether a kernel would start at once.
    pub is_gpu_vacant: bool,
}

/// Pieces that have ended once these copies have.
pub(super) struct DmaPiece {
    pub copies: DmaCopies,
    pub tasks: Vec<Arc<Task>>,
}

/// One launch, and the DMA around it, in the order in which they are queued.
#[derive(Default)]
pub(super) struct Batch {
    /// Those that were stopped before their turn, or whose conversion is refused.
    pub halted: Vec<Arc<Task>>,
    /// Chunks of long runs, which need no kernel and so never wait for the model's.
    pub by_dma: Vec<DmaPiece>,
    /// From the host to the bounce buffer.
    pub before_kernel: DmaCopies,
    pub to_expand: Conversions,
    pub table: Table,
    pub max_sms: Option<u32>,
    pub by_kernel: Vec<Arc<Task>>,
    pub to_compress: Conversions,
    /// From the bounce buffer to the host.
    pub after_kernel: Vec<DmaPiece>,
    bytes: u64,
    bounce_bytes: u64,
    dma_runs: usize,
}

impl Batch {
    /// Takes pieces in turn for as long as they fit.
    pub fn take(waiting: &Mutex<Schedule<Arc<Task>>>, place: &mut Place) -> Self {
        let mut batch = Self::default();
        let room = place.room;
        // Submitters wait for this lock only while a table is written, and never for the driver.
        let mut waiting = waiting.lock();
        batch.halted.extend(waiting.sweep(|task| task.job.halt.is_set()).into_iter().map(|piece| piece.item));
        // A batch's pieces end together, so turns matter only once the transfers do not all fit.
        let turn = TURN_BYTES.max(room.bytes / waiting.len().max(1) as u64);
        for _ in 0..MAX_PIECES {
            if batch.dma_runs >= MAX_DMA_RUNS {
                break;
            }
            let Some(Piece { item: task, range }) = waiting.peek() else { break };
            if task.job.halt.is_set() {
                batch.halted.extend(waiting.pop(u64::MAX).map(|piece| piece.item));
                continue;
            }
            let most = (room.bytes - batch.bytes).min(turn).min(range.end - range.start);
            // Cutting a job that would fit the next batch whole would only make more work of it.
            if most < (range.end - range.start).min(TURN_BYTES) {
                break;
            }
            let taken = batch.add(place, task, range.start..range.start + most);
            if taken == 0 {
                break;
            }
            batch.bytes += taken;
            waiting.pop(taken);
        }
        batch
    }

    /// Takes the whole of a job between pages, and gives whether that fitted. If not, the batch must be dropped.
    pub fn add_whole(&mut self, place: &mut Place, task: &Arc<Task>) -> bool {
        let range = task.job.range.clone();
        self.add_for_kernel(place, task, range.clone()) == range.end - range.start
    }

    /// The pieces that are still here.
    pub fn into_tasks(self) -> impl Iterator<Item = Arc<Task>> {
        let by_dma = self.by_dma.into_iter().chain(self.after_kernel).flat_map(|piece| piece.tasks);
        by_dma.chain(self.by_kernel)
    }

    /// Takes as much of `range` as it can, and gives how many bytes that is.
    fn add(&mut self, place: &mut Place, task: &Arc<Task>, range: Range<u64>) -> u64 {
        let job = &task.job;
        let Some(packed) = job.packed_on_host() else { return self.add_for_kernel(place, task, range) };
        let len = range.end - range.start;
        let prefers_kernel = place.is_gpu_vacant && gains_by_kernel(job);
        let most_runs = match (prefers_kernel, &job.refusal) {
            (true, Some(_)) => 0,
            (true, None) => dma::MAX_SINGLE_RUNS,
            (false, _) => dma::most_runs(place.gpu, len),
        };
        let copies = list_runs(task, &range, packed, most_runs);
        if job.refusal.is_some() {
            let fits_bounce = bounce_bytes_for_both_forms(len) <= place.room.bounce_bytes;
            if copies.is_none() && range == job.range && fits_bounce {
                return self.add_conversion(place, task, packed);
            }
            refuse(job);
            self.halted.push(task.clone());
            return len;
        }
        if let Some(copies) = copies {
            self.dma_runs += copies.len();
            self.by_dma.push(DmaPiece { copies, tasks: vec![task.clone()] });
            return len;
        }

        let Place { room, bounce, .. } = *place;
        let host = task.bases[packed][0] + range.start - job.range.start;
        let bounce = bounce + self.bounce_bytes;
        let end = range.end.min(range.start + room.bounce_bytes.saturating_sub(self.bounce_bytes));
        let len = self.add_to_table(place.resident, task, range.start..end, Some(bounce), room.max_sms);
        if len > 0 {
            self.bounce_bytes += len.next_multiple_of(BOUNCE_ALIGNMENT);
            self.cross_bus(task, host, bounce, len);
        }
        len
    }

    /// Takes the whole of a chunk that is compressed on the host, or else none of it.
    fn add_conversion(&mut self, place: &mut Place, task: &Arc<Task>, packed: usize) -> u64 {
        let job = &task.job;
        let len = job.bytes();
        let is_full = self.to_expand.is_full() || self.to_compress.is_full();
        if is_full || self.bounce_bytes + bounce_bytes_for_both_forms(len) > place.room.bounce_bytes {
            return 0;
        }
        let host = task.bases[packed][0];
        let plain = place.bounce + self.bounce_bytes;
        let compressed = plain + len.next_multiple_of(BOUNCE_ALIGNMENT);
        let listed =
            self.add_to_table(place.resident, task, job.range.clone(), Some(plain), place.room.max_sms);
        if listed == 0 {
            return 0;
        }
        // What the table has taken cannot be withdrawn, so it runs, and the host then does the whole chunk again.
        if listed < len {
            refuse(job);
        }
        self.bounce_bytes += bounce_bytes_for_both_forms(len);
        let conversions = if packed == FROM { &mut self.to_expand } else { &mut self.to_compress };
        conversions.push(Forms { plain, compressed, is_refused: host + len - 1 }, len as u32);
        self.cross_bus(task, host, compressed, compressed_len(len));
        len
    }

    /// Adds the DMA between a chunk on the host and the bounce buffer, on the right side of the kernel.
    fn cross_bus(&mut self, task: &Arc<Task>, host: u64, bounce: u64, len: u64) {
        if task.job.packed_on_host() == Some(FROM) {
            self.before_kernel.push(host, bounce, len);
            self.by_kernel.push(task.clone());
        } else {
            let mut copies = DmaCopies::default();
            copies.push(bounce, host, len);
            self.after_kernel.push(DmaPiece { copies, tasks: vec![task.clone()] });
        }
    }

    /// The same, for a job that has no chunk on the host.
    fn add_for_kernel(&mut self, place: &mut Place, task: &Arc<Task>, range: Range<u64>) -> u64 {
        let job = &task.job;
        let max_sms = place.room.max_sms.into_iter().chain(sms_for(job)).min();
        let packed_start = job.packed_end().map(|end| task.bases[end][0] + range.start - job.range.start);
        let taken = self.add_to_table(place.resident, task, range, packed_start, max_sms);
        self.by_kernel.extend((taken > 0).then(|| task.clone()));
        taken
    }

    /// One launch has one grid, so it takes only pieces that want the same.
    fn add_to_table(
        &mut self,
        resident: &mut Resident,
        task: &Task,
        range: Range<u64>,
        packed_start: Option<u64>,
        max_sms: Option<u32>,
    ) -> u64 {
        if !self.table.is_empty() && max_sms != self.max_sms {
            return 0;
        }
        self.max_sms = max_sms;
        self.table.add(resident, task, range.clone(), packed_start) - range.start
    }
}

fn bounce_bytes_for_both_forms(len: u64) -> u64 {
    len.next_multiple_of(BOUNCE_ALIGNMENT) + compressed_len(len).next_multiple_of(BOUNCE_ALIGNMENT)
}

fn refuse(job: &CopyJob) {
    if let Some(refusal) = &job.refusal {
        // Only a GPU's memory can fail to be filled.
        let _ = refusal.fill(1);
    }
}

/// The SMs that a job can keep busy, where a link between devices limits it.
pub(super) fn sms_for(job: &CopyJob) -> Option<u32> {
    let regions = || job.from.regions().iter().chain(job.to.regions());
    if regions().any(|region| !region.device().is_gpu()) {
        Some(SMS_FOR_THE_HOST)
    } else if regions().any(Region::is_on_another_gpu) {
        Some(SMS_FOR_ANOTHER_GPU)
    } else {
        None
    }
}

/// `None` if there are more than `most`.
fn list_runs(task: &Task, range: &Range<u64>, packed: usize, most: usize) -> Option<DmaCopies> {
    let Task { job, bases, .. } = task;
    // The walk counts a packed end from the start of `range`, but its buffer starts with the job.
    let shift = |end: usize| if end == packed { range.start - job.range.start } else { 0 };
    let mut copies = DmaCopies::default();
    let listed = walk(job.from.side(), job.to.side(), range.clone(), |Run { from, to, len }| {
        let from = bases[FROM][from.region] + from.offset + shift(FROM);
        let to = bases[TO][to.region] + to.offset + shift(TO);
        copies.push(from, to, len);
        if copies.len() > most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    listed.is_continue().then_some(copies)
}
