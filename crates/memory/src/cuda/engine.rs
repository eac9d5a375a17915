//! The GPU's copy engine: one kernel launch per job, and one thread that polls for their ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use disagg_core::Result;
use disagg_core::request::Signal;
use parking_lot::{Condvar, Mutex};

use super::context::{Gpu, cu};
use super::table::{TABLE_WORDS, Table};
use super::{CudaEvent, CudaStream};
use crate::copy::{Done, spawn};
use crate::{Copied, CopyJob, Device, Region};

/// Launches in flight, and their streams' priority: for short jobs, and for long ones. Each has a stream of its
/// own, so that they overlap, and a short job's blocks overtake those that a long one has yet to start.
const CLASSES: [(u64, i32); 2] = [(8, -1), (4, 0)];
/// The longest short job. Under a cap, long jobs are cut to this size and take turns with the rest.
const SHORT_BYTES: u64 = 32 << 20;
const TABLE_BYTES: u64 = (TABLE_WORDS * size_of::<u64>()) as u64;
const WARP: u32 = 32;
const THREADS: u32 = 256;
/// Under a cap each block should fill its SM.
const CAPPED_THREADS: u32 = 1024;
/// Enough to saturate PCIe, which leaves the other SMs to the model while a copy waits on the bus.
const BLOCKS_OVER_PCIE: u32 = 16;
const MAX_BLOCKS: u32 = 1 << 20;

pub(crate) struct Engine(Arc<Shared>);

struct Shared {
    gpu: &'static Gpu,
    max_sms: Option<u32>,
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    classes: Vec<Class>,
    launched: VecDeque<(Lane, Task)>,
    closed: bool,
}

#[derive(Default)]
struct Class {
    idle: Vec<Lane>,
    waiting: VecDeque<Task>,
}

/// The stream comes first, so that dropping a lane waits for its work before it frees the tables.
struct Lane {
    stream: CudaStream,
    end: CudaEvent,
    host_table: Region,
    device_table: Region,
    class: usize,
}

struct Task {
    job: CopyJob,
    /// Where the next launch starts.
    next: u64,
    done: Done,
}

impl Engine {
    pub fn new(ordinal: u32, max_sms: Option<u32>) -> Result<Self> {
        let (gpu, device) = (Gpu::get(ordinal)?, Device::Cuda(ordinal));
        // Launches that overlapped would each take the whole cap.
        let classes = if max_sms.is_some() { &[(1, 0)] } else { &CLASSES[..] };
        let bytes = classes.iter().map(|(lanes, _)| lanes * TABLE_BYTES).sum();
        let (host, tables) =
            (Region::allocate_private(bytes)?.reachable_from(device)?, Region::allocate(device, bytes)?);
        let (mut state, mut parts) =
            (State::default(), (0..).map(|lane| lane * TABLE_BYTES..(lane + 1) * TABLE_BYTES));
        for (class, &(lanes, priority)) in classes.iter().enumerate() {
            let lane = |part: Range<u64>| {
                let (stream, end) = (CudaStream::with_priority(ordinal, priority)?, CudaEvent::new(gpu)?);
                Ok(Lane {
                    stream,
                    end,
                    host_table: host.slice(part.clone())?,
                    device_table: tables.slice(part)?,
                    class,
                })
            };
            let idle = parts.by_ref().take(lanes as usize).map(lane).collect::<Result<_>>()?;
            state.classes.push(Class { idle, waiting: VecDeque::new() });
        }
        let shared = Arc::new(Shared { gpu, max_sms, state: Mutex::new(state), wake: Condvar::new() });
        let engine = Self(shared.clone());
        spawn("disagg-gpu", move || shared.watch())?;
        Ok(engine)
    }

    /// Launches from the calling thread, while the polling thread wakes.
    pub fn submit(&self, job: CopyJob, done: Done) {
        let is_long = job.range.end - job.range.start > SHORT_BYTES && self.0.max_sms.is_none();
        let (task, mut state) = (Task { next: job.range.start, job, done }, self.0.state.lock());
        let class = &mut state.classes[usize::from(is_long)];
        let Some(lane) = class.idle.pop() else { return class.waiting.push_back(task) };
        drop(state);
        self.0.run(lane, Some(task));
    }

