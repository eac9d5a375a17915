//! One stream of the GPU's copy engine: what it queues for a batch, and how it learns that the batch has ended.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use disagg_core::Result;
use disagg_core::schedule::Schedule;
use parking_lot::Mutex;

use super::batch::{Batch, Dma, Room};
use super::driver::cu;
use super::table::{INLINE_WORDS, TABLE_WORDS, Table};
use super::{CudaEvent, CudaStream};
use crate::task::Task;
use crate::{Copied, Device, Region};

/// The next batch is queued while one runs, so that the GPU never waits for the host.
const BATCHES_IN_FLIGHT: usize = 2;
const TABLE_BYTES: u64 = (TABLE_WORDS * size_of::<u32>()) as u64;
const WARP: u32 = 32;
const THREADS: u32 = 256;
/// Under a cap each block should fill its SM.
const CAPPED_THREADS: u32 = 1024;
const MAX_BLOCKS: u32 = 1 << 20;

/// What a stream carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Traffic {
    /// Short or urgent jobs. Their blocks overtake those that a long one has yet to start.
    Short,
    Long,
    /// Chunks of a ring on the host, which keep a stream waiting for the bus.
    Chunks,
    /// Everything, on at most this many SMs.
    Capped(u32),
}

impl Traffic {
    /// Beside a busy model each launch waits for one of its kernels, so a launch takes many bytes.
    fn room(self) -> Room {
        match self {
            Self::Short => Room { bytes: 256 << 20, bounce_bytes: 0, max_sms: None },
            Self::Long => Room { bytes: 4 << 30, bounce_bytes: 0, max_sms: None },
            Self::Chunks => Room { bytes: 32 << 20, bounce_bytes: 32 << 20, max_sms: None },
            Self::Capped(sms) => Room { bytes: 32 << 20, bounce_bytes: 32 << 20, max_sms: Some(sms) },
        }
    }

    fn stream_priority(self) -> i32 {
        if matches!(self, Self::Short | Self::Chunks) { -1 } else { 0 }
    }
}

/// A piece that touches no memory any more.
pub(super) struct EndedPiece {
    pub task: Arc<Task>,
    pub result: Result<Copied>,
}

/// The stream comes first, so that dropping a launcher waits for its work before it frees the memory.
pub(super) struct Launcher {
    stream: CudaStream,
    room: Room,
    /// The stream runs its batches in order, so they can share these two.
    device_table: Region,
    bounce: Option<Region>,
    /// A batch keeps its own until it has ended.
    free_host_tables: Vec<Region>,
    in_flight: VecDeque<Flight>,
    free_events: Vec<CudaEvent>,
}

struct Flight {
    host_table: Region,
    marks: VecDeque<Mark>,
}

/// A point in the stream, and the pieces that have ended once it is reached.
struct Mark {
    event: CudaEvent,
    tasks: Vec<Arc<Task>>,
}

impl Launcher {
    pub fn new(ordinal: u32, traffic: Traffic) -> Result<Self> {
        let device = Device::Cuda(ordinal);
        let room = traffic.room();
        let host_table = |_| Region::allocate_private(TABLE_BYTES)?.reachable_from(device);
        let bounce = (room.bounce_bytes > 0).then(|| Region::allocate(device, room.bounce_bytes));
        Ok(Self {
            stream: CudaStream::with_priority(ordinal, traffic.stream_priority())?,
            room,
            device_table: Region::allocate(device, TABLE_BYTES)?,
            bounce: bounce.transpose()?,
            free_host_tables: (0..BATCHES_IN_FLIGHT).map(host_table).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
            free_events: Vec::new(),
        })
    }

    /// Adds the pieces that have ended to `ended`, and launches what waits if there is room. The GPU must be current.
    pub fn advance(&mut self, waiting: &Mutex<Schedule<Arc<Task>>>, ended: &mut Vec<EndedPiece>) {
        self.collect(ended);
        if waiting.lock().is_empty() {
            return;
        }
        let Some(host_table) = self.free_host_tables.pop() else { return };
        let bounce = self.bounce.as_ref().map_or(0, |bounce| bounce.addresses().start);
        let mut batch = Batch::take(waiting, self.room, bounce);
        ended.extend(batch.halted.drain(..).map(|task| EndedPiece { task, result: Ok(Copied::Halted) }));
        let mut flight = Flight { host_table, marks: VecDeque::new() };
        if let Err(error) = self.queue(&mut batch, &mut flight) {
            // SAFETY: the stream is live. Once it has ended, or has failed too, nothing touches the pieces' memory.
            let _ = unsafe { cu!(cuStreamSynchronize(self.stream.raw())) };
            ended.extend(batch.into_tasks().map(|task| EndedPiece { task, result: Err(error.clone()) }));
        }
        if flight.marks.is_empty() {
            self.free_host_tables.push(flight.host_table);
        } else {
            self.in_flight.push_back(flight);
        }
    }

