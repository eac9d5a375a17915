//! The GPU's copy engine. Jobs wait in a schedule, and the poller launches all that are ready at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use disagg_core::Result;
use disagg_core::schedule::Schedule;
use parking_lot::Mutex;

use super::context::Gpu;
use super::launcher::{EndedPiece, Launcher, Traffic};
use crate::task::{Done, Task};
use crate::{CopyJob, Device, Polled, Poller, Source, Turn};

/// The longest job that overtakes others.
const SHORT_BYTES: u64 = 32 << 20;

pub(crate) struct GpuCopier {
    shared: Arc<Shared>,
    poller: Poller,
}

struct Shared {
    gpu: &'static Gpu,
    queues: Vec<Queue>,
    /// Jobs that have been submitted and have not reported.
    jobs: Arc<AtomicUsize>,
    is_dropped: AtomicBool,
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
        let shared = Arc::new(Shared {
            gpu: Gpu::get(ordinal)?,
            queues,
            jobs: Arc::default(),
            is_dropped: false.into(),
        });
        poller.add(shared.clone());
        Ok(Self { shared, poller: poller.clone() })
    }

    /// It makes no call to the driver, so it never waits for one.
    pub fn submit(&self, job: CopyJob, done: Done) {
        let Shared { gpu, queues, jobs, .. } = &*self.shared;
        let traffic = traffic_of(&job);
        let queue = queues.iter().find(|queue| queue.traffic == traffic).unwrap_or(&queues[0]);
        let ticket = job.ticket;
        let range = job.range.clone();
        let jobs = jobs.clone();
        jobs.fetch_add(1, Ordering::Relaxed);
        let counted_done = Box::new(move |result| {
            done(result);
            jobs.fetch_sub(1, Ordering::Relaxed);
        });
        if let Some(task) = Task::new(job, Device::Cuda(gpu.ordinal), counted_done) {
            queue.waiting.lock().push(ticket, task, range);
            self.poller.wake();
        }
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

fn traffic_of(job: &CopyJob) -> Traffic {
    if job.packed_on_host().is_some() {
        return Traffic::Chunks;
    }
    // The short stream overtakes the long one, so a job's size may decide only among those of the usual priority.
    match job.ticket.priority {
        1.. => Traffic::Short,
        0 if job.range.end - job.range.start <= SHORT_BYTES => Traffic::Short,
        _ => Traffic::Long,
    }
}

impl Source for Shared {
    fn poll(&self, _: Turn) -> Polled {
        let is_dropped = self.is_dropped.load(Ordering::Acquire);
        let polled = self.advance();
        if polled == Polled::Idle && is_dropped { Polled::Ended } else { polled }
    }
}

impl Shared {
    /// Reports the copies that have ended, and launches those that wait.
    fn advance(&self) -> Polled {
        if self.jobs.load(Ordering::Relaxed) == 0 {
            return Polled::Idle;
        }
        let mut ended = Vec::new();
        // If this fails, so do the calls below, and with them the jobs.
        let current = self.gpu.enter();
        for queue in &self.queues {
            for launcher in queue.launchers.lock().iter_mut() {
                launcher.advance(&queue.waiting, &mut ended);
            }
        }
        let polled = if ended.is_empty() { Polled::Running } else { Polled::Worked };
        for EndedPiece { task, result } in ended {
            task.end_piece(result);
        }
        drop(current);
        polled
    }
}
