//! The host's copy engine: a few threads that take pieces of the waiting jobs in turn.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use disagg_core::Result;
use disagg_core::planner::{Line, walk, walk_lines};
use disagg_core::schedule::{Piece, Schedule};
use parking_lot::{Condvar, Mutex};

use super::stores;
use crate::copy::{FROM, TO};
use crate::process::spawn;
use crate::task::{Done, Task};
use crate::{Copied, CopyJob, Device, End};

const DEFAULT_THREADS: usize = 8;
/// About 50 µs of one thread's work: the longest that a new job waits for its turn.
const PIECE_BYTES: u64 = 512 << 10;
/// Waking a thread takes longer than copying this much.
const INLINE_BYTES: u64 = 128 << 10;
/// The hardware prefetcher follows a long run but cannot guess the next, so the start of each is fetched
/// this many runs ahead.
const RUNS_AHEAD: usize = 8;
const PREFETCH_BYTES: u64 = 512;

pub(crate) struct HostCopier(Arc<Queue>);

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Schedule<Arc<Task>>,
    closed: bool,
}

impl HostCopier {
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let copier = Self(Arc::default());
        for _ in 0..threads.unwrap_or(cores.min(DEFAULT_THREADS)).max(1) {
            let queue = copier.0.clone();
            spawn("disagg-copy", move || queue.work())?;
        }
        Ok(copier)
    }

    pub fn submit(&self, job: CopyJob, done: Done) {
        let range = job.range.clone();
        if range.end - range.start <= INLINE_BYTES {
            return done(copy_here(&job));
        }
        let ticket = job.ticket;
        if let Some(task) = Task::new(job, Device::Host, done) {
            self.0.state.lock().waiting.push(ticket, task, range);
            self.0.wake.notify_one();
        }
    }

    pub fn close(&self) {
        self.0.state.lock().closed = true;
        self.0.wake.notify_all();
    }
}

impl Drop for HostCopier {
    fn drop(&mut self) {
        self.close();
    }
}

impl Queue {
    fn work(&self) {
        while let Some(Piece { item: task, range }) = self.next_piece() {
            if task.job.halt.is_set() {
                task.end_piece(Ok(Copied::Halted));
            } else {
                copy_range(&task.job, &task.bases, range);
                task.end_piece(Ok(Copied::All));
            }
            let halted = self.state.lock().waiting.sweep(|task| task.job.halt.is_set());
            for piece in halted {
                piece.item.end_piece(Ok(Copied::Halted));
            }
        }
    }

    fn next_piece(&self) -> Option<Piece<Arc<Task>>> {
        let mut state = self.state.lock();
        self.wake.wait_while(&mut state, |state| state.waiting.is_empty() && !state.closed);
        let piece = state.waiting.pop(PIECE_BYTES)?;
        // During a job's first piece its submitter still holds a core, so a thread woken now may be put on ours.
        let is_first = piece.range.start == piece.item.job.range.start;
        if state.waiting.len() > usize::from(is_first) {
            self.wake.notify_one();
        }
        Some(piece)
    }
}

/// Runs a whole job on this thread.
pub(crate) fn copy_here(job: &CopyJob) -> Result<Copied> {
    if job.halt.is_set() {
        return Ok(Copied::Halted);
    }
    copy_range(job, &job.bases(Device::Host)?, job.range.clone());
    Ok(Copied::All)
}

fn copy_range(job: &CopyJob, bases: &[Vec<u64>; 2], range: Range<u64>) {
    // The walk counts a packed end from the start of `range`, but its buffer starts with the job.
    let [from_shift, to_shift] =
        [FROM, TO].map(|end| if job.packed_end() == Some(end) { range.start - job.range.start } else { 0 });
    if job.has_rows_in_parts() {
        let _ = walk_lines(job.from.side(), job.to.side(), range, |line| {
            let from = bases[FROM][line.first.from.region] + line.first.from.offset + from_shift;
            let to = bases[TO][line.first.to.region] + line.first.to.offset + to_shift;
            // SAFETY: as for the runs below.
            unsafe { copy_line(from, to, line) };
            ControlFlow::Continue(())
        });
        return;
    }
    // A packed destination is about to be read, so it should stay in the cache.
    let streaming = matches!(job.to, End::Pages(..));
    let copy = |(from, to, len): (u64, u64, usize)| {
        // SAFETY: `CopyJob::new` checked that the walk stays inside the regions, which the job keeps alive,
        // and `bases` that they are host memory.
        unsafe {
            if streaming { stores::copy_streaming(from, to, len) } else { stores::copy_cached(from, to, len) }
        }
    };
    let mut ahead = [None; RUNS_AHEAD];
    let mut seen = 0;
    let _ = walk(job.from.side(), job.to.side(), range, |run| {
        let from = bases[FROM][run.from.region] + run.from.offset + from_shift;
        let to = bases[TO][run.to.region] + run.to.offset + to_shift;
        (from..from + run.len.min(PREFETCH_BYTES)).step_by(stores::CACHE_LINE).for_each(stores::prefetch);
        ahead[seen % RUNS_AHEAD].replace((from, to, run.len as usize)).map(copy);
        seen += 1;
        ControlFlow::Continue(())
    });
    ahead.into_iter().flatten().for_each(copy);
    stores::fence();
}

/// # Safety
/// Each of the line's runs, counted from these two addresses, must be valid host memory.
unsafe fn copy_line(from: u64, to: u64, Line { first, count, strides }: Line) {
    let places = (0..count).map(|step| (from + step * strides[FROM], to + step * strides[TO]));
    // SAFETY: the caller's promise.
    unsafe {
        match first.len {
            1 => places.for_each(|(from, to)| stores::copy_small::<1>(from, to)),
            2 => places.for_each(|(from, to)| stores::copy_small::<2>(from, to)),
            4 => places.for_each(|(from, to)| stores::copy_small::<4>(from, to)),
            16 => places.for_each(|(from, to)| stores::copy_small::<16>(from, to)),
            len => places.for_each(|(from, to)| stores::copy_cached(from, to, len as usize)),
        }
    }
}
