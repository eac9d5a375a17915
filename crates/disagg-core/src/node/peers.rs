//! The connections of a rank, and whether the ranks behind them are alive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::TIMER_STEP;
use crate::session::{Action, Direction, Effects, Pairing, PeerId, Time};
use crate::wire::Message;
use crate::{Error, Result, ensure, error};

const MAX_PEERS: usize = 8192;
/// The longest time between heartbeats, however long our own peer timeout is, since the peer's may be shorter.
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A heavy link is closed this many times sooner than others: after 20 s at the default idle timeout.
const HEAVY_HASTE: u32 = 30;

enum Peer {
    Connecting,
    Up {
        pairing: Arc<Pairing>,
        /// When its latest message arrived.
        heard: Time,
        /// When a request last used it.
        used: Time,
    },
    /// Messages queued before its [`Action::Close`] still go out.
    Closing,
}

#[derive(Default)]
pub(super) struct Peers {
    peers: BTreeMap<PeerId, Peer>,
    last_id: u64,
    next_heartbeat: Option<Time>,
}

impl Peers {
    pub fn add(&mut self) -> Result<PeerId> {
        ensure!(self.peers.len() < MAX_PEERS, Exhausted, "a rank has at most {MAX_PEERS} connections");
        self.last_id += 1;
        self.peers.insert(PeerId(self.last_id), Peer::Connecting);
        Ok(PeerId(self.last_id))
    }

    /// Returns `false` if the connection was closed while it was being made.
    pub fn connect(&mut self, peer: PeerId, pairing: Arc<Pairing>, effects: &Effects) -> bool {
        let Some(state @ Peer::Connecting) = self.peers.get_mut(&peer) else { return false };
        *state = Peer::Up { pairing, heard: effects.now, used: effects.now };
        self.next_heartbeat.get_or_insert(effects.now + heartbeat_interval(effects));
        true
    }

    /// Marks a connection as closing. It returns `false` if the connection is unknown, or was closing already.
    pub fn begin_closing(&mut self, peer: PeerId) -> bool {
        match self.peers.get_mut(&peer) {
            None | Some(Peer::Closing) => false,
            Some(state) => {
                *state = Peer::Closing;
                true
            }
        }
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.peers.remove(&peer);
    }

    pub fn accepts_messages(&self, peer: PeerId) -> bool {
        self.peers.contains_key(&peer)
    }

    pub fn pairing(&self, peer: PeerId) -> Option<&Arc<Pairing>> {
        match self.peers.get(&peer)? {
            Peer::Up { pairing, .. } => Some(pairing),
            _ => None,
        }
    }

    pub fn pairings(&self) -> impl Iterator<Item = (PeerId, &Arc<Pairing>)> {
        self.peers.keys().filter_map(|&peer| Some((peer, self.pairing(peer)?)))
    }

    pub fn name(&self, peer: PeerId) -> String {
        self.pairing(peer).map_or_else(|| "a departed peer".into(), |pairing| pairing.name.clone())
    }

    /// Notes that a peer is alive, and gives its pairing; `None` unless its connection is up.
    pub fn note_message(&mut self, peer: PeerId, now: Time) -> Option<Arc<Pairing>> {
        let Peer::Up { pairing, heard, .. } = self.peers.get_mut(&peer)? else { return None };
        *heard = now;
        Some(pairing.clone())
    }

    pub fn note_use(&mut self, peer: PeerId, now: Time) {
        if let Some(Peer::Up { used, .. }) = self.peers.get_mut(&peer) {
            *used = now;
        }
    }

    /// The connections that we dialled, and that no request has been routed to for the idle timeout, or that are not
    /// `preferred` any more. Only the dialling side closes them, since only it knows that no claim is on its way.
    pub fn idle(&self, effects: &Effects, preferred: impl Fn(PeerId, &Pairing) -> bool) -> Vec<PeerId> {
        let mut idle = Vec::new();
        for (&peer, state) in &self.peers {
            if let Peer::Up { pairing, used, .. } = state
                && pairing.direction == Direction::Receive
                && (*used + idle_timeout(pairing, effects) <= effects.now || !preferred(peer, pairing))
            {
                idle.push(peer);
            }
        }
        idle
    }

    pub fn deadline(&self) -> Option<Time> {
        self.next_heartbeat
    }

    /// The time after which this rank counts as paused, if it still has not sent the heartbeats that are next due.
    pub fn paused_after(&self, effects: &Effects) -> Option<Time> {
        Some(self.next_heartbeat? + heartbeat_interval(effects) / 2)
    }

    /// Sends the heartbeats that are due, and gives the peers that have been silent too long.
    pub fn on_time(&mut self, effects: &mut Effects) -> Vec<(PeerId, Error)> {
        let mut silent = Vec::new();
        if self.next_heartbeat.is_none_or(|due| effects.now < due) {
            return silent;
        }
        // It is set again below, unless no live peer is left.
        self.next_heartbeat = None;
        let timeout = effects.limits.peer_timeout;
        for (&peer, state) in &self.peers {
            let Peer::Up { pairing, heard, .. } = state else { continue };
            if *heard + timeout <= effects.now {
                silent.push((peer, error!(PeerLost, "{} has been silent for {timeout:?}", pairing.name)));
            } else {
                effects.act(Action::Send(peer, Message::Heartbeat));
                self.next_heartbeat = Some(effects.now + heartbeat_interval(effects));
            }
        }
        silent
    }
}

fn heartbeat_interval(effects: &Effects) -> Duration {
    (effects.limits.peer_timeout / 4).clamp(TIMER_STEP, MAX_HEARTBEAT_INTERVAL)
}

fn idle_timeout(pairing: &Pairing, effects: &Effects) -> Duration {
    let is_heavy = pairing.link.as_ref().is_ok_and(|link| link.is_heavy);
    effects.limits.idle_timeout / if is_heavy { HEAVY_HASTE } else { 1 }
}
