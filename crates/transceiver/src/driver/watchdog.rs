//! Notices a link that carries nothing while its peer's heartbeats still come.
//!
//! It counts ticks and not the clock's time, so a pause of this process is one tick. A tick counts only if the peer has
//! been heard lately: a silent peer has a deadline of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use disagg_core::{Error, error};
use tokio::time::{Instant, MissedTickBehavior};

/// A healthy connection stands still for a good part of a second when it loses a few packets.
const SHORTEST_STANDSTILL: Duration = Duration::from_millis(850);
/// The rest of the transfer timeout is left for making a new link, and using it.
const STANDSTILLS_IN_TIMEOUT: u32 = 4;
const TICKS_IN_STANDSTILL: u32 = 16;
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// Two heartbeats.
const LATELY: Duration = Duration::from_secs(1);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Watchdog {
    /// How long the link may stand still.
    limit: Duration,
    probe_interval: Duration,
    /// Whether a message has come since the last tick.
    heard: AtomicBool,
}

impl Watchdog {
    pub fn new(transfer_timeout: Duration) -> Self {
        Self {
            limit: (transfer_timeout / STANDSTILLS_IN_TIMEOUT).max(SHORTEST_STANDSTILL),
            probe_interval: transfer_timeout.clamp(SHORTEST_STANDSTILL, LONGEST_PROBE_INTERVAL),
            heard: AtomicBool::new(false),
        }
    }

    pub fn hear(&self) {
        self.heard.store(true, Ordering::Relaxed);
    }

    /// Resolves once `position` has stood still for too long, and calls `probe` now and then.
    pub async fn watch<P: PartialEq>(&self, position: impl Fn() -> Option<P>, probe: impl Fn()) -> Error {
        let limit = self.limit;
        let tick = (limit / TICKS_IN_STANDSTILL).min(LONGEST_TICK);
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
            if last_probe.elapsed() >= self.probe_interval {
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
                    "the link has stood still for {limit:?} while heartbeats came; check the network cards, and \
                     any firewall between the two"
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
    async fn a_link_that_stands_still_is_given_up_with_time_left_for_a_new_one() {
        let after = verdict(true, |_| Some(0)).await.unwrap();
        assert!(after >= TIMEOUT / 4 && after < TIMEOUT / 4 + 2 * LONGEST_TICK, "{after:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_link_a_slow_one_and_one_whose_peer_is_silent_are_left_alone() {
        assert_eq!(verdict(true, |_| None).await, None);
        assert_eq!(verdict(true, |time| Some(time.as_secs() / 14)).await, None);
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
