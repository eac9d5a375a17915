//! One stream of the GPU's copy engine: what it queues for a batch, and how it learns that the batch has ended.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use disagg_core::schedule::Schedule;
use disagg_core::{Result, error};
use parking_lot::Mutex;

use super::batch::{Batch, Place, Room};
use super::context::Kernel;
use super::dma::DmaCopies;
use super::driver::cu;
use super::gate::Gate;
use super::grid::{Grid, THREADS};
use super::resident::{ARENA_WORDS, Resident};
use super::table::{INLINE_WORDS, Table, UPLOAD_WORDS};
use super::traffic::{Traffic, gains_by_kernel};
use super::{CudaEvent, CudaStream};
use crate::task::Task;
use crate::{Copied, Device, ProgressWord, Region};

const WORD_BYTES: usize = size_of::<u32>();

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
    arena: Region,
    finished_blocks: Region,
    bounce: Option<Region>,
    resident: Resident,
    /// A batch keeps its own until it has ended.
    free_host_tables: Vec<Region>,
    in_flight: VecDeque<Flight>,
    free_events: Vec<CudaEvent>,
    /// The number of the last kernel that has announced its end.
    announced: ProgressWord,
    last_number: u64,
}

/// What a launch has besides its table. The layout is that of the struct in `kernels.cu`.
#[repr(C)]
struct Launch {
    resident: u64,
    is_open: u64,
    finished_blocks: u64,
    ended: u64,
    number: u64,
}

