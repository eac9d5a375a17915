//! Keeps the engine's signal handlers, which C libraries replace with their own as they start.

use std::ffi::{CStr, OsStr, c_int};
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

/// The name prefixes of the files that come with UCX, libfabric and NCCL and that catch signals. We go by name, and
/// not by what was loaded during our call, since the engine's other threads load files too.
const LIBRARIES: [&str; 5] = ["libucs", "libfabric", "libinfinipath", "libpsm", "libnccl"];
const WATCH_INTERVAL: Duration = Duration::from_micros(200);

/// Allows one call at a time. Two at once could each mistake the other's library's handlers for the engine's.
static TURN: Mutex<()> = Mutex::new(());

/// Runs `start`, and then undoes what UCX, libfabric or NCCL did meanwhile to the signal handlers and to this
/// thread's signal stack. A handler that the engine installs meanwhile stays.
pub fn keeping_signal_handlers<T>(start: impl FnOnce() -> T) -> T {
    keeping_signal_handlers_from(None, start)
}

/// Like [`keeping_signal_handlers`], but also undoes the handlers of `file`, whatever its name.
pub(super) fn keeping_signal_handlers_from<T>(file: Option<&Path>, start: impl FnOnce() -> T) -> T {
    let _turn = TURN.lock();
    let stack = signal_stack();
    let mut history = History::begin();
    let output = history.follow(start);
    history.restore(|handler| is_in_library(handler, file));
    if signal_stack().ss_sp != stack.ss_sp {
        // SAFETY: it is this thread's earlier stack, whose owner has had no chance to free it.
        unsafe { libc::sigaltstack(&stack, null_mut()) };
    }
    output
}

/// For each signal from 1 on, the actions that it was seen to have, oldest first.
struct History(Vec<Vec<libc::sigaction>>);

impl History {
    fn begin() -> Self {
        Self((1..=libc::SIGRTMAX()).map(|signal| vec![action(signal)]).collect())
    }

    /// Loading takes up to half a second, in which the engine may install a handler that the library then
    /// replaces. So another thread keeps looking while `start` runs.
    fn follow<T>(&mut self, start: impl FnOnce() -> T) -> T {
        let (running, is_running) = mpsc::channel();
        let (ending, has_ended) = mpsc::channel::<()>();
        let watch = move || {
            // A thread's first wait needs the loader's lock, which `start` may hold. So it comes before that.
            while has_ended.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let _ = running.send(());
                self.look();
            }
        };
        thread::scope(|scope| {
            let _ending = ending;
            let watcher = thread::Builder::new().name("disagg-handlers".into()).spawn_scoped(scope, watch);
            // Without a thread, only the handlers from before are known.
            if watcher.is_ok() {
                let _ = is_running.recv();
            }
            drop(is_running);
            start()
        })
    }

    fn look(&mut self) {
        for (signal, seen) in (1..).zip(&mut self.0) {
            let now = action(signal);
            if seen.last().is_none_or(|last| last.sa_sigaction != now.sa_sigaction) {
                seen.push(now);
            }
        }
    }

    /// Restores each signal whose handler is now a library's. It gets the last action seen that was not a library's,
    /// or else the one from before the call.
    fn restore(&self, is_in_a_library: impl Fn(usize) -> bool) {
        for (signal, seen) in (1..).zip(&self.0) {
            let engines =
                seen[1..].iter().rfind(|action| !is_in_a_library(action.sa_sigaction)).unwrap_or(&seen[0]);
            let now = action(signal).sa_sigaction;
            if now != engines.sa_sigaction && is_in_a_library(now) {
                // SAFETY: it is an action that the system gave us for this signal.
                unsafe { libc::sigaction(signal, engines, null_mut()) };
            }
        }
    }
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

fn signal_stack() -> libc::stack_t {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    unsafe {
        let mut stack = zeroed();
        libc::sigaltstack(null(), &mut stack);
        stack
    }
}

fn is_in_library(handler: usize, file: Option<&Path>) -> bool {
    // SAFETY: all zeros is a valid value of the C struct, and the address is only looked up. The name is the
    // loader's, and lives as long as the handler's file is loaded.
    let path = unsafe {
        let mut found: libc::Dl_info = zeroed();
        if libc::dladdr(std::ptr::without_provenance(handler), &mut found) == 0 || found.dli_fname.is_null() {
            return false;
        }
        Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()))
    };
    let Some(name) = path.file_name() else { return false };
    file.and_then(Path::file_name) == Some(name)
        || LIBRARIES.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()))
}
