//! Holds all that a rank sends over the network to one rate.

use std::time::Duration;

use disagg_core::{Halt, Latch};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::Outlet;

/// A sender may catch up on this much lost time. Without it, each late wake-up would cost some of the rate.
const BURST: Duration = Duration::from_millis(10);

/// All links of a rank share one. Chunks and batches wait for it before they begin, so the wait is no standstill of
/// their link.
pub struct Cap {
    mbit_per_s: Option<u64>,
    /// When all bytes that have had a turn will have left, at that rate. The lock hands out turns in the order of asking.
    free_from: Mutex<Instant>,
}

impl Cap {
    /// `None` sets no cap.
    pub fn new(mbit_per_s: Option<u64>) -> Self {
        Self { mbit_per_s, free_from: Mutex::new(Instant::now()) }
    }

    /// Gives how long `bytes` have waited for their turn. If their request halts or their link closes first, it gives
    /// `None`, and they have cost nothing.
    pub(super) async fn wait_for_turn(
        &self,
        outlet: &dyn Outlet,
        bytes: u64,
        halt: &Halt,
        closed: &Latch,
    ) -> Option<Duration> {
        // Two ends that share memory use no network.
        let Some(mbit_per_s) = self.mbit_per_s.filter(|_| outlet.profile().mailbox.is_none()) else {
            return Some(Duration::ZERO);
        };
        let asked = Instant::now();
        tokio::select! {
            biased;
            () = halt.wait() => None,
            () = closed.wait() => None,
            () = self.take_turn(Duration::from_nanos(bytes * 8_000 / mbit_per_s)) => Some(asked.elapsed()),
        }
    }

    async fn take_turn(&self, length: Duration) {
        let mut free_from = self.free_from.lock().await;
        let now = Instant::now();
        let turn = now.checked_sub(BURST).unwrap_or(now).max(*free_from);
        // Even a sleep until the past would wait for the timer's next tick.
        if turn > now {
            sleep_until(turn).await;
        }
        *free_from = turn + length;
    }
}

#[cfg(test)]
mod tests {
    use disagg_core::Result;
    use disagg_memory::Region;

    use super::*;
    use crate::{Payload, Profile, async_trait};

    struct Link(Profile);

    #[async_trait]
    impl Outlet for Link {
        fn profile(&self) -> &Profile {
            &self.0
        }

        async fn send(&self, _: u32, _: &Payload) -> Result<()> {
            Ok(())
        }
    }

    /// In virtual time.
    async fn time_to_send(cap: &Cap, link: &Link, megabytes: u32, halt: &Halt) -> Duration {
        let start = Instant::now();
        for _ in 0..megabytes {
            cap.wait_for_turn(link, 1_000_000, halt, &Latch::default()).await;
        }
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn links_share_the_cap_evenly_and_an_idle_spell_earns_no_large_burst() {
        let cap = Cap::new(Some(8_000));
        let link = Link(Profile::mapped());
        let never = Halt::default();
        tokio::time::sleep(Duration::from_secs(60)).await;
        let times =
            tokio::join!(time_to_send(&cap, &link, 500, &never), time_to_send(&cap, &link, 500, &never));
        for time in [times.0, times.1] {
            assert!((970..=1000).contains(&time.as_millis()), "{time:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn shared_memory_is_not_capped_and_a_halted_request_neither_waits_nor_spends_a_turn() {
        // A megabyte takes a second.
        let cap = Cap::new(Some(8));
        let remote = Link(Profile::mapped());
        let mut local = Link(Profile::mapped());
        local.0.mailbox = Some(Region::allocate_private(64).unwrap());
        let never = Halt::default();
        assert_eq!(time_to_send(&cap, &local, 100, &never).await, Duration::ZERO);

        time_to_send(&cap, &remote, 1, &never).await;
        let halt = Halt::default();
        let halt_soon = async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            halt.set();
        };
        let (halted, ()) = tokio::join!(time_to_send(&cap, &remote, 50, &halt), halt_soon);
        assert_eq!(halted, Duration::from_millis(100));
        assert!(time_to_send(&cap, &remote, 1, &never).await <= Duration::from_millis(900));
    }
}
