//! One stream of the GPU's copy engine: what it queues for a batch, and how it learns that the batch has ended.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use disagg_core::Result;
use disagg_core::schedule::Schedule;
use parking_lot::Mutex;

use super::batch::{Batch, Room};
use super::context::Kernel;
use super::dma::DmaCopies;
use super::driver::cu;
use super::table::{INLINE_WORDS, TABLE_WORDS, Table};
use super::{CudaEvent, CudaStream};
use crate::task::Task;
use crate::{Copied, Device, ProgressWord, Region};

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
    /// One stream's launches run one after another, with a gap between them that another stream fills.
    pub fn streams(self) -> usize {
        match self {
            Self::Long => 4,
            Self::Chunks => 2,
            // Launches that overlapped would each take the whole cap.
            Self::Short | Self::Capped(_) => 1,
        }
    }

    /// On each stream. The next batch is queued while one runs, so that the GPU never waits for the host.
    fn batches_in_flight(self) -> usize {
        if self.streams() == 1 { 2 } else { 1 }
    }

    /// Beside a busy model each launch waits for one of its kernels, so a launch takes many bytes.
    fn room(self) -> Room {
        match self {
            Self::Short => Room { bytes: 256 << 20, bounce_bytes: 0, max_sms: None },
            Self::Long => Room { bytes: 4 << 30, bounce_bytes: 0, max_sms: None },
            Self::Chunks => Room { bytes: 32 << 20, bounce_bytes: 32 << 20, max_sms: None },
            Self::Capped(sms) => Room { bytes: 32 << 20, bounce_bytes: 32 << 20, max_sms: Some(sms) },
        }
    }

    /// A kernel's own word comes sooner than an event's, but costs each of its blocks a fence.
    fn announces(self) -> bool {
        self == Self::Short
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
    traffic: Traffic,
    /// The stream runs its batches in order, so they can share these three.
    device_table: Region,
    finished_blocks: Region,
    bounce: Option<Region>,
    /// A batch keeps its own until it has ended.
    free_host_tables: Vec<Region>,
    in_flight: VecDeque<Flight>,
    free_events: Vec<CudaEvent>,
    /// The number of the last kernel that has announced its end.
    announced: ProgressWord,
    last_number: u64,
}

/// How a kernel says that it has ended. The layout is that of the struct in `kernels.cu`.
#[derive(Default)]
#[repr(C)]
struct Announcement {
    finished_blocks: u64,
    word: u64,
    value: u64,
}

struct Flight {
    host_table: Region,
    marks: VecDeque<Mark>,
}

/// A point in the stream, and the pieces that have ended once it is reached.
struct Mark {
    /// A kernel that fails announces nothing, so even one that has a number is followed by an event.
    event: CudaEvent,
    kernel_number: Option<u64>,
    tasks: Vec<Arc<Task>>,
}

impl Launcher {
    pub fn new(ordinal: u32, traffic: Traffic) -> Result<Self> {
        let device = Device::Cuda(ordinal);
        let room = traffic.room();
        let host_table = |_| Region::allocate_private(TABLE_BYTES)?.reachable_from(device);
        let bounce = (room.bounce_bytes > 0).then(|| Region::allocate(device, room.bounce_bytes));
        let finished_blocks = Region::allocate(device, size_of::<u32>() as u64)?.ready();
        finished_blocks.fill(0)?;
        Ok(Self {
            stream: CudaStream::with_priority(ordinal, traffic.stream_priority())?,
            traffic,
            device_table: Region::allocate(device, TABLE_BYTES)?,
            finished_blocks,
            bounce: bounce.transpose()?,
            free_host_tables: (0..traffic.batches_in_flight()).map(host_table).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
            free_events: Vec::new(),
            announced: ProgressWord::new(device)?,
            last_number: 0,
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
        let mut batch = Batch::take(self.stream.gpu, waiting, self.traffic.room(), bounce);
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
                let is_announced = mark.kernel_number.is_some_and(|number| self.announced.value() >= number);
                // An error here has ended every kernel of the context.
                let result = match if is_announced { Ok(true) } else { mark.event.has_fired() } {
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
        let mut kernel_number = None;
        if !batch.table.is_empty() {
            self.last_number += 1;
            kernel_number = self.traffic.announces().then_some(self.last_number);
            self.queue_kernel(&mut batch.table, batch.max_sms, &flight.host_table, kernel_number)?;
        }
        if !batch.by_kernel.is_empty() {
            flight.marks.push_back(Mark { kernel_number, ..self.mark(&mut batch.by_kernel)? });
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
        Ok(Mark { event, kernel_number: None, tasks: std::mem::take(tasks) })
    }

    fn queue_dma(&self, copies: &DmaCopies) -> Result<()> {
        // SAFETY: each run lies in the bounce buffer or, as `CopyJob::new` checked, in a job's regions.
        unsafe { copies.queue_on(&self.stream) }
    }

    /// With a `number`, the kernel announces its end.
    fn queue_kernel(
        &self,
        table: &mut Table,
        max_sms: Option<u32>,
        host_table: &Region,
        number: Option<u64>,
    ) -> Result<()> {
        let threads = if max_sms.is_some() { CAPPED_THREADS } else { THREADS };
        let most_blocks = max_sms.unwrap_or(MAX_BLOCKS).max(1);
        let blocks = table.items().div_ceil((threads / WARP).into()).min(most_blocks.into()) as u32;
        let mut shape = table.finish();
        let mut announcement = match number {
            Some(value) => Announcement {
                finished_blocks: self.finished_blocks.addresses().start,
                word: self.announced.address(self.device_table.device())?,
                value,
            },
            None => Announcement::default(),
        };
        let mut launch = |kernel: Kernel, table: *mut c_void| {
            let mut arguments = [(&raw mut shape).cast(), (&raw mut announcement).cast(), table];
            // SAFETY: those are the kernel's arguments. It stays inside our own buffers and the jobs' regions, as
            // `CopyJob::new` checked, and the batch's pieces keep those alive until it has ended.
            unsafe { kernel.launch_with(self.stream.raw(), blocks, threads, &mut arguments) }
        };
        let words = table.words();
        if words.len() <= INLINE_WORDS {
            let mut inline = [0_u32; INLINE_WORDS];
            inline[..words.len()].copy_from_slice(words);
            launch(self.stream.gpu.copy_few_bands, (&raw mut inline).cast())
        } else {
            let mut address = self.queue_upload(words, host_table)?;
            launch(self.stream.gpu.copy_bands, (&raw mut address).cast())
        }
    }

    /// Brings a table to the GPU, and gives its address there.
    fn queue_upload(&self, words: &[u32], host_table: &Region) -> Result<u64> {
        let address = self.device_table.addresses().start;
        let host = host_table.slice(0..size_of_val(words) as u64)?;
        let arguments = [host.address_from(self.device_table.device())?, address, words.len() as u64];
        let blocks = (words.len() as u32).div_ceil(THREADS);
        // SAFETY: the words fit both tables. Nothing else uses the host's until this batch has ended.
        unsafe {
            host.as_ptr().copy_from_nonoverlapping(words.as_ptr().cast(), size_of_val(words));
            self.stream.gpu.fetch_table.launch(self.stream.raw(), blocks, THREADS, arguments)?;
        }
        Ok(address)
    }
}
