//! The task that owns a worker: it starts the puts that it is given, polls, and winds the worker down.
//!
//! Work comes in batches. A batch starts its operations, then a flush, and then perhaps a read-back. It is done when
//! all of those have ended. After a close or the first error, the task waits until no operation reads our memory,
//! destroys the worker, and only then fails the batches that are left.

use std::any::Any;
use std::collections::VecDeque;
use std::mem::take;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use disagg_core::{Error, Latch, Result, error};
use disagg_memory::Device;
use disagg_transport::native::{Mover, Next, Progress};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::domain::Domain;
use crate::emulation;
use crate::memory::{Operation, Registration};
use crate::requests::Request;
use crate::worker::{Verb, Worker};

/// Bounds the time for which one step keeps a thread.
const STARTS_PER_STEP: usize = 32;
/// Each poll of a card takes at most one completion, and every put has one.
const CARD_POLLS_PER_STEP: usize = 64;
/// How long datagrams may still have to be acknowledged, or sent again.
const LINGER: Duration = Duration::from_secs(2);
/// How long a closing worker gives its operations to end, before it aborts them and again afterwards.
const GRACE: Duration = Duration::from_secs(1);
/// A worker that cannot sleep on its events polls ever more slowly, between these intervals.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(100);
/// How long the poller goes on polling a card after its last work.
const SPIN: Duration = Duration::from_micros(100);
/// How long it polls before it naps, while a GPU or a card copies.
const SPIN_FOR_HARDWARE: Duration = Duration::from_millis(10);

/// A handle on the task. Dropping it closes the worker.
pub struct WorkerTask {
    /// Bounded by the bytes of the ring, and of two writes for each open slice.
    batches: mpsc::UnboundedSender<Batch>,
    progress: Progress,
    shared: Arc<Shared>,
    /// Where read-backs go, if there are any.
    scratch: Option<Arc<Registration>>,
}

#[derive(Default)]
struct Shared {
    closing: Latch,
    /// Set once the worker is destroyed. A receiver's fence relies on it.
    ended: Latch,
    /// Why it closed. It has an `Arc` of its own, so that a batch's future does not keep `kept` alive.
    reason: Arc<OnceLock<Error>>,
    kept: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

/// Operations and the flush behind them.
struct Batch {
    verb: Verb,
    waiting: VecDeque<Operation>,
    started: VecDeque<Request>,
    /// Whether the flush has been started.
    flushed: bool,
    /// At most one, which starts when the flush has ended.
    read_back: VecDeque<Operation>,
    description: String,
    done: oneshot::Sender<String>,
}

impl Batch {
    fn is_done(&self) -> bool {
        self.flushed && self.started.is_empty() && self.read_back.is_empty()
    }
}

impl WorkerTask {
    /// `copies` says that the worker copies the bytes itself as it is polled, so that no card or GPU reads our memory
    /// between polls.
    pub fn start(worker: Worker, domain: &Domain, copies: bool) -> Result<Self> {
        let (batches, inbox) = mpsc::unbounded_channel();
        let progress = Progress::default();
        let shared = Arc::default();
        let events = worker.events().try_clone_to_owned();
        let events = events.map_err(|cause| error!(Exhausted, "cannot watch a UCX worker: {cause}"))?;
        let state = State {
            worker,
            device: domain.scope.device,
            copies,
            lingers: domain.carries_by_datagrams(),
            inbox,
            batches: VecDeque::new(),
            last_work: Instant::now(),
            closed: None,
            shared: Arc::clone(&shared),
        };
        let mut guard = EndGuard(Some(state));
        let step = move || guard.0.as_mut().map_or(Next::Stop, State::step);
        let mover = if copies { Mover::Processor } else { Mover::Hardware };
        progress.start(Some(std::os::fd::AsFd::as_fd(&events)), mover, step)?;
        Ok(Self { batches, progress, shared, scratch: None })
    }

    /// Ends each batch of puts with a read of its last bytes into `scratch`. A card acknowledges a put before the
    /// memory has it, and our notice takes another way, but a read does not pass earlier writes.
    pub fn read_back_into(&mut self, scratch: Arc<Registration>) {
        self.scratch = Some(scratch);
    }

    /// Starts the operations at once. They go on even if the future is dropped.
    ///
    /// The future succeeds when the bytes are visible at the peer, and for a trial gives UCX's description of it.
    /// It fails only once our memory is no longer read.
    /// The first error closes the task, and is that of every later batch too.
    pub fn submit(
        &self,
        verb: Verb,
        operations: Vec<Operation>,
    ) -> impl Future<Output = Result<String>> + use<> {
        let mut operations = VecDeque::from(operations);
        // Batches end in their order, so the last one's end is that of all.
        let outcome = loop {
            let batch = if verb == Verb::EmulatedPut {
                emulation::take_batch(&mut operations)
            } else {
                take(&mut operations)
            };
            let outcome = self.queue(verb, batch);
            if operations.is_empty() {
                break outcome;
            }
        };
        self.progress.wake();
        let reason = self.shared.reason.clone();
        async move { outcome.await.map_err(|_| reason.get().cloned().unwrap_or_else(closed)) }
    }

