//! The task that owns a worker: it starts the puts that it is given, polls, and winds the worker down.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use disagg_core::{Error, Latch, Result, error};
use disagg_memory::Device;
use disagg_transport::native::{Next, Progress};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::memory::{Operation, Registration};
use crate::requests::Request;
use crate::worker::{Verb, Worker};

/// Bounds the time for which one step keeps a thread.
const STARTS_PER_STEP: usize = 32;
/// How long a closing worker gives its operations to end, before it aborts them and again afterwards.
const GRACE: Duration = Duration::from_secs(1);
/// A worker that cannot sleep on its events polls ever more slowly, between these intervals.
const NAP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));
/// How long it polls after its last work, and before it naps while a GPU or a card copies.
const SPIN: Duration = Duration::from_micros(100);
const SPIN_FOR_HARDWARE: Duration = Duration::from_millis(10);

/// A handle on the task. Dropping it closes the worker.
pub struct Engine {
    /// Bounded by the ring's slots and by two batches for each open slice.
    batches: mpsc::UnboundedSender<Batch>,
    progress: Progress,
    shared: Arc<Shared>,
    scratch: Option<Arc<Registration>>,
}

#[derive(Default)]
struct Shared {
    closing: Latch,
    ended: Latch,
    /// Why it closed. Shared apart, so that a batch's future does not hold what is kept.
    reason: Arc<OnceLock<Error>>,
    kept: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

/// Operations and the flush behind them.
struct Batch {
    verb: Verb,
    waiting: VecDeque<Operation>,
    started: VecDeque<Request>,
    flushed: bool,
    /// At most one, which starts when the flush has ended.
    read_back: VecDeque<Operation>,
    description: String,
    done: oneshot::Sender<String>,
}

impl Engine {
    /// `copies` says that only its polling reads our memory: no card and no GPU does so behind its back.
    pub fn start(worker: Worker, device: Device, copies: bool) -> Result<Self> {
        let (batches, inbox) = mpsc::unbounded_channel();
        let progress = Progress::default();
        let shared = Arc::default();
        let events = worker.events().try_clone_to_owned();
        let events = events.map_err(|cause| error!(Exhausted, "cannot watch a UCX worker: {cause}"))?;
        let state = State {
            worker,
            device,
            copies,
            inbox,
            batches: VecDeque::new(),
            last_work: Instant::now(),
            closed: None,
            shared: Arc::clone(&shared),
        };
        let mut task = Task(Some(state));
        let step = move || task.0.as_mut().map_or(Next::Stop, State::step);
        progress.start(Some(std::os::fd::AsFd::as_fd(&events)), step)?;
        Ok(Self { batches, progress, shared, scratch: None })
    }

    /// Ends each batch of puts with a read of its last bytes into `scratch`. A card acknowledges a put before the
    /// memory has it, and our notice takes another way, but a read does not pass earlier writes.
    pub fn read_back_into(&mut self, scratch: Arc<Registration>) {
        self.scratch = Some(scratch);
    }

    /// Starts at once, and goes on if the future is dropped. That resolves when the bytes are visible at the
    /// peer or, with an error, when ours are no longer read. For a trial it gives UCX's description.
    /// The first error closes the engine, and is that of every later batch too.
    pub fn submit(
        &self,
        verb: Verb,
        operations: Vec<Operation>,
    ) -> impl Future<Output = Result<String>> + use<> {
        let (done, outcome) = oneshot::channel();
        let (started, flushed, description) = Default::default();
        let last = operations.last().filter(|_| verb == Verb::Put).zip(self.scratch.as_ref());
        let read_back = last.map(|(put, scratch)| put.read_back(scratch)).into_iter().collect();
        let _ = self.batches.send(Batch {
            verb,
            waiting: operations.into(),
            started,
            flushed,
            read_back,
            description,
            done,
        });
        self.progress.wake();
        let reason = self.shared.reason.clone();
        async move { outcome.await.map_err(|_| reason.get().cloned().unwrap_or_else(closed)) }
    }

    /// Keeps `value` for as long as the worker.
    pub fn keep(&self, value: Arc<dyn Any + Send + Sync>) {
        self.shared.kept.lock().push(value);
    }

    pub fn close(&self) {
        self.shared.closing.set();
        self.progress.wake();
    }

    /// Resolves once the worker is destroyed, and nothing that it began still runs.
    pub async fn ended(&self) {
        self.shared.ended.wait().await;
    }

