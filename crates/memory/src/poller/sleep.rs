//! How a poller goes to sleep without missing work, and how whoever brings work knows to wake it.
//!
//! The poller sets a flag and then looks for work once more. The other side publishes its work and then looks at the
//! flag. With a fence in the middle of each, at least one of them sees the other. `tests/sleep.rs` models this.

use super::atomic::{AtomicU64, Ordering, fence};

/// Blocks, unless a last look finds work. `set_sleeping` must [set](set_flag) the flag of every source of work.
///
/// A source that another thread is busy with counts as work, since that thread may have looked too early. And only
/// the poller may take what `block` waits for: a flag stays cleared until it has woken.
pub fn unless_work(set_sleeping: impl Fn(bool), finds_work: impl FnOnce() -> bool, block: impl FnOnce()) {
    set_sleeping(true);
    fence(Ordering::SeqCst);
    if !finds_work() {
        block();
    }
    set_sleeping(false);
}

pub fn set_flag(flag: &AtomicU64, sleeps: bool) {
    // A store would do, but loom does not order one against the swap below.
    flag.swap(sleeps.into(), Ordering::Relaxed);
}

/// Whether the caller, who has just published work, must wake the poller. One caller is told so for each sleep.
pub fn must_wake(flag: &AtomicU64) -> bool {
    fence(Ordering::SeqCst);
    flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0
}
