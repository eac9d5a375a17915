//! The GPU's copy engine: jobs take turns on a few streams, and one thread polls for their ends.

use std::collections::VecDeque;
use std::sync::Arc;

use disagg_core::Result;
use parking_lot::{Condvar, Mutex};

use super::lane::{Lane, SHORT_BYTES};
use crate::copy::Done;
use crate::process::spawn;
use crate::{Copied, CopyJob};

/// Launches in flight, and their streams' priority: for short jobs, and for long ones. Each has a stream of its
/// own, so that they overlap, and a short job's blocks overtake those that a long one has yet to start.
const CLASSES: [(u64, i32); 2] = [(8, -1), (4, 0)];

pub(crate) struct Engine(Arc<Shared>);

struct Shared {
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

impl State {
    /// A lane that is not idle is in `launched`, unless a thread is looking at it.
    fn is_idle(&self) -> bool {
        self.classes.iter().all(|class| class.idle.len() == class.lanes)
    }
}

struct Class {
    lanes: usize,
    idle: Vec<Lane>,
    waiting: VecDeque<Task>,
}

struct Task {
    job: CopyJob,
    /// Where the next launch starts.
    next: u64,
    done: Done,
}

impl Task {
    /// The job goes first, so that `done` can choose where its memory is freed.
    fn end(self, result: Result<Copied>) {
        drop(self.job);
        (self.done)(result);
    }
}

impl Engine {
    pub fn new(ordinal: u32, max_sms: Option<u32>) -> Result<Self> {
        // Launches that overlapped would each take the whole cap.
        let classes = if max_sms.is_some() { &[(1, 0)] } else { &CLASSES[..] };
        let class = |(class, &(count, priority))| {
            let idle = Lane::several(ordinal, count, priority, class)?;
            Ok(Class { lanes: idle.len(), idle, waiting: VecDeque::new() })
        };
        let state = State {
            classes: classes.iter().enumerate().map(class).collect::<Result<_>>()?,
            ..State::default()
        };
        let shared = Arc::new(Shared { max_sms, state: Mutex::new(state), wake: Condvar::new() });
        let engine = Self(shared.clone());
        spawn("disagg-gpu", move || shared.watch())?;
        Ok(engine)
    }

    /// Launches from the calling thread, and then wakes the polling thread.
    pub fn submit(&self, job: CopyJob, done: Done) {
        let is_long = job.range.end - job.range.start > SHORT_BYTES && self.0.max_sms.is_none();
        let (task, mut state) = (Task { next: job.range.start, job, done }, self.0.state.lock());
        let class = &mut state.classes[usize::from(is_long)];
        let Some(lane) = class.idle.pop() else { return class.waiting.push_back(task) };
        drop(state);
        self.0.run(lane, Some(task));
        self.0.wake.notify_one();
    }

    pub fn poll(&self) {
        self.0.poll();
    }

    pub fn close(&self) {
        self.0.state.lock().closed = true;
        self.0.wake.notify_one();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    /// Launches the next task on the lane, or lets the lane rest. A `task` with more to do waits for its turn.
    fn run(&self, lane: Lane, mut task: Option<Task>) {
        loop {
            let mut state = self.state.lock();
            let Class { idle, waiting, .. } = &mut state.classes[lane.class];
            waiting.extend(task.take_if(|task| task.next < task.job.range.end));
            let Some(current) = task.take().or_else(|| waiting.pop_front()) else {
                return idle.push(lane);
            };
            drop(state);
            let result = match current.next {
                next if next == current.job.range.end => Ok(Copied::All),
                _ if current.job.halt.is_set() => Ok(Copied::Halted),
                _ => match lane.launch(&current.job, current.next, self.max_sms) {
                    Ok(next) => return self.note_launched(lane, Task { next, ..current }),
                    Err(error) => Err(error),
                },
            };
            current.end(result);
        }
    }

    /// Spins while a kernel runs, and sleeps otherwise.
    fn watch(&self) {
        loop {
            let mut state = self.state.lock();
            self.wake.wait_while(&mut state, |state| state.is_idle() && !state.closed);
            if state.is_idle() {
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
        match lane.has_ended() {
            Ok(false) => self.note_launched(lane, task),
            Ok(true) => self.run(lane, Some(task)),
            // Such an error has ended every kernel of the context.
            Err(error) => {
                task.end(Err(error));
                self.run(lane, None);
            }
        }
    }

    fn note_launched(&self, lane: Lane, task: Task) {
        self.state.lock().launched.push_back((lane, task));
    }
}
