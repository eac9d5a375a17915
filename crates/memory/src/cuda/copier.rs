//! The GPU's copy engine. Jobs wait in a schedule, and the poller launches all that are ready at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use disagg_core::Result;
use disagg_core::schedule::Schedule;
use parking_lot::Mutex;

use super::armed::{self, ArmedStream, Held};
use super::context::Gpu;
use super::launcher::{EndedPiece, Launcher};
use super::traffic::Traffic;
use super::trial::TrialKernel;
use crate::task::{Done, Task};
use crate::{CopyJob, Device, Polled, Poller, Source, Turn};

pub(crate) struct GpuCopier {
    shared: Arc<Shared>,
    poller: Poller,
}

struct Shared {
    gpu: &'static Gpu,
    queues: Vec<Queue>,
    /// Jobs with a trigger that the poller has not seen yet.
    early: Mutex<Vec<Held>>,
    /// Only the poller takes these two locks. There is no trial under a cap on SMs.
    triggered: Mutex<Triggered>,
    trial: Mutex<Option<TrialKernel>>,
    /// Jobs that have been submitted and have not reported.
    jobs: Arc<AtomicUsize>,
    is_warm_up_due: AtomicBool,
    is_dropped: AtomicBool,
}

struct Triggered {
    held: Vec<Held>,
    /// There is none under a cap on SMs, which a second stream would double.
    stream: Option<ArmedStream>,
}

impl Drop for Triggered {
    fn drop(&mut self) {
        if let Some(stream) = self.stream.take() {
            stream.free();
        }
    }
}

/// The jobs of one kind of traffic, and the streams that run them.
struct Queue {
    traffic: Traffic,
    waiting: Mutex<Schedule<Arc<Task>>>,
    /// Only the poller takes this lock.
    launchers: Mutex<Vec<Launcher>>,
}

impl GpuCopier {
    pub fn new(ordinal: u32, max_sms: Option<u32>, poller: &Poller) -> Result<Self> {
        let kinds = match max_sms {
            Some(sms) => vec![Traffic::Capped(sms)],
            None => vec![Traffic::Short, Traffic::Long, Traffic::Chunks],
        };
        let mut queues = Vec::new();
        for traffic in kinds {
            let launchers =
                (0..traffic.streams()).map(|_| Launcher::new(ordinal, traffic)).collect::<Result<_>>()?;
            queues.push(Queue { traffic, waiting: Mutex::default(), launchers: Mutex::new(launchers) });
        }
        let stream = max_sms.is_none().then(|| ArmedStream::new(ordinal)).transpose()?;
        let shared = Arc::new(Shared {
            gpu: Gpu::get(ordinal)?,
            queues,
            early: Mutex::default(),
            triggered: Mutex::new(Triggered { held: Vec::new(), stream }),
            trial: Mutex::new(max_sms.is_none().then(|| TrialKernel::new(ordinal)).transpose()?),
            jobs: Arc::default(),
            is_warm_up_due: false.into(),
            is_dropped: false.into(),
        });
        poller.add(shared.clone());
        Ok(Self { shared, poller: poller.clone() })
    }

    /// It makes no call to the driver, so it never waits for one.
    pub fn submit(&self, job: CopyJob, done: Done) {
        let jobs = self.shared.jobs.clone();
        jobs.fetch_add(1, Ordering::Relaxed);
        let counted_done = Box::new(move |result| {
            done(result);
            jobs.fetch_sub(1, Ordering::Relaxed);
        });
        let Some(task) = Task::new(job, Device::Cuda(self.shared.gpu.ordinal), counted_done) else { return };
        if task.job.trigger.is_some() {
            self.shared.early.lock().push(Held::new(task));
        } else {
            self.shared.queue(task);
        }
        self.poller.wake();
    }

    /// A poller that sleeps is not woken for it.
    pub fn warm_up(&self) {
        self.shared.is_warm_up_due.store(true, Ordering::Relaxed);
    }

    pub fn launch_early(&self) {
        if self.poller.is_this_thread() {
            self.shared.advance();
        }
    }
}

impl Drop for GpuCopier {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Ordering::Release);
        self.poller.wake();
    }
}

impl Source for Shared {
    fn poll(&self, _: Turn) -> Polled {
        let is_dropped = self.is_dropped.load(Ordering::Acquire);
        let polled = self.advance();
        if polled == Polled::Idle {
            self.warm_up_if_due();
        }
        if polled == Polled::Idle && is_dropped { Polled::Ended } else { polled }
    }
}

impl Shared {
    fn queue(&self, task: Arc<Task>) {
        let traffic = Traffic::of(&task.job);
        let queue = self.queues.iter().find(|queue| queue.traffic == traffic).unwrap_or(&self.queues[0]);
        let ticket = task.job.ticket;
        let range = task.job.range.clone();
        queue.waiting.lock().push(ticket, task, range);
    }

    fn warm_up_if_due(&self) {
        if self.is_warm_up_due.swap(false, Ordering::Relaxed)
            && let Some(trial) = &mut *self.trial.lock()
            && let Ok(_current) = self.gpu.enter()
        {
            trial.warm_up();
        }
    }

    /// Reports the copies that have ended, and launches those that wait.
    fn advance(&self) -> Polled {
        if self.jobs.load(Ordering::Relaxed) == 0 {
            return Polled::Idle;
        }
        // If this fails, so do the driver's calls, and with them the jobs.
        let _current = self.gpu.enter();
        let mut ended = Vec::new();
        let polled = self.advance_streams(&mut ended);
        if ended.is_empty() {
            return polled;
        }
        for EndedPiece { task, result } in ended {
            task.end_piece(result);
        }
        Polled::Worked
    }

    fn advance_streams(&self, ended: &mut Vec<EndedPiece>) -> Polled {
        let Triggered { held, stream } = &mut *self.triggered.lock();
        held.append(&mut self.early.lock());
        ended.extend(armed::take_halted(held));
        for job in held.extract_if(.., |job| job.has_fired()) {
            self.queue(job.task);
        }
        let mut trial = self.trial.lock();
        let mut polled = Polled::Waiting;
        for queue in &self.queues {
            let mut launchers = queue.launchers.lock();
            let mut is_paused = launchers.iter().all(Launcher::is_idle);
            for launcher in launchers.iter_mut() {
                let room = if is_paused { queue.traffic.first_room() } else { queue.traffic.room() };
                launcher.advance(
                    &queue.waiting,
                    room,
                    || trial.as_mut().is_some_and(TrialKernel::finds_gpu_vacant),
                    ended,
                );
                is_paused &= launcher.is_idle();
                if !launcher.is_idle() || !queue.waiting.lock().is_empty() {
                    polled = Polled::Running;
                }
            }
        }
        if let Some(stream) = stream {
            polled = polled.max(stream.advance(held, ended));
        }
        polled
    }
}
