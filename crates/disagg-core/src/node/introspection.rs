//! What a node says of itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::{Node, Phase};
use crate::session::{OpenRequest, Pairing, PeerId, RxMachine, TxMachine};

/// What a rank has open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Census {
    /// Sending sessions that have not released their pages.
    pub sending: usize,
    /// Receiving sessions that have not released their pages, or not told every sender their outcome.
    pub receiving: usize,
    /// Requests that a generation rank has claimed, but that this rank's engine has not offered.
    pub unoffered: usize,
    /// Pages that sessions hold, those in quarantine included.
    pub pinned_pages: usize,
    /// Pages of failed requests that a sender may still write.
    pub quarantined_pages: usize,
}

impl Node {
    /// What is open. It looks at every session.
    pub fn census(&self) -> Census {
        let sources = self.sending.sessions().map(TxMachine::pinned_pages);
        Census {
            sending: self.sending.opened(),
            unoffered: self.sending.only_claimed(),
            receiving: self.receiving.len(),
            pinned_pages: sources.chain(self.receiving.sessions().map(RxMachine::pinned_pages)).sum(),
            quarantined_pages: self.receiving.sessions().map(RxMachine::quarantined_pages).sum(),
        }
    }

    /// Whether it has no session of either kind.
    pub fn is_idle(&self) -> bool {
        self.sending.opened() == 0 && self.sending.only_claimed() == 0 && self.receiving.len() == 0
    }

    /// Whether it refuses new requests.
    pub fn is_draining(&self) -> bool {
        self.phase != Phase::Serving
    }

    /// Its sessions, and what each waits for.
    pub fn open_requests(&self) -> impl Iterator<Item = OpenRequest> {
        let sending = self.sending.sessions().map(|session| session.describe(&self.effects));
        sending.chain(self.receiving.sessions().map(|session| session.describe(self.effects.now)))
    }

    /// The connected peers.
    pub fn pairings(&self) -> impl Iterator<Item = &Arc<Pairing>> {
        self.peers.pairings().map(|(_, pairing)| pairing)
    }

    /// Whether new requests take this connection.
    pub fn is_preferred(&self, peer: PeerId) -> bool {
        self.peers.pairing(peer).is_some_and(|pairing| self.directory.is_preferred(peer, pairing))
    }

    /// The closed connections whose fences some pages wait for, with their peers' addresses.
    pub fn unfenced(&self) -> BTreeMap<PeerId, &str> {
        let exposures = self.receiving.sessions().flat_map(RxMachine::exposures);
        let closed = exposures.filter(|(peer, _)| self.peers.pairing(*peer).is_none());
        closed.map(|(peer, pairing)| (peer, pairing.endpoint.as_str())).collect()
    }
}
