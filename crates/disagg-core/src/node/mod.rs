//! One rank's whole protocol state: its sessions, its peers and their deadlines.
//!
//! A driver calls [`Node::at`] with the time, gives one input, and then carries out every
//! [`Node::next_action`]. The transceiver's driver and the simulator both do no more than that.
//!
//! A driver keeps the node under one lock, so no input may cost more for a longer prompt. Whatever looks at each page
//! is done beforehand, by [`HeldSource`](crate::session::HeldSource), [`HeldGrant`](crate::session::HeldGrant) and
//! [`Node::prepare_slice`].

mod calls;
mod directory;
mod inputs;
mod introspection;
mod peers;
mod receiving;
mod sending;
mod spent;
#[cfg(test)]
mod tests;
mod warmups;

use std::collections::BTreeMap;
use std::time::Duration;

use directory::Directory;
pub use introspection::Census;
use peers::Peers;
use receiving::Receiving;
use sending::Sending;
use warmups::Warmups;

use crate::request::RequestKey;
use crate::session::{Action, Effects, Limits, Origin, SessionId, Time};
use crate::wire::Greeting;
use crate::{Error, Result, error};

/// Deadlines are found by looking at every session, so they are honoured no more finely than this.
const TIMER_STEP: Duration = Duration::from_millis(5);

/// The sessions and peers of one rank.
pub struct Node {
    greeting: Greeting,
    effects: Effects,
    /// How far the driver's clock has run ahead of ours, which stops while the rank is paused.
    paused: Duration,
    peers: Peers,
    directory: Directory,
    sending: Sending,
    receiving: Receiving,
    warmups: Warmups,
    serial: u64,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Serving,
    Draining,
    ShutDown,
}

impl Phase {
    /// What new work is told.
    fn refusal(self) -> Option<Error> {
        match self {
            Self::Serving => None,
            Self::Draining => Some(error!(Shutdown, "the transceiver is draining, and takes no new request")),
            Self::ShutDown => Some(error!(Shutdown, "the transceiver has shut down")),
        }
    }
}

impl Node {
    /// A rank that introduces itself with `greeting`.
    pub fn new(greeting: Greeting, limits: Limits) -> Self {
        let origin = Origin::of(&greeting);
        Self {
            greeting,
            effects: Effects::new(limits),
            paused: Duration::ZERO,
            peers: Peers::default(),
            directory: Directory::default(),
            sending: Sending::new(origin),
            receiving: Receiving::default(),
            warmups: Warmups::default(),
            serial: 0,
            phase: Phase::Serving,
        }
    }

    /// Sets the time of the next input.
    ///
    /// A rank whose heartbeats are long overdue was paused, and could hear nobody. That time counts for no deadline.
    pub fn at(&mut self, now: Time) -> &mut Self {
        let now = now.saturating_sub(self.paused);
        let latest = self.peers.paused_after(&self.effects).unwrap_or(now);
        self.paused += now.saturating_sub(latest);
        self.effects.now = now.min(latest);
        self
    }

    /// The next thing for the driver to do.
    pub fn next_action(&mut self) -> Option<Action> {
        loop {
            match self.effects.actions.pop_front()? {
                Action::Send(peer, _) if !self.peers.accepts_messages(peer) => {}
                Action::Close(peer) => return Some(Action::Close(self.peers.forget(peer))),
                action => return Some(action),
            }
        }
    }

    /// When [`on_time`](Self::on_time) is next due. It may be early, and then nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        let due = self.sending.deadline().into_iter().chain(self.peers.deadline()).min()?;
        Some(due + self.paused)
    }

    fn next_id(&mut self, key: RequestKey) -> SessionId {
        self.serial += 1;
        SessionId::new(key, self.serial)
    }

    fn route(&mut self, id: SessionId, discovered: Result<()>) {
        let directory = &mut self.directory;
        let peers = &mut self.peers;
        self.receiving.with(id, &mut self.effects, |session, effects| {
            session.route(discovered.and_then(|()| directory.senders(&session.params, peers, effects)));
        });
    }

    fn route_warmups(&mut self, endpoint: &str, discovered: &Result<()>) {
        self.warmups.route(endpoint, &mut self.effects, |params, effects| {
            discovered.clone().and_then(|()| self.directory.senders(params, &mut self.peers, effects))
        });
    }
}

/// The keys of `map`, so that its entries can be changed and removed one by one.
fn keys<K: Copy, V>(map: &BTreeMap<K, V>) -> Vec<K> {
    map.keys().copied().collect()
}
