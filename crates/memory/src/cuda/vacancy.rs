//! Finds out whether a kernel of ours would start at once, or wait for the model's.
//!
//! A short request leaves sooner through a gather kernel than by DMA alone, but only on a GPU that has room for it.

use std::time::{Duration, Instant};

use disagg_core::Result;

use super::launcher::Launcher;
use super::traffic::Traffic;

/// An idle H100 answers within 10 µs.
const PATIENCE: Duration = Duration::from_micros(40);
/// About as long as a short request's chunks take to be submitted.
const VALID_FOR: Duration = Duration::from_millis(1);
/// A core's caches stay warm for at least this long.
const WARM_FOR: Duration = Duration::from_millis(10);

/// It has a stream of its own, so that a trial that does wait holds up nothing. The trial is of the real copy kernel,
/// since a smaller one could slip in where that cannot.
pub(super) struct Vacancy {
    launcher: Launcher,
    last_verdict: Option<(Instant, bool)>,
    last_warm_up: Option<Instant>,
}

impl Vacancy {
    pub fn new(ordinal: u32) -> Result<Self> {
        Ok(Self { launcher: Launcher::new(ordinal, Traffic::Short)?, last_verdict: None, last_warm_up: None })
    }

    /// The GPU must be current.
    pub fn is_vacant(&mut self) -> bool {
        if let Some((when, verdict)) = self.last_verdict
            && when.elapsed() < VALID_FOR
        {
            return verdict;
        }
        let verdict = self.launcher.has_announced_all() && self.try_kernel();
        self.last_verdict = Some((Instant::now(), verdict));
        verdict
    }

    /// Launches the trial kernel only to bring the driver's code into this core's caches. The GPU must be current.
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
