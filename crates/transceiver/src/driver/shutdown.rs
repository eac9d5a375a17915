//! The ways to let go: of one peer, of new work, and of everything.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use disagg_core::{Census, Node, error};

use super::step::State;
use super::{CLOSING_TIMEOUT, Driver};
use crate::interrupt;

impl Driver {
    pub fn evict(self: &Arc<Self>, endpoint: &str) -> bool {
        let unfenced = |node: &Node| {
            Vec::from_iter(
                node.unfenced().into_iter().filter(|(_, at)| *at == endpoint).map(|(peer, _)| peer),
            )
        };
        let was_known = self.step(|node| node.disconnect(endpoint) + unfenced(node).len() > 0);
        self.wait_until(CLOSING_TIMEOUT, || unfenced(&self.state.lock().node).is_empty());
        self.step(|node| {
            for peer in unfenced(node) {
                tracing::warn!("taking back the pages of {endpoint:?} without proof that it has stopped");
                node.on_fenced(peer);
            }
        });
        was_known
    }

    pub fn drain(self: &Arc<Self>) {
        self.step(Node::drain);
    }

    /// Only a draining rank has news of every step.
    pub async fn idle(&self) {
        while !self.process.is_inherited() {
            let news = self.news.listen();
            if self.state.lock().node.is_idle() {
                return;
            }
            news.await;
        }
    }

    /// Lets go of the signals that have not fired, which would keep the poller from ending.
    pub fn forget_signals(&self) {
        self.signals.close();
    }

    /// Fails what is open, waits a while for the peers to let go, and closes every socket.
    pub fn shut_down(self: &Arc<Self>) -> Census {
        self.stopping.set();
        self.step(Node::shut_down);
        let census = || self.state.lock().node.census();
        let has_let_go = || matches!(census(), Census { sending: 0, receiving: 0, .. });
        let deadline = Instant::now() + self.settings.shutdown_timeout;
        while !has_let_go() {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let Ok(pause) = interrupt::check() else { break };
            self.wait_until(left.min(pause), has_let_go);
        }
        self.step_state(|State { node, peers, .. }| {
            for &peer in peers.keys() {
                node.on_disconnected(peer, &error!(Shutdown, "the transceiver has shut down"));
            }
        });
        self.wait_until(2 * CLOSING_TIMEOUT, || self.sockets.load(Ordering::Acquire) == 0);
        // A link is fenced only after its socket has closed.
        self.wait_until(CLOSING_TIMEOUT, || census().quarantined_pages == 0);
        let mut state = self.state.lock();
        state.abandon_sessions();
        let census = state.node.census();
        self.meters.census(census);
        if census.quarantined_pages > 0 {
            tracing::error!(
                "{} pages stay allocated for good, since a peer may still write to them",
                census.quarantined_pages
            );
            std::mem::forget(self.resources.pools.clone());
        }
        census
    }
}