    fn collect(&mut self, ended: &mut Vec<EndedPiece>) {
        while let Some(flight) = self.in_flight.front_mut() {
            while let Some(mark) = flight.marks.front_mut() {
                // An error here has ended every kernel of the context.
                let result = match mark.event.has_fired() {
                    Ok(false) => return,
                    fired => fired.map(|_| Copied::All),
                };
                ended.extend(mark.tasks.drain(..).map(|task| EndedPiece { task, result: result.clone() }));
                self.free_events.extend(flight.marks.pop_front().map(|mark| mark.event));
            }
            self.free_host_tables.extend(self.in_flight.pop_front().map(|flight| flight.host_table));
        }
    }

    /// Moves each piece from the batch to a mark, once that is queued behind it.
    fn queue(&mut self, batch: &mut Batch, flight: &mut Flight) -> Result<()> {
        for piece in &mut batch.by_dma {
            self.queue_dma(&piece.copies)?;
            flight.marks.push_back(self.mark(&mut piece.tasks)?);
        }
        self.queue_dma(&batch.before_kernel)?;
        if !batch.table.is_empty() {
            self.queue_kernel(&mut batch.table, batch.max_sms, &flight.host_table)?;
        }
        if !batch.by_kernel.is_empty() {
            flight.marks.push_back(self.mark(&mut batch.by_kernel)?);
        }
        // Each gathered chunk has a mark of its own, so that it can be sent while the next crosses the bus.
        for piece in &mut batch.after_kernel {
            self.queue_dma(&piece.copies)?;
            flight.marks.push_back(self.mark(&mut piece.tasks)?);
        }
        Ok(())
    }

    fn mark(&mut self, tasks: &mut Vec<Arc<Task>>) -> Result<Mark> {
        let event = match self.free_events.pop() {
            Some(event) => event,
            None => CudaEvent::new(self.stream.gpu)?,
        };
        event.record_on(&self.stream)?;
        Ok(Mark { event, tasks: std::mem::take(tasks) })
    }

    fn queue_dma(&self, copies: &[Dma]) -> Result<()> {
        for &Dma { from, to, len } in copies {
            // SAFETY: each copy lies in the bounce buffer or, as `CopyJob::new` checked, in a job's regions.
            unsafe { cu!(cuMemcpyAsync(to, from, len as usize, self.stream.raw()))? };
        }
        Ok(())
    }

    fn queue_kernel(&self, table: &mut Table, max_sms: Option<u32>, host_table: &Region) -> Result<()> {
        let threads = if max_sms.is_some() { CAPPED_THREADS } else { THREADS };
        let most_blocks = max_sms.unwrap_or(MAX_BLOCKS).max(1);
        let blocks = table.items().div_ceil((threads / WARP).into()).min(most_blocks.into()) as u32;
        let gpu = self.stream.gpu;
        let mut shape = table.finish();
        let words = table.words();
        let mut inline = [0_u32; INLINE_WORDS];
        let mut address = 0;
        if let Some(inline) = inline.get_mut(..words.len()) {
            inline.copy_from_slice(words);
        } else {
            address = self.device_table.addresses().start;
            let host = host_table.slice(0..size_of_val(words) as u64)?;
            let arguments = [host.address_from(self.device_table.device())?, address, words.len() as u64];
            // SAFETY: the words fit both tables. Nothing else uses the host's until this batch has ended.
            unsafe {
                host.as_ptr().copy_from_nonoverlapping(words.as_ptr().cast(), size_of_val(words));
                gpu.fetch_table.launch(
                    self.stream.raw(),
                    (words.len() as u32).div_ceil(THREADS),
                    THREADS,
                    arguments,
                )?;
            }
        }
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut address).cast(), (&raw mut shape).cast(), (&raw mut inline).cast()];
        // SAFETY: those are the kernel's arguments. It stays inside the bounce buffer and the jobs' regions, as
        // `CopyJob::new` checked, and the batch's pieces keep those alive until it has ended.
        unsafe { gpu.copy_bands.launch_with(self.stream.raw(), blocks, threads, &mut arguments) }
    }
}
