//! Launches the copy kernel with nothing to copy. How soon that ends tells whether the GPU is vacant, and making the
//! launch brings the driver's code into the core's caches.
//!
//! Chunks leave sooner through a gather kernel than by DMA alone, but only on a GPU that has room for it.

use std::time::{Duration, Instant};

use disagg_core::Result;

use super::launcher::Launcher;
use super::traffic::Traffic;

/// An idle H100 answers within 10 µs.
const PATIENCE: Duration = Duration::from_micros(40);
/// Shorter than one of a model's large kernels, so that a GPU that becomes busy holds up only the chunks under way.
const VALID_FOR: Duration = Duration::from_millis(1);
/// A core's caches stay warm for at least this long.
const WARM_FOR: Duration = Duration::from_millis(10);

/// It has a stream of its own, so that a trial that does wait holds up nothing. The trial is of the real copy kernel,
/// since a smaller one could slip in where that cannot.
pub(super) struct TrialKernel {
    launcher: Launcher,
    last_verdict: Option<(Instant, bool)>,
    last_warm_up: Option<Instant>,
}

impl TrialKernel {
    pub fn new(ordinal: u32) -> Result<Self> {
        Ok(Self { launcher: Launcher::new(ordinal, Traffic::Short)?, last_verdict: None, last_warm_up: None })
    }

    /// The GPU must be current.
    pub fn finds_gpu_vacant(&mut self) -> bool {
        if let Some((when, verdict)) = self.last_verdict
            && when.elapsed() < VALID_FOR
        {
            return verdict;
        }
        let verdict = self.launcher.has_announced_all() && self.try_kernel();
        self.last_verdict = Some((Instant::now(), verdict));
        verdict
    }

    /// Makes the next real launch quicker. The GPU must be current.
    pub fn warm_up(&mut self) {
        if self.last_warm_up.is_none_or(|when| when.elapsed() > WARM_FOR) && self.launcher.has_announced_all()
        {
            self.last_warm_up = Some(Instant::now());
            // A real launch would meet the same error, and report it.
            let _ = self.launcher.launch_nothing();
        }
    }

    fn try_kernel(&mut self) -> bool {
        if self.launcher.launch_nothing().is_err() {
            return false;
        }
        let start = Instant::now();
        while !self.launcher.has_announced_all() && start.elapsed() < PATIENCE {
            std::hint::spin_loop();
        }
        self.launcher.has_announced_all()
    }
}
