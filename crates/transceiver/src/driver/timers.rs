//! The tasks that wake by the clock: one for the node's deadlines, and one for the gauges.

use std::sync::Arc;
use std::time::Duration;

use super::Driver;

/// A census looks at every session, so the gauges follow no more closely than this.
const GAUGE_INTERVAL: Duration = Duration::from_millis(250);

impl Driver {
    pub(super) async fn keep_gauges(self: Arc<Self>) {
        loop {
            self.recount.notified().await;
            tokio::time::sleep(GAUGE_INTERVAL).await;
            self.meters.census(self.state.lock().node.census());
        }
    }

    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            // The poller may be held up in the GPU's driver, and a peer must not pass for silent because of that.
            self.poller.help();
            let next = self.step_state(|state| {
                state.node.on_time();
                state.timer_at = state.node.deadline();
                state.timer_at
            });
            match next {
                Some(next) => {
                    _ = tokio::time::timeout_at((self.epoch + next).into(), self.timer.notified()).await
                }
                None => self.timer.notified().await,
            }
        }
    }
}
