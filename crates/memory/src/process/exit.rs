//! Stops our threads as the process exits, before the C libraries take themselves apart under them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::threads::{self, POLL_INTERVAL, STOP_TIMEOUT};
use super::{Activity, check_not_forked_amid_work};

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Whether the exit has begun. What is still open then must be leaked, since its library may be gone.
pub fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::SeqCst)
}

/// Has an exit stop all [`Threads`](super::Threads) before it runs the handlers that are registered by now.
///
/// Handlers run in reverse order, so call it again whenever a library may have added its own.
pub fn precede_exit_handlers() {
    // SAFETY: the handler takes nothing, and does not unwind.
    unsafe { libc::atexit(stop_everything) };
}

extern "C" fn stop_everything() {
    let is_repeated = IS_EXITING.swap(true, Ordering::SeqCst);
    if is_repeated || check_not_forked_amid_work().is_err() {
        return;
    }
    let deadline = Instant::now() + STOP_TIMEOUT;
    while Activity::any() && Instant::now() < deadline {
        // A transceiver that is just starting may add threads, so all are asked again.
        threads::ask_all_to_stop(deadline);
        std::thread::sleep(POLL_INTERVAL);
    }
}
