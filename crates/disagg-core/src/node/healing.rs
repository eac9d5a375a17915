//! Replaces a link that has failed between two live ranks, and a slow one for which a better has been found.
//!
//! The [`session`](crate::session) module draws the exchange.

use super::Node;
use crate::session::{Action, Direction, Pairing, PeerId, RxMachine};
use crate::wire::Message;
use crate::{Error, ErrorKind};

impl Node {
    /// A link has failed, while its connection may still work. `error` should not name the peer, which hears it too.
    pub fn on_link_broken(&mut self, peer: PeerId, error: &Error) {
        let Some(pairing) = self.peers.pairing(peer).cloned() else { return };
        let reason = error.clone().context(&pairing.name);
        // These are the fault of the peer or of its transport, and would recur on a new link.
        if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Invalid) {
            if pairing.direction == Direction::Send {
                self.effects.broken.insert(peer);
            }
            return self.on_disconnected(peer, &reason);
        }
        if self.effects.broken.contains(&peer) {
            return;
        }
        self.effects.act(Action::Send(peer, Message::Broken(error.clone())));
        if pairing.direction == Direction::Send {
            self.effects.broken.insert(peer);
            self.sending
                .each(&mut self.effects, |session, effects| session.on_link_broken(peer, &reason, effects));
        }
    }

    /// Whether some open request has left a broken link, and waits for this connection.
    pub fn has_requests_to_resume(&self, peer: PeerId) -> bool {
        let open = self.receiving.sessions().filter(|session| !session.status().state.is_final());
        open.flat_map(RxMachine::awaited_links).any(|(awaited, _)| awaited == peer)
    }

    /// Has new requests take this connection, which the driver has dialled because it has a better link. The one that
    /// they took so far is closed once it is unused.
    pub fn prefer(&mut self, peer: PeerId) {
        if let Some(pairing) = self.peers.pairing(peer) {
            self.directory.prefer(peer, pairing);
        }
    }

    /// The sender has said its last on this connection, so the open requests move to another.
    pub(super) fn relink(&mut self, broken: PeerId, pairing: &Pairing, error: Error) {
        let reason = error.context(&pairing.name);
        self.receiving.each(&mut self.effects, |session, _| session.on_link_broken(broken, &reason));
        if self.receiving.sessions().any(|session| session.needs(broken)) {
            let next = match self.directory.replace(broken, pairing, &mut self.peers, &mut self.effects) {
                Ok(next) => next,
                Err(error) => return self.on_disconnected(broken, &error),
            };
            let next_pairing = self.peers.pairing(next);
            self.receiving.each(&mut self.effects, |session, _| {
                let moves = session.needs(broken);
                session.relink(broken, next, &reason);
                if moves && let Some(pairing) = next_pairing {
                    session.on_connected(next, pairing);
                }
            });
        }
        self.peers.begin_closing(broken);
        self.directory.forget(broken);
        self.effects.act(Action::Send(broken, Message::Relinking));
        self.effects.act(Action::Close(broken));
    }

    /// Closes the connection of a broken link. Its legs go on waiting for their receiver.
    pub(super) fn on_relinking(&mut self, peer: PeerId) {
        self.peers.begin_closing(peer);
        self.effects.dismissed.remove(&peer);
        self.effects.act(Action::Close(peer));
    }
}
