//! A process crashes if NCCL's exit handlers run during an abort, so its exit waits for ours.

use std::sync::Once;
use std::time::Duration;

use parking_lot::RwLock;

/// An abort took 1.1 s with NCCL 2.28, whose threads look for it twice a second.
const WAIT: Duration = Duration::from_secs(3);

/// Read during an abort, and written for good as the process exits.
static PROCESS: RwLock<()> = RwLock::new(());

/// Call it once NCCL has registered its own handlers, so that ours runs first.
pub fn register() {
    extern "C" fn wait() {
        std::mem::forget(PROCESS.try_write_for(WAIT));
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler takes nothing, and does not unwind.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(wait) });
}

/// Holds the exit back while the guard lives. If the exit has begun, it never returns.
pub fn delay() -> impl Sized {
    PROCESS.read()
}
