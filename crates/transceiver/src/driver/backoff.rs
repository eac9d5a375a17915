//! Spaces out the tries at an address that keeps failing. A try is only ever delayed, so no peer is banned.

use std::collections::HashMap;
use std::time::Duration;

use disagg_core::Result;
use parking_lot::Mutex;
use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_millis(4);
/// Short, so that a peer that has come back is hardly kept waiting.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A failure that is older than this says nothing of the next try.
const MEMORY: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 4096;

/// The last failure of each address.
#[derive(Default)]
pub(super) struct Backoff(Mutex<HashMap<String, Failure>>);

#[derive(Clone, Copy)]
struct Failure {
    at: Instant,
    /// How long the next try must wait after it.
    pause: Duration,
}

impl Backoff {
    pub async fn run<T>(&self, address: &str, attempt: impl Future<Output = Result<T>>) -> Result<T> {
        let last = self.0.lock().remove(address);
        if let Some(last) = last {
            tokio::time::sleep_until(last.at + last.pause).await;
        }
        let result = attempt.await;
        if result.is_err() {
            let pause = last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
            let mut failures = self.0.lock();
            failures.retain(|_, failure| failure.at.elapsed() < MEMORY);
            if failures.len() < MAX_ADDRESSES {
                failures.insert(address.into(), Failure { at: Instant::now(), pause });
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use disagg_core::error;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_a_limit_spare_other_addresses_and_end_with_a_success() {
        let backoff = Backoff::default();
        let pause = async |address, works: bool| {
            let start = Instant::now();
            let _ = backoff.run(address, async { works.then_some(()).ok_or(error!(PeerLost, "no")) }).await;
            start.elapsed().as_millis()
        };
        for expected in [0, 4, 8, 16, 32, 64, 128, 250, 250] {
            assert_eq!(pause("a", false).await, expected);
        }
        assert_eq!([pause("b", true).await, pause("a", true).await, pause("a", true).await], [0, 250, 0]);
    }
}
