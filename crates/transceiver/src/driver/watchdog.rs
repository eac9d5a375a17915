//! Notices a link that carries nothing while its peer's heartbeats still come.
//!
//! It counts ticks and not the clock's time, so a pause of this process is one tick. A tick counts only if the peer has
//! been heard lately: a silent peer has a deadline of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use disagg_core::{Error, error};
use tokio::time::{Instant, MissedTickBehavior};

/// A healthy connection stands still for a good part of a second when it loses a few packets.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
const TICKS_IN_TIMEOUT: u32 = 20;
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// Two heartbeats.
const LATELY: Duration = Duration::from_secs(1);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Watchdog {
    timeout: Duration,
    /// Whether a message has come since the last tick.
    heard: AtomicBool,
}

impl Watchdog {
    pub fn new(transfer_timeout: Duration) -> Self {
        Self { timeout: transfer_timeout.max(SHORTEST_TIMEOUT), heard: AtomicBool::new(false) }
    }

    pub fn hear(&self) {
        self.heard.store(true, Ordering::Relaxed);
    }

    /// Resolves once `position` has stood still for too long, and calls `probe` now and then.
    pub async fn watch<P: PartialEq>(&self, position: impl Fn() -> Option<P>, probe: impl Fn()) -> Error {
        let tick = (self.timeout / TICKS_IN_TIMEOUT).min(LONGEST_TICK);
        // The link must close just before its requests time out, or their retries would meet it again.
        let limit = self.timeout - 3 * tick;
        let mut ticks = tokio::time::interval_at(Instant::now() + tick, tick);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_heard = Instant::now();
        let mut last_probe = Instant::now();
        let mut last_position = None;
        let mut stalled = Duration::ZERO;
        loop {
            ticks.tick().await;
            if self.heard.swap(false, Ordering::Relaxed) {
                last_heard = Instant::now();
            }
            if last_heard.elapsed() > LATELY {
                continue;
            }
            if last_probe.elapsed() >= self.timeout.min(LONGEST_PROBE_INTERVAL) {
                last_probe = Instant::now();
                probe();
            }
            let position = position();
            stalled =
                if position.is_some() && position == last_position { stalled + tick } else { Duration::ZERO };
            last_position = position;
            if stalled >= limit {
                return error!(
                    Timeout,
                    "the link has stood still for nearly {:?} while heartbeats came, and is closed; check the \
                     network cards, and any firewall between the two",
                    self.timeout
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::{advance, sleep, timeout};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    /// When it gives the link up, in virtual time, if it does so within an hour.
    async fn verdict(heartbeats: bool, position: impl Fn(Duration) -> Option<u64>) -> Option<Duration> {
        let watchdog = Watchdog::new(TIMEOUT);
        let start = Instant::now();
        let beat = async {
            loop {
                if heartbeats {
                    watchdog.hear();
                }
                sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::select! {
            () = beat => None,
            ended = timeout(60 * TIMEOUT, watchdog.watch(|| position(start.elapsed()), || ())) => {
                ended.ok().map(|_| start.elapsed())
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_link_that_stands_still_is_given_up_just_before_its_requests_time_out() {
        let after = verdict(true, |_| Some(0)).await.unwrap();
        assert!(after < TIMEOUT && after > TIMEOUT * 9 / 10, "{after:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_link_a_slow_one_and_one_whose_peer_is_silent_are_left_alone() {
        assert_eq!(verdict(true, |_| None).await, None);
        assert_eq!(verdict(true, |time| Some(time.as_secs() / 50)).await, None);
        assert_eq!(verdict(false, |_| Some(0)).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_of_this_process_does_not_count() {
        let watchdog = Watchdog::new(TIMEOUT);
        let looks = Cell::new(0);
        let position = || {
            looks.set(looks.get() + 1);
            Some(0)
        };
        let pauses = async {
            for _ in 0..5 {
                watchdog.hear();
                advance(10 * TIMEOUT).await;
                watchdog.hear();
                sleep(LONGEST_TICK).await;
            }
        };
        tokio::select! {
            () = pauses => assert!(looks.get() >= 5),
            error = watchdog.watch(position, || ()) => panic!("{error}"),
        }
    }
}