    fn queue(&self, verb: Verb, operations: VecDeque<Operation>) -> oneshot::Receiver<String> {
        let (done, outcome) = oneshot::channel();
        let mut read_back = VecDeque::new();
        if verb == Verb::Put
            && let Some(last) = operations.back()
            && let Some(scratch) = &self.scratch
        {
            read_back.push_back(last.read_back(scratch));
        }
        // If the task has ended, this drops `done`, and the future gives the reason.
        let _ = self.batches.send(Batch {
            verb,
            waiting: operations,
            started: VecDeque::new(),
            flushed: false,
            read_back,
            description: String::new(),
            done,
        });
        outcome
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

    /// Waits until it has [ended](Self::ended), and says why it closed.
    pub async fn failure(&self) -> Error {
        self.ended().await;
        self.shared.reason.get().cloned().unwrap_or_else(closed)
    }
}

impl Drop for WorkerTask {
    fn drop(&mut self) {
        self.close();
    }
}

struct State {
    worker: Worker,
    device: Device,
    copies: bool,
    /// Whether it must go on being polled for a while after its last work.
    lingers: bool,
    inbox: mpsc::UnboundedReceiver<Batch>,
    batches: VecDeque<Batch>,
    last_work: Instant,
    /// When it began to close.
    closed: Option<Instant>,
    shared: Arc<Shared>,
}

impl State {
    fn step(&mut self) -> Next {
        let current = self.device.enter();
        if self.closed.is_none() {
            let outcome = match &current {
                Ok(_) => self.work(),
                Err(error) => Err(error.clone()),
            };
            match outcome {
                Ok(worked) => return self.pace(worked),
                Err(error) => _ = self.shared.reason.set(error),
            }
            self.closed = Some(Instant::now());
        }
        self.wind_down()
    }

    /// Starts what it can, polls, and answers the batches that are done. Returns whether it found work.
    fn work(&mut self) -> Result<bool> {
        if self.shared.closing.is_set() {
            return Err(closed());
        }
        while let Ok(batch) = self.inbox.try_recv() {
            self.batches.push_back(batch);
        }
        let mut worked = self.start_operations()?;
        let polls = if self.copies { 1 } else { CARD_POLLS_PER_STEP };
        worked |= (0..polls).take_while(|_| self.worker.progress()).count() > 0;
        self.worker.check_peer()?;
        for batch in self.batches.iter_mut().take_while(|batch| batch.flushed || !batch.started.is_empty()) {
            while let Some(&request) = batch.started.front()
                && self.worker.requests.has_ended(request)?
            {
                batch.started.pop_front();
                worked = true;
            }
        }
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.is_done()) {
            let _ = batch.done.send(batch.description);
            // The next may have waited for it.
            worked = true;
        }
        Ok(worked)
    }

    fn start_operations(&mut self) -> Result<bool> {
        let mut starts = 0;
        for (earlier, batch) in self.batches.iter_mut().enumerate() {
            if batch.verb == Verb::EmulatedPut && earlier >= emulation::BATCHES_UNDER_WAY {
                break;
            }
            while !batch.flushed {
                if starts == STARTS_PER_STEP || !self.worker.has_room(batch.verb) {
                    return Ok(starts > 0);
                }
                batch.flushed = batch.waiting.is_empty();
                let request = if batch.flushed {
                    self.worker.flush()?
                } else {
                    self.worker.start(batch.verb, &mut batch.waiting)?
                };
                if batch.verb.is_trial()
                    && !batch.flushed
                    && let Some(request) = request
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

    /// Decides when to take the next step.
    fn pace(&mut self, worked: bool) -> Next {
        if worked {
            self.last_work = Instant::now();
            return Next::Again;
        }
        let quiet = self.last_work.elapsed();
        // Only the rank's poller spins, and a worker that copies never runs there.
        if !self.copies && quiet < SPIN {
            return Next::Spin;
        }
        // Do not wait for the event of a GPU's copy: it would come late, from a thread that the driver starts for it
        // and never ends.
        let armed = !self.hardware_may_use_our_memory() && self.worker.arm();
        // With a batch open it only naps, since no event says that a full queue in shared memory has room again.
        if armed && self.batches.is_empty() && !(self.lingers && quiet < LINGER) {
            self.worker.forget_replaced_keys();
            return Next::Sleep(None);
        }
        if armed {
            nap(quiet)
        } else if self.copies && quiet < SHORTEST_NAP {
            // UCX refuses to arm a worker that has events to take.
            Next::Again
        } else if !self.copies && quiet < SPIN_FOR_HARDWARE {
            Next::Spin
        } else {
            nap(quiet)
        }
    }

    fn hardware_may_use_our_memory(&self) -> bool {
        !self.copies && self.worker.requests.use_our_memory()
    }

    /// One step of closing. It stops once the worker may be destroyed.
    fn wind_down(&mut self) -> Next {
        let waited = self.closed.map_or(Duration::ZERO, |since| since.elapsed());
        if self.worker.requests.count() > 0 {
            self.worker.progress();
            self.worker.requests.reap();
        }
        // A GPU's copy cannot be aborted, but needs nothing of the peer, so it is first given time to end.
        if waited > GRACE || !self.hardware_may_use_our_memory() {
            self.worker.abort();
        }
        // Giving up on a timer is safe only where destroying the worker stops all use of our memory.
        let may_give_up = waited > 2 * GRACE && !self.hardware_may_use_our_memory();
        if self.worker.requests.count() == 0 || may_give_up {
            Next::Stop
        } else if waited < SHORTEST_NAP {
            Next::Spin
        } else {
            nap(waited)
        }
    }
}

/// A sleep that grows with the time already `waited`.
fn nap(waited: Duration) -> Next {
    Next::Sleep(Some((waited / 8).clamp(SHORTEST_NAP, LONGEST_NAP)))
}

/// Destroys the worker and then reports the end, even if the runtime drops the task early.
struct EndGuard(Option<State>);

impl Drop for EndGuard {
    fn drop(&mut self) {
        let Some(mut state) = self.0.take() else { return };
        let start = Instant::now();
        state.shared.closing.set();
        while state.step() != Next::Stop {
            if start.elapsed() > 3 * GRACE {
                // Our memory may still be read, so it is leaked, and the end is never reported.
                return std::mem::forget(state);
            }
            std::thread::sleep(SHORTEST_NAP);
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
