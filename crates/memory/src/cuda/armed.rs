//! The jobs that were submitted ahead of their triggers.
//!
//! Those of one event at a time are queued behind it on a stream of their own, so that the GPU starts them without the
//! host. The others are held until their triggers have fired. So an event that never fires delays no other job.

use std::sync::Arc;

use disagg_core::{Halt, Result};
use parking_lot::Mutex;

use super::CudaEvent;
use super::batch::{MAX_PIECES, sms_for};
use super::context::Gpu;
use super::gate::Gate;
use super::launcher::{Arming, EndedPiece, Launcher};
use super::traffic::Traffic;
use crate::task::Task;
use crate::{Copied, Device, Polled};

/// The launcher comes first, so that its stream has ended before the gate is freed.
pub(super) struct ArmedStream {
    launcher: Launcher,
    gate: Gate,
    gpu: &'static Gpu,
    /// The launch that the GPU has yet to reach.
    pending: Option<Pending>,
    /// After a failed launch, the stream may be waiting for an event that no later job should wait for.
    has_failed: bool,
}

struct Pending {
    number: u64,
    /// Those of its jobs. There are none once it has been called off.
    halts: Vec<Halt>,
}

/// A job that waits for its trigger on the host.
pub(super) struct Held {
    pub task: Arc<Task>,
    may_be_armed: bool,
}

impl Held {
    pub fn new(task: Arc<Task>) -> Self {
        // The armed stream overtakes long copies, as only a short or an urgent job may.
        let is_short = Traffic::of(&task.job) == Traffic::Short;
        Self { may_be_armed: is_short && task.job.bytes() <= Traffic::Short.room().bytes, task }
    }

    pub fn has_fired(&self) -> bool {
        self.task.job.trigger.as_ref().is_none_or(|trigger| trigger.fired.is_set())
    }

    fn event(&self) -> Option<&CudaEvent> {
        let trigger = self.task.job.trigger.as_ref().filter(|_| self.may_be_armed)?;
        trigger.signal.stream_event()?.downcast_ref()
    }
}

impl ArmedStream {
    pub fn new(ordinal: u32) -> Result<Self> {
        Ok(Self {
            launcher: Launcher::new(ordinal, Traffic::Short)?,
            gate: Gate::new(Device::Cuda(ordinal))?,
            gpu: Gpu::get(ordinal)?,
            pending: None,
            has_failed: false,
        })
    }

    /// Adds the pieces that have ended to `ended`, and arms some of `held` if it can. The GPU must be current.
    pub fn advance(&mut self, held: &mut Vec<Held>, ended: &mut Vec<EndedPiece>) -> Polled {
        self.pending.take_if(|pending| self.gate.is_reached(pending.number));
        if let Some(Pending { number, halts }) = &mut self.pending {
            if halts.iter().any(Halt::is_set) {
                halts.clear();
                // Even a late call may have closed the gate, so the launch's other jobs start afresh.
                let is_in_time = self.gate.call_off(*number);
                let tasks = self.launcher.take_back();
                if !is_in_time {
                    self.launcher.wait();
                }
                held.extend(tasks.into_iter().map(Held::new));
            }
            return Polled::Waiting;
        }
        let ended_before = ended.len();
        self.launcher.collect(ended);
        if !self.launcher.is_idle() {
            return Polled::Running;
        }
        // Reporting an end is more urgent than arming the next copy.
        if ended.len() == ended_before && !self.has_failed {
            self.arm(held);
        }
        Polled::Waiting
    }

    fn arm(&mut self, held: &mut Vec<Held>) {
        let Some(event) = held.iter().find_map(Held::event).cloned() else { return };
        let tasks = take_one_launch(held, &event);
        let launched = if event.is_pending_on(self.gpu) {
            self.launcher.arm(&tasks, Arming { event: &event, gate: &self.gate })
        } else {
            Ok(None)
        };
        self.has_failed = launched.is_err();
        if let Ok(Some(number)) = launched {
            let halts = tasks.iter().map(|task| task.job.halt.clone()).collect();
            self.pending = Some(Pending { number, halts });
        } else {
            held.extend(tasks.into_iter().map(|task| Held { task, may_be_armed: false }));
        }
    }

    /// Frees it without waiting for an event, behind which a launch that was called off may still be queued.
    pub fn free(self) {
        if self.pending.is_some() || self.has_failed {
            drop(super::outliving_queued_work(self.gpu.ordinal, Mutex::new(self)));
        }
    }
}

/// Takes out the most urgent of the jobs behind `event`, as far as they fit one launch. The others will take their
/// turns once it has fired.
fn take_one_launch(held: &mut Vec<Held>, event: &CudaEvent) -> Vec<Arc<Task>> {
    let is_behind_it = |job: &Held| job.event().is_some_and(|its| its.is_same(event));
    let kind = |job: &Held| (job.task.job.ticket.priority, sms_for(&job.task.job));
    let chosen = held.iter().filter(|job| is_behind_it(job)).map(kind).max();
    let mut room = Traffic::Short.room().bytes;
    let fits = |job: &mut Held| {
        let fits = is_behind_it(job) && Some(kind(job)) == chosen && job.task.job.bytes() <= room;
        if fits {
            room -= job.task.job.bytes();
        }
        fits
    };
    held.extract_if(.., fits).take(MAX_PIECES).map(|job| job.task).collect()
}

/// Takes out the jobs that were halted while they were held.
pub(super) fn take_halted(held: &mut Vec<Held>) -> impl Iterator<Item = EndedPiece> {
    let halted = held.extract_if(.., |job| job.task.job.halt.is_set());
    halted.map(|job| EndedPiece { task: job.task, result: Ok(Copied::Halted) })
}
