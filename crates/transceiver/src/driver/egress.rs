//! Counts the bytes that a rank puts on its links, and holds them to its cap.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use disagg_core::{Error, Latch, Result, error};
use disagg_memory::Region;
use disagg_transport::{Outlet, Payload, Profile, Run, async_trait};
use metrics::Counter;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A sender may catch up on this much lost time. Without it, each late wake-up would cost some of the rate.
const BURST: Duration = Duration::from_millis(10);

/// What all links and control connections of a rank share.
pub(crate) struct Egress {
    sent_bytes: AtomicU64,
    counter: Counter,
    cap: Option<Cap>,
}

struct Cap {
    mbit_per_s: u64,
    /// When all bytes that have been given a turn will have left, at that rate.
    free_from: Mutex<Instant>,
}

/// An outlet whose bytes pass through the rank's [`Egress`].
struct Metered {
    outlet: Box<dyn Outlet>,
    egress: Arc<Egress>,
    is_capped: bool,
    closed: Latch,
}

impl Egress {
    pub(super) fn new(max_mbit_per_s: Option<u64>, counter: Counter) -> Arc<Self> {
        Arc::new(Self { sent_bytes: AtomicU64::new(0), counter, cap: max_mbit_per_s.map(Cap::new) })
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn count(&self, bytes: u64) {
        self.sent_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.counter.increment(bytes);
    }

    pub(super) fn meter(self: &Arc<Self>, outlet: Box<dyn Outlet>) -> Box<dyn Outlet> {
        // Two ends that share memory use no network.
        let is_capped = outlet.profile().mailbox.is_none();
        Box::new(Metered { outlet, egress: self.clone(), is_capped, closed: Latch::default() })
    }
}

impl Cap {
    fn new(mbit_per_s: u64) -> Self {
        Self { mbit_per_s, free_from: Mutex::new(Instant::now()) }
    }

    /// When `bytes` may begin to leave. Turns come in the order in which they are asked for.
    fn take_turn(&self, bytes: u64) -> Instant {
        let now = Instant::now();
        let mut free_from = self.free_from.lock();
        let turn = now.checked_sub(BURST).unwrap_or(now).max(*free_from);
        *free_from = turn + Duration::from_nanos(bytes * 8_000 / self.mbit_per_s);
        turn
    }
}

impl Metered {
    async fn admit(&self, bytes: u64) -> Result<()> {
        if let Some(cap) = self.egress.cap.as_ref().filter(|_| self.is_capped) {
            let turn = cap.take_turn(bytes);
            // Even a sleep until the past would wait for the timer's next tick.
            if turn > Instant::now() {
                tokio::select! {
                    () = tokio::time::sleep_until(turn) => {}
                    () = self.closed.wait() => return Err(error!(PeerLost, "the link has closed")),
                }
            }
        }
        self.egress.count(bytes);
        Ok(())
    }
}

#[async_trait]
impl Outlet for Metered {
    fn profile(&self) -> &Profile {
        self.outlet.profile()
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        self.admit(self.outlet.wire_bytes(payload.slot().len())).await?;
        self.outlet.send(slot, payload).await
    }

    fn mapping(&self) -> Option<Arc<[Region]>> {
        self.outlet.mapping()
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        self.admit(runs.iter().map(|run| run.len).sum()).await?;
        self.outlet.write(runs).await
    }

    async fn broken(&self) -> Error {
        self.outlet.broken().await
    }

    fn close(&self) {
        self.closed.set();
        self.outlet.close();
    }
}

#[cfg(test)]
mod tests {
    use disagg_transport::Address;

    use super::*;

    /// It takes any write at once.
    struct Sink(Profile);

    #[async_trait]
    impl Outlet for Sink {
        fn profile(&self) -> &Profile {
            &self.0
        }

        async fn send(&self, _: u32, _: &Payload) -> Result<()> {
            Ok(())
        }

        async fn write(&self, _: &[Run]) -> Result<()> {
            Ok(())
        }
    }

    const START: Address = Address { region: 0, offset: 0 };
    const MEGABYTE: [Run; 1] = [Run { from: START, to: START, len: 1_000_000 }];

    fn link(egress: &Arc<Egress>, mailbox: Option<Region>) -> Box<dyn Outlet> {
        let mut profile = Profile::mapped();
        profile.mailbox = mailbox;
        egress.meter(Box::new(Sink(profile)))
    }

    /// In virtual time.
    async fn time_to_send(outlet: &dyn Outlet, megabytes: u32) -> Duration {
        let payload = Payload::in_slot(Region::allocate_private(MEGABYTE[0].len).unwrap());
        let start = Instant::now();
        for _ in 0..megabytes / 2 {
            outlet.send(0, &payload).await.unwrap();
            outlet.write(&MEGABYTE).await.unwrap();
        }
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn links_share_the_cap_evenly_and_an_idle_spell_earns_no_large_burst() {
        let egress = Egress::new(Some(8_000), Counter::noop());
        let [first, second] = [(); 2].map(|()| link(&egress, None));
        tokio::time::sleep(Duration::from_secs(60)).await;
        let times = tokio::join!(time_to_send(&*first, 500), time_to_send(&*second, 500));
        for time in [times.0, times.1] {
            assert!((970..=1000).contains(&time.as_millis()), "{time:?}");
        }
        assert_eq!(egress.sent_bytes(), 1_000_000_000);
    }

    #[tokio::test(start_paused = true)]
    async fn shared_memory_is_not_capped_and_a_closed_link_waits_for_no_turn() {
        let egress = Egress::new(Some(100), Counter::noop());
        let local = link(&egress, Some(Region::allocate_private(64).unwrap()));
        assert_eq!(time_to_send(&*local, 100).await, Duration::ZERO);
        let remote = link(&egress, None);
        remote.write(&MEGABYTE).await.unwrap();
        remote.close();
        assert!(remote.write(&MEGABYTE).await.is_err());
    }
}
