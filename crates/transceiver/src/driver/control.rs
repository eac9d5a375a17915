//! How a link's pipeline and a connection's reader reach the node and the peer.

use std::sync::{Arc, Weak};
use std::time::Duration;

use disagg_core::session::{Direction, Pairing, PeerId, Placing};
use disagg_core::wire::channel::Capabilities;
use disagg_core::wire::{Chunk, Message};
use disagg_core::{Error, Node};
use disagg_transport::pipeline::{Control, Stage};

use super::Driver;
use super::meters::PeerMeters;
use super::outbox::Outbox;

/// It holds nothing alive, since the peer holds the pipeline.
pub(super) struct PeerControl {
    pub driver: Weak<Driver>,
    pub id: PeerId,
    pub pairing: Arc<Pairing>,
    pub outbox: Weak<Outbox>,
    pub meters: Arc<PeerMeters>,
}

impl PeerControl {
    pub fn deliver(&self, messages: Vec<Message>) {
        if messages.is_empty() {
            return;
        }
        let Some(driver) = self.driver.upgrade() else { return };
        // A layer's bytes change no state that the node reports, but the next layer's will soon follow.
        if messages.iter().any(|message| matches!(message, Message::ToReceiver(..))) {
            driver.poller.spin_for(driver.spin);
        }
        driver.step(|node| {
            for message in messages {
                node.on_message(self.id, message);
            }
        });
    }

    /// The connection has failed.
    pub fn disconnect(&self, error: Error) {
        let error = error.context(&self.pairing.name);
        tracing::debug!("disconnected: {error}");
        self.step(|node| node.on_disconnected(self.id, &error));
    }

    /// The peer says that the link is broken. So it lives, and the fault is the network's.
    pub fn note_break(&self, reason: &Error) {
        let Some(driver) = self.driver.upgrade() else { return };
        let Pairing { name, endpoint, direction, link: Ok(link), .. } = &*self.pairing else { return };
        if *direction == Direction::Receive {
            driver.meters.broken_link(name, &link.transport, reason);
            driver.failures.note_failure(endpoint, &link.transport, reason);
        }
    }

    fn step<T>(&self, input: impl FnOnce(&mut Node) -> T) -> Option<T> {
        Some(self.driver.upgrade()?.step(input))
    }
}

impl Control for PeerControl {
    fn send(&self, message: Message) {
        if let Some(outbox) = self.outbox.upgrade() {
            outbox.send(message);
        }
    }

    fn fail(&self, error: Error) {
        self.step(|node| node.on_link_broken(self.id, &error));
    }

    fn ask_for_compression(&self, is_wanted: bool) {
        if self.pairing.terms.capabilities.has(Capabilities::COMPRESSION) {
            self.send(Message::WantsCompression(is_wanted));
        }
    }

    fn spent(&self, stage: Stage, time: Duration) {
        self.meters.spent(stage, time);
    }

    fn place(&self, chunk: &Chunk) -> Option<Placing> {
        self.step(|node| node.place(self.id, chunk)).flatten()
    }

    fn placed(&self, chunk: &Chunk, placed: bool) {
        self.step(|node| node.on_placed(self.id, chunk, placed));
    }
}