    pub fn poll(&self) {
        self.0.poll();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.wake.notify_one();
    }
}

impl Shared {
    /// Launches the next task on the lane, or lets the lane rest. A `task` with more to do waits for its turn.
    fn run(&self, lane: Lane, mut task: Option<Task>) {
        loop {
            let mut state = self.state.lock();
            let Class { idle, waiting } = &mut state.classes[lane.class];
            waiting.extend(task.take_if(|task| task.next < task.job.range.end));
            let Some(mut current) = task.take().or_else(|| waiting.pop_front()) else {
                return idle.push(lane);
            };
            drop(state);
            let result = match current.next {
                next if next == current.job.range.end => Ok(Copied::All),
                _ if current.job.halt.is_set() => Ok(Copied::Halted),
                _ => match self.launch(&lane, &mut current) {
                    Ok(()) => return self.note_launched(lane, current),
                    Err(error) => Err(error),
                },
            };
            (current.done)(result);
        }
    }

    fn launch(&self, lane: &Lane, task: &mut Task) -> Result<()> {
        let job = &task.job;
        let end = self.max_sms.map_or(job.range.end, |_| job.range.end.min(task.next + SHORT_BYTES));
        let table = Table::new(job, &job.bases(Device::Cuda(self.gpu.ordinal))?, task.next..end);
        let over_pcie = [&job.from, &job.to]
            .iter()
            .any(|end| end.regions().iter().any(|region| !region.device().is_gpu()));
        let cap = self.max_sms.into_iter().chain(over_pcie.then_some(BLOCKS_OVER_PCIE)).min();
        let threads = if cap.is_some() { CAPPED_THREADS } else { THREADS };
        let blocks =
            table.items.div_ceil((threads / WARP).into()).min(cap.unwrap_or(MAX_BLOCKS).max(1).into()) as u32;

        let (_current, stream) = (self.gpu.enter()?, lane.stream.raw());
        let (bytes, address) = (size_of_val(&table.words[..]), lane.device_table.addresses().start);
        let host_table = lane.host_table.slice(0..bytes as u64)?.as_ptr();
        // SAFETY: the words fit the lane's tables, which nothing else uses until the event fires. The kernel
        // stays inside the job's regions, as `CopyJob::new` checked, and the task keeps those until then too;
        // if the event cannot be recorded, we wait here instead.
        unsafe {
            host_table.copy_from_nonoverlapping(table.words.as_ptr().cast(), bytes);
            let queued = cu!(cuMemcpyHtoDAsync_v2(address, host_table.cast(), bytes, stream))
                .and_then(|()| self.gpu.copy_bands.launch(stream, blocks, threads, table.arguments(address)))
                .and_then(|()| lane.end.record_on(&lane.stream));
            queued.inspect_err(|_| _ = cu!(cuStreamSynchronize(stream)))?;
        }
        task.next = table.range.end;
        Ok(())
    }

    /// Spins while a kernel runs, and sleeps otherwise.
    fn watch(&self) {
        loop {
            let mut state = self.state.lock();
            self.wake.wait_while(&mut state, |state| state.launched.is_empty() && !state.closed);
            if state.launched.is_empty() {
                return;
            }
            drop(state);
            self.poll();
            std::thread::yield_now();
        }
    }

    /// Asks after one launch, each in its turn.
    fn poll(&self) {
        let Some((lane, task)) = self.state.lock().launched.pop_front() else { return };
        match lane.end.fired() {
            Ok(false) => self.note_launched(lane, task),
            Ok(true) => self.run(lane, Some(task)),
            // Such an error has ended every kernel of the context.
            Err(error) => {
                (task.done)(Err(error));
                self.run(lane, None);
            }
        }
    }

    fn note_launched(&self, lane: Lane, task: Task) {
        self.state.lock().launched.push_back((lane, task));
        self.wake.notify_one();
    }
}
