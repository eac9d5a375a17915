//! Waiting with a limit, and saying what went wrong.

use std::fmt::Debug;
use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use disagg_transceiver::{Error, ErrorKind};

/// The longest that a test waits for anything. A [`Spec`](crate::Spec)'s deadlines are far longer, so what
/// happens in time was not left to a timer.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Asks `probe` until it succeeds, and panics with its last complaint if it never does.
#[track_caller]
pub fn eventually<T, E: Debug>(mut probe: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(complaint) => assert!(start.elapsed() < PATIENCE, "waited in vain: {complaint:?}"),
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(20)));
    }
}

/// Blocks for `future`, and panics if it takes too long.
#[track_caller]
pub fn within<F: IntoFuture>(future: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    runtime.block_on(async { tokio::time::timeout(PATIENCE, future).await }).expect("waited in vain")
}

/// Runs `work` on every item at once.
pub fn concurrently<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// Runs one row of a table, and prints it if it panics.
pub fn for_case<T>(case: impl Debug, test: impl FnOnce() -> T) -> T {
    struct Label<C: Debug>(C);
    impl<C: Debug> Drop for Label<C> {
        fn drop(&mut self) {
            if thread::panicking() {
                eprintln!("in the case {:?}", self.0);
            }
        }
    }
    let _label = Label(case);
    test()
}

/// Asserts that `error` is of this kind, and has all these words.
#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    let named = words.iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == kind && named, "expected {kind:?} with {words:?}, found {error:?}");
}
