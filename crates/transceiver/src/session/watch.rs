//! A session's latest status, shared between the driver and the handle.

use disagg_core::session::{SessionState, Status};
use disagg_core::{Result, error};
use disagg_memory::process::OwningProcess;
use event_listener::Event;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Watch {
    /// With whether the transceiver has shut down, so that no news can come.
    status: Mutex<(Status, bool)>,
    /// Most waiters want only the end, and are spared the wake-ups on the way.
    progressed: Event,
    settled: Event,
    /// In a forked child, the locks above may be held for good, and no news can come.
    process: OwningProcess,
}

impl Watch {
    pub fn record(&self, status: Status) {
        self.status.lock().0 = status;
    }

    pub fn wake(&self, settled: bool) {
        if settled {
            self.settled.notify(usize::MAX);
        }
        self.progressed.notify(usize::MAX);
    }

    pub fn abandon(&self) {
        self.status.lock().1 = true;
        self.wake(true);
    }

    pub(super) fn status(&self) -> Status {
        if let Err(error) = self.process.check() {
            let mut status = Status::default();
            status.state = SessionState::Error;
            status.error = Some(error);
            return status;
        }
        self.status.lock().0.clone()
    }

    pub(super) fn has_outcome(&self) -> bool {
        self.process.is_inherited() || self.status.lock().0.state.is_final()
    }

    pub(super) fn forget_pages(&self) {
        if !self.process.is_inherited() {
            let _received = self.status.lock().0.received.take();
        }
    }

    pub(super) fn is_released(&self) -> bool {
        !self.process.is_inherited() && self.status.lock().0.released
    }

    pub async fn reached(&self, state: SessionState) -> Result<()> {
        let event = if state.is_final() { &self.settled } else { &self.progressed };
        self.until(event, |status| (status.state >= state).then(|| status.error.clone().map_or(Ok(()), Err)))
            .await
    }

    pub(super) async fn released(&self) -> Result<()> {
        self.until(&self.settled, |status| status.released.then_some(Ok(()))).await
    }

    async fn until(&self, event: &Event, ready: impl Fn(&Status) -> Option<Result<()>>) -> Result<()> {
        self.process.check()?;
        loop {
            let news = event.listen();
            match &*self.status.lock() {
                (status, _) if let Some(result) = ready(status) => return result,
                (_, true) => {
                    return Err(error!(
                        Shutdown,
                        "the transceiver shut down while a peer could still reach the pages"
                    ));
                }
                _ => {}
            }
            news.await;
        }
    }
}
