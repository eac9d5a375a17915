//! Our share of the engine's process: the threads that we start, and what a `fork` or an exit means for them.

mod exit;
mod fork;
mod threads;

use std::sync::atomic::{AtomicUsize, Ordering};

use disagg_core::{Result, ensure};

pub use exit::{is_exiting, precede_exit_handlers};
pub use fork::{OwningProcess, check_not_forked_amid_work};
pub use threads::{Threads, no_thread, spawn};

static ACTIVITIES: AtomicUsize = AtomicUsize::new(0);

/// Stands for work of ours that may hold a lock or be inside a C library: a thread, or a transceiver's start.
///
/// While there is any, an exit waits for it, and a forked child is refused.
#[derive(Debug)]
pub struct Activity(());

impl Activity {
    /// Begins work that the engine has asked for.
    ///
    /// # Errors
    /// If this process is exiting, or was forked amid such work.
    pub fn begin() -> Result<Self> {
        check_not_forked_amid_work()?;
        // It is counted first, so that either the exit sees it or it sees the exit.
        let activity = Self::new();
        ensure!(!is_exiting(), Shutdown, "the process is exiting");
        Ok(activity)
    }

    fn new() -> Self {
        fork::watch();
        ACTIVITIES.fetch_add(1, Ordering::SeqCst);
        Self(())
    }

    fn any() -> bool {
        ACTIVITIES.load(Ordering::SeqCst) > 0
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        ACTIVITIES.fetch_sub(1, Ordering::SeqCst);
    }
}