    /// The same, and says why it closed.
    pub async fn failure(&self) -> Error {
        self.ended().await;
        self.shared.reason.get().cloned().unwrap_or_else(closed)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}

struct State {
    worker: Worker,
    device: Device,
    copies: bool,
    inbox: mpsc::UnboundedReceiver<Batch>,
    batches: VecDeque<Batch>,
    last_work: Instant,
    /// Since when.
    closed: Option<Instant>,
    shared: Arc<Shared>,
}

impl State {
    fn step(&mut self) -> Next {
        let current = self.device.enter();
        if self.closed.is_none() {
            match current.as_ref().map_err(Error::clone).and_then(|_| self.work()) {
                Ok(worked) => return self.pace(worked),
                Err(error) => _ = self.shared.reason.set(error),
            }
            self.closed = Some(Instant::now());
        }
        self.wind_down()
    }

    fn work(&mut self) -> Result<bool> {
        if self.shared.closing.is_set() {
            return Err(closed());
        }
        self.batches.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()));
        let mut worked = self.start_operations()? | self.worker.progress();
        self.worker.check_peer()?;
        for batch in self.batches.iter_mut().take_while(|batch| batch.flushed || !batch.started.is_empty()) {
            while let Some(&request) = batch.started.front()
                && self.worker.requests.has_ended(request)?
            {
                batch.started.pop_front();
                worked = true;
            }
        }
        let is_done =
            |batch: &mut Batch| batch.flushed && batch.started.is_empty() && batch.read_back.is_empty();
        while let Some(batch) = self.batches.pop_front_if(is_done) {
            let _ = batch.done.send(batch.description);
        }
        Ok(worked)
    }

    fn start_operations(&mut self) -> Result<bool> {
        let mut starts = 0;
        for batch in &mut self.batches {
            while !batch.flushed {
                if starts == STARTS_PER_STEP || !self.worker.has_room(batch.verb) {
                    return Ok(starts > 0);
                }
                batch.flushed = batch.waiting.is_empty();
                let request = match batch.flushed {
                    true => self.worker.flush()?,
                    false => self.worker.start(batch.verb, &mut batch.waiting)?,
                };
                if let (Verb::TrialPut | Verb::TrialGet, false, Some(request)) =
                    (batch.verb, batch.flushed, request)
                {
                    batch.description = self.worker.requests.describe(request);
                }
                batch.started.extend(request);
                starts += 1;
            }
            if batch.started.is_empty() && !batch.read_back.is_empty() {
                if starts == STARTS_PER_STEP || !self.worker.has_room(Verb::Get) {
                    break;
                }
                batch.started.extend(self.worker.start(Verb::Get, &mut batch.read_back)?);
                starts += 1;
            }
        }
        Ok(starts > 0)
    }

    fn pace(&mut self, worked: bool) -> Next {
        if worked {
            self.last_work = Instant::now();
            return Next::Again;
        }
        let quiet = self.last_work.elapsed();
        if quiet < SPIN {
            return Next::Spin;
        }
        // No event says that a full queue in shared memory has room again. One for a GPU's copy would come late,
        // from a thread that the driver starts for it and never ends.
        let armed = (self.copies || !self.worker.requests.use_our_memory()) && self.worker.arm();
        match (armed, self.batches.is_empty()) {
            (true, true) => Next::Sleep(None),
            (false, _) if quiet < if self.copies { NAP.0 } else { SPIN_FOR_HARDWARE } => Next::Spin,
            _ => Next::Sleep(Some((quiet / 8).clamp(NAP.0, NAP.1))),
        }
    }

    /// A GPU's copy cannot be aborted, but needs nothing of the peer, so it is first given time to end. A timer
    /// decides only where destroying the worker is proof enough.
    fn wind_down(&mut self) -> Next {
        let waited = self.closed.map_or(Duration::ZERO, |since| since.elapsed());
        if self.worker.requests.count() > 0 {
            self.worker.progress();
            self.worker.requests.reap();
        }
        if self.copies || waited > GRACE || !self.worker.requests.use_our_memory() {
            self.worker.abort();
        }
        let may_give_up = waited > 2 * GRACE && (self.copies || !self.worker.requests.use_our_memory());
        match self.worker.requests.count() {
            0 => Next::Stop,
            _ if may_give_up => Next::Stop,
            _ if waited < NAP.0 => Next::Spin,
            _ => Next::Sleep(Some((waited / 8).clamp(NAP.0, NAP.1))),
        }
    }
}

/// Reports the end, in the right order, also when the runtime drops the task early.
struct Task(Option<State>);

impl Drop for Task {
    fn drop(&mut self) {
        let Some(mut state) = self.0.take() else { return };
        let start = Instant::now();
        state.shared.closing.set();
        while state.step() != Next::Stop {
            if start.elapsed() > 3 * GRACE {
                // Our memory may still be read, so it is kept, and nobody hears otherwise.
                return std::mem::forget(state);
            }
            std::thread::sleep(NAP.0);
        }
        let State { worker, batches, shared, .. } = state;
        drop(worker);
        shared.ended.set();
        // Their futures now end, with the reason.
        drop(batches);
    }
}

fn closed() -> Error {
    error!(PeerLost, "the UCX link is closed")
}
