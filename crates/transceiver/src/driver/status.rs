//! A session's latest status, shared between the driver and the handle.

use std::sync::atomic::{AtomicBool, Ordering};

use disagg_core::session::{SessionState, Status};
use disagg_core::{Result, ensure};
use disagg_memory::process::OwningProcess;
use event_listener::Event;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct SharedStatus {
    latest: Mutex<Latest>,
    /// A waiter spins on this, so that it never holds the lock that the driver needs.
    has_outcome: AtomicBool,
    /// Most waiters want only the end, and are spared the wake-ups on the way.
    progressed: Event,
    settled: Event,
    /// In a forked child, the locks above may be held for good, and no news can come.
    process: OwningProcess,
}

#[derive(Default)]
struct Latest {
    status: Status,
    /// Whether the transceiver has shut down, so that no news can come.
    is_abandoned: bool,
    /// Whether anyone has ever had to wait. An event allocates when it is first used, which most requests are spared.
    is_awaited: bool,
}

impl SharedStatus {
    /// Gives whether the caller must [`wake`](Self::wake) anyone.
    pub fn record(&self, status: Status) -> bool {
        let is_final = status.state.is_final();
        let mut latest = self.latest.lock();
        latest.status = status;
        let is_awaited = latest.is_awaited;
        drop(latest);
        self.has_outcome.store(is_final, Ordering::Release);
        is_awaited
    }

    pub fn wake(&self, settled: bool) {
        if settled {
            self.settled.notify(usize::MAX);
        }
        self.progressed.notify(usize::MAX);
    }

    pub fn abandon(&self) {
        self.latest.lock().is_abandoned = true;
        self.wake(true);
    }

    pub fn status(&self) -> Status {
        if let Err(error) = self.process.check() {
            let mut status = Status::default();
            status.state = SessionState::Error;
            status.error = Some(error);
            return status;
        }
        self.latest.lock().status.clone()
    }

    pub fn has_outcome(&self) -> bool {
        self.process.is_inherited() || self.has_outcome.load(Ordering::Acquire)
    }

    pub fn forget_pages(&self) {
        if !self.process.is_inherited() {
            let _received = self.latest.lock().status.received.take();
        }
    }

    pub fn is_released(&self) -> bool {
        !self.process.is_inherited() && self.latest.lock().status.released
    }

    pub async fn reached(&self, state: SessionState) -> Result<()> {
        let event = if state.is_final() { &self.settled } else { &self.progressed };
        self.until(event, |status| (status.state >= state).then(|| status.error.clone().map_or(Ok(()), Err)))
            .await
    }

    pub async fn released(&self) -> Result<()> {
        self.until(&self.settled, |status| status.released.then_some(Ok(()))).await
    }

    async fn until(&self, event: &Event, ready: impl Fn(&Status) -> Option<Result<()>>) -> Result<()> {
        self.process.check()?;
        loop {
            let news = {
                let mut latest = self.latest.lock();
                if let Some(result) = ready(&latest.status) {
                    return result;
                }
                ensure!(
                    !latest.is_abandoned,
                    Shutdown,
                    "the transceiver shut down while a peer could still reach the pages"
                );
                latest.is_awaited = true;
                // Listening under the lock misses no later status.
                event.listen()
            };
            news.await;
        }
    }
}
