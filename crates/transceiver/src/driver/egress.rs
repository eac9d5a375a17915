//! Counts the bytes that a rank puts on its links.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use disagg_core::{Error, Result};
use disagg_memory::Region;
use disagg_transport::{Outlet, Payload, Profile, Run, async_trait};
use metrics::Counter;

/// What all links and control connections of a rank share.
pub(crate) struct Egress {
    sent_bytes: AtomicU64,
    counter: Counter,
}

/// An outlet whose bytes pass through the rank's [`Egress`].
struct Metered {
    outlet: Box<dyn Outlet>,
    egress: Arc<Egress>,
}

impl Egress {
    pub(super) fn new(counter: Counter) -> Arc<Self> {
        Arc::new(Self { sent_bytes: AtomicU64::new(0), counter })
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn count(&self, bytes: u64) {
        self.sent_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.counter.increment(bytes);
    }

    pub(super) fn meter(self: &Arc<Self>, outlet: Box<dyn Outlet>) -> Box<dyn Outlet> {
        Box::new(Metered { outlet, egress: self.clone() })
    }
}

#[async_trait]
impl Outlet for Metered {
    fn profile(&self) -> &Profile {
        self.outlet.profile()
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        self.egress.count(self.wire_bytes(payload.slot().len()));
        self.outlet.send(slot, payload).await
    }

    fn wire_bytes(&self, len: u64) -> u64 {
        self.outlet.wire_bytes(len)
    }

    fn mapping(&self) -> Option<Arc<[Region]>> {
        self.outlet.mapping()
    }

    async fn write(&self, runs: &[Run]) -> Result<()> {
        self.egress.count(runs.iter().map(|run| run.len).sum());
        self.outlet.write(runs).await
    }

    async fn broken(&self) -> Error {
        self.outlet.broken().await
    }

    fn close(&self) {
        self.outlet.close();
    }
}
