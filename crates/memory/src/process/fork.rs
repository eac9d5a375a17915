//! What a forked child may do.
//!
//! A child has the parent's memory, but none of its other threads. The locks that those held stay locked. Worse,
//! `parking_lot` lists each sleeping thread in a global table, by a pointer into that thread's stack, and the C
//! library gives those stacks to the child's new threads: their first wait corrupts memory. So a child that was
//! forked while we had threads starts none, and takes none of our locks.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use disagg_core::{Result, ensure};

use super::Activity;

const ADVICE: &str = "fork before the first transceiver starts or after the last has shut down, or start a new \
                      program instead (in Python, multiprocessing's \"spawn\")";

/// How many forks lie between the program's first process and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);
static FORKED_AMID_WORK: AtomicBool = AtomicBool::new(false);

/// The process in which something was made. Asking costs no system call.
#[derive(Clone, Copy, Debug)]
pub struct OwningProcess(u32);

impl Default for OwningProcess {
    fn default() -> Self {
        Self::current()
    }
}

impl OwningProcess {
    /// This process.
    pub fn current() -> Self {
        watch();
        Self(DEPTH.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked descendant of that one.
    pub fn is_inherited(self) -> bool {
        self.0 != DEPTH.load(Ordering::Relaxed)
    }

    /// # Errors
    /// If it [is inherited](Self::is_inherited).
    pub fn check(self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            Invalid,
            "a transceiver and its sessions work only in the process that started it, and this is a forked child; \
             to start one in a child, {ADVICE}"
        );
        Ok(())
    }
}

/// # Errors
/// If this process, or an ancestor, was forked during an [`Activity`].
pub fn check_not_forked_amid_work() -> Result<()> {
    ensure!(
        !FORKED_AMID_WORK.load(Ordering::Relaxed),
        Invalid,
        "this process was forked while a transceiver was running, so it cannot use disagg; {ADVICE}"
    );
    Ok(())
}

pub(super) fn watch() {
    extern "C" fn in_child() {
        DEPTH.fetch_add(1, Ordering::Relaxed);
        FORKED_AMID_WORK.fetch_or(Activity::any(), Ordering::Relaxed);
    }
    // A `Once` would hang a child that is forked in the middle of it, and a second handler does no harm.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler touches only atomics.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_WATCHING.store(true, Ordering::Release);
    }
}