/// What an armed batch waits for on the GPU.
#[derive(Clone, Copy)]
pub(super) struct Arming<'a> {
    pub event: &'a CudaEvent,
    pub gate: &'a Gate,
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
        let host_table =
            |_| Region::allocate_private((UPLOAD_WORDS * WORD_BYTES) as u64)?.reachable_from(device);
        let bounce = (room.bounce_bytes > 0).then(|| Region::allocate(device, room.bounce_bytes));
        let finished_blocks = Region::allocate(device, size_of::<u32>() as u64)?.ready();
        finished_blocks.fill(0)?;
        Ok(Self {
            stream: CudaStream::with_priority(ordinal, traffic.stream_priority())?,
            traffic,
            arena: Region::allocate(device, (ARENA_WORDS * WORD_BYTES) as u64)?,
            resident: Resident::default(),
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
    pub fn advance(
        &mut self,
        waiting: &Mutex<Schedule<Arc<Task>>>,
        room: Room,
        is_gpu_vacant: impl FnOnce() -> bool,
        ended: &mut Vec<EndedPiece>,
    ) {
        self.collect(ended);
        if self.free_host_tables.is_empty() || waiting.lock().is_empty() {
            return;
        }
        let is_worth_asking = waiting.lock().peek().is_some_and(|piece| gains_by_kernel(&piece.item.job));
        let is_gpu_vacant = is_worth_asking && is_gpu_vacant();
        let mut place = Place { room, is_gpu_vacant, ..self.place() };
        let mut batch = Batch::take(waiting, &mut place);
        ended.extend(batch.halted.drain(..).map(|task| EndedPiece { task, result: Ok(Copied::Halted) }));
        if let Err(error) = self.launch(&mut batch, None) {
            self.wait();
            ended.extend(batch.into_tasks().map(|task| EndedPiece { task, result: Err(error.clone()) }));
        }
    }

    /// Blocks until the stream has ended or has failed. Either way it then touches no piece's memory.
    pub fn wait(&self) {
        // SAFETY: the stream is live.
        let _ = unsafe { cu!(cuStreamSynchronize(self.stream.raw())) };
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Queues `tasks` whole behind an event, on an idle launcher, and gives the launch's number. It is `None` if they
    /// do not fit. Then, as after an error, they will touch no memory.
    pub fn arm(&mut self, tasks: &[Arc<Task>], arming: Arming) -> Result<Option<u64>> {
        let mut batch = Batch::default();
        let mut place = self.place();
        if !tasks.iter().all(|task| batch.add_whole(&mut place, task)) {
            self.resident.forget();
            return Ok(None);
        }
        let launched = self.launch(&mut batch, Some(arming));
        if launched.is_err() && !arming.gate.call_off(self.last_number) {
            self.wait();
        }
        launched.map(|()| Some(self.last_number))
    }

    /// Queues one block of the copy kernel with nothing to copy, on a launcher that announces and is used for no batch.
    pub fn launch_nothing(&mut self) -> Result<()> {
        let host_table = self.free_host_tables[0].clone();
        self.last_number += 1;
        self.queue_kernel(&mut Table::default(), None, &host_table, None)
    }

    pub fn has_announced_all(&self) -> bool {
        self.announced.value() >= self.last_number
    }

    /// Takes back the pieces of an armed launch that its gate has called off.
    pub fn take_back(&mut self) -> Vec<Arc<Task>> {
        let marks = self.in_flight.iter_mut().flat_map(|flight| &mut flight.marks);
        marks.flat_map(|mark| std::mem::take(&mut mark.tasks)).collect()
    }

    fn place(&mut self) -> Place<'_> {
        self.resident.begin_launch();
        Place {
            gpu: self.stream.gpu,
            room: self.traffic.room(),
            bounce: self.bounce.as_ref().map_or(0, |bounce| bounce.addresses().start),
            resident: &mut self.resident,
            is_gpu_vacant: false,
        }
    }

    /// After an error the batch still has the pieces that no mark stands for.
    fn launch(&mut self, batch: &mut Batch, arming: Option<Arming>) -> Result<()> {
        let host_table = self.free_host_tables.pop().ok_or_else(|| error!(Device, "the stream is full"))?;
        let mut flight = Flight { host_table, marks: VecDeque::new() };
        let queued = self.queue(batch, &mut flight, arming);
        if queued.is_err() {
            self.resident.forget();
        }
        if flight.marks.is_empty() {
            self.free_host_tables.push(flight.host_table);
        } else {
            self.in_flight.push_back(flight);
        }
        queued
    }

    /// Adds the pieces that have ended to `ended`.
    pub fn collect(&mut self, ended: &mut Vec<EndedPiece>) {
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
    fn queue(&mut self, batch: &mut Batch, flight: &mut Flight, arming: Option<Arming>) -> Result<()> {
        for piece in &mut batch.by_dma {
            self.queue_dma(&piece.copies)?;
            flight.marks.push_back(self.mark(&mut piece.tasks)?);
        }
        self.queue_dma(&batch.before_kernel)?;
        let gpu = self.stream.gpu;
        // SAFETY: both forms of each chunk lie in the bounce buffer, and its refusal in a job's slot.
        unsafe { batch.to_expand.queue_on(&self.stream, gpu.expand_chunks, batch.max_sms)? };
        let mut kernel_number = None;
        if !batch.table.is_empty() {
            self.last_number += 1;
            kernel_number = self.traffic.announces().then_some(self.last_number);
            self.queue_kernel(&mut batch.table, batch.max_sms, &flight.host_table, arming)?;
        }
        if !batch.by_kernel.is_empty() {
            flight.marks.push_back(Mark { kernel_number, ..self.mark(&mut batch.by_kernel)? });
        }
        // SAFETY: as above.
        unsafe { batch.to_compress.queue_on(&self.stream, gpu.compress_chunks, batch.max_sms)? };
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

    fn queue_kernel(
        &mut self,
        table: &mut Table,
        max_sms: Option<u32>,
        host_table: &Region,
        arming: Option<Arming>,
    ) -> Result<()> {
        let Grid { blocks, threads } = Grid::new(table.items(), max_sms);
        let mut shape = table.finish();
        let words = table.words();
        let table_at = (words.len() > INLINE_WORDS).then(|| self.resident.append(words.iter().copied()));
        self.queue_upload(host_table)?;

        let mut launch = Launch {
            resident: self.arena.addresses().start,
            is_open: 0,
            finished_blocks: self.finished_blocks.addresses().start,
            ended: if self.traffic.announces() { self.announced.address(self.arena.device())? } else { 0 },
            number: self.last_number,
        };
        if let Some(Arming { event, gate }) = arming {
            event.hold_back(&self.stream)?;
            launch.is_open = gate.queue_on(&self.stream, launch.number)?;
        }
        let mut start = |kernel: Kernel, table: *mut c_void| {
            let mut arguments = [(&raw mut shape).cast(), (&raw mut launch).cast(), table];
            // SAFETY: those are the kernel's arguments. It stays inside our own buffers and the jobs' regions, as
            // `CopyJob::new` checked, and the batch's pieces keep those alive until it has ended or was called off.
            unsafe { kernel.launch_with(self.stream.raw(), blocks, threads, &mut arguments) }
        };
        match table_at {
            Some(at) => {
                let mut address = self.address_of(at as usize);
                start(self.stream.gpu.copy_bands, (&raw mut address).cast())
            }
            None => {
                let mut inline = [0_u32; INLINE_WORDS];
                inline[..words.len()].copy_from_slice(words);
                start(self.stream.gpu.copy_few_bands, (&raw mut inline).cast())
            }
        }
    }

    /// Brings to the GPU what the launch needs and is not resident yet.
    fn queue_upload(&mut self, host_table: &Region) -> Result<()> {
        let (words, at) = self.resident.take_upload();
        if words.is_empty() {
            return Ok(());
        }
        let host = host_table.slice(0..size_of_val(&*words) as u64)?;
        let arguments = [host.address_from(self.arena.device())?, self.address_of(at), words.len() as u64];
        let blocks = (words.len() as u32).div_ceil(THREADS);
        // SAFETY: the words fit the host's table, and so the room that the arena was left with. Nothing else uses the
        // host's table until this batch has ended.
        unsafe {
            host.as_ptr().copy_from_nonoverlapping(words.as_ptr().cast(), size_of_val(&*words));
            self.stream.gpu.fetch_table.launch(self.stream.raw(), blocks, THREADS, arguments)
        }
    }

    fn address_of(&self, word: usize) -> u64 {
        self.arena.addresses().start + (word * WORD_BYTES) as u64
    }
}
