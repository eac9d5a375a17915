//! A copy that an engine has taken on, and that it may run in several pieces.

use std::sync::Arc;

use disagg_core::Result;
use parking_lot::Mutex;

use crate::{Copied, CopyJob, Device};

/// Called once, on any thread, when a copy has ended.
pub(crate) type Done = Box<dyn FnOnce(Result<Copied>) + Send>;

/// Each piece holds one of these, whether it waits or runs.
pub(crate) struct Task {
    pub job: CopyJob,
    /// The start of each region of both ends, as the engine's device addresses them.
    pub bases: [Vec<u64>; 2],
    outcome: Mutex<Result<Copied>>,
    done: Mutex<Done>,
}

impl Task {
    /// `None` if `done` has been called already, since the job is empty or out of the device's reach.
    pub fn new(job: CopyJob, device: Device, done: Done) -> Option<Arc<Self>> {
        match job.bases(device) {
            Ok(bases) if !job.range.is_empty() => Some(Arc::new(Self {
                job,
                bases,
                outcome: Mutex::new(Ok(Copied::All)),
                done: Mutex::new(done),
            })),
            bases => {
                done(bases.map(|_| Copied::All));
                None
            }
        }
    }

    /// Ends one piece. The last of them reports, so the caller must hold no lock that `done` could want.
    pub fn end_piece(self: Arc<Self>, result: Result<Copied>) {
        if result != Ok(Copied::All) {
            let mut outcome = self.outcome.lock();
            if outcome.is_ok() {
                *outcome = result;
            }
        }
        if let Some(Self { job, outcome, done, .. }) = Arc::into_inner(self) {
            // The job goes first, so that `done` can choose where its memory is freed.
            drop(job);
            done.into_inner()(outcome.into_inner());
        }
    }
}
