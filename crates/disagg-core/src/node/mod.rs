//! One rank's whole protocol state: its sessions, its peers and their deadlines.
//!
//! A driver calls [`Node::at`] with the time, gives one input, and then carries out every
//! [`Node::next_action`]. The tokio driver and the simulator both do no more than that.

mod directory;
mod peers;
mod receiving;
mod sending;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use directory::Directory;
use peers::Peers;
use receiving::Receiving;
use sending::Sending;

use crate::cache::Pages;
use crate::request::{Aux, Grant, KvSlice, RequestId, RequestParams};
use crate::session::{
    Action, Delivery, Direction, Effects, Limits, Pairing, PeerId, Placing, RxSession, SessionId, Source,
    Time, Wait, Write,
};
use crate::wire::{Chunk, Greeting, Message};
use crate::{Error, Result, ensure, error};

/// Deadlines are found by looking at every session, so they are honoured no more finely than this.
const TIMER_STEP: Duration = Duration::from_millis(5);

/// The sessions and peers of one rank.
pub struct Node {
    greeting: Greeting,
    effects: Effects,
    peers: Peers,
    directory: Directory,
    sending: Sending,
    receiving: Receiving,
    serial: u64,
    shut_down: bool,
}

/// What a rank has open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Census {
    /// Sending sessions that have not released their pages.
    pub sending: usize,
    /// Receiving sessions that have not released their pages, or not told every sender their outcome.
    pub receiving: usize,
    /// Requests that a generation rank has claimed, but that this rank's engine has not offered.
    pub unoffered: usize,
    /// Pages of failed requests that a sender may still write.
    pub quarantined_pages: usize,
}

impl Node {
    /// A rank that introduces itself with `greeting`.
    pub fn new(greeting: Greeting, limits: Limits) -> Self {
        Self {
            greeting,
            effects: Effects::new(limits),
            peers: Peers::default(),
            directory: Directory::default(),
            sending: Sending::default(),
            receiving: Receiving::default(),
            serial: 0,
            shut_down: false,
        }
    }

    /// Sets the time of the next input.
    pub fn at(&mut self, now: Time) -> &mut Self {
        self.effects.now = now;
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
        self.sending.deadline().into_iter().chain(self.peers.deadline()).min()
    }

    /// Sends heartbeats, and ends whatever has waited too long.
    pub fn on_time(&mut self) {
        for (peer, error) in self.peers.on_time(&mut self.effects) {
            self.on_disconnected(peer, &error);
        }
        self.sending.on_time(&mut self.effects);
    }

    /// Opens a sending session. The prompt is as long as `pages` are for.
    ///
    /// # Errors
    /// If the request is open already, the pages do not exist, or no aux slot is free.
    pub fn open_send(&mut self, params: &RequestParams, pages: Pages) -> Result<SessionId> {
        let id = self.admit(params)?;
        let source = Source::new(params.tag.clone(), pages, self.greeting.cache.table())?;
        self.sending.open(id, params.attempt, source, &mut self.effects)
    }

    /// Adds a slice to a sending session.
    ///
    /// # Errors
    /// If the slice is malformed. The session goes on as if it had not been given.
    pub fn push_slice(&mut self, id: SessionId, slice: KvSlice) -> Result<()> {
        let table = self.greeting.cache.table();
        self.sending
            .with(id, &mut self.effects, |session, effects| session.push(slice, table, effects))
            .unwrap_or(Ok(()))
    }

    /// Ends a sending session's slices, and supplies its aux.
    pub fn finish(&mut self, id: SessionId, aux: Aux) {
        self.sending.with(id, &mut self.effects, |session, effects| session.finish(aux, effects));
    }

    /// Opens a receiving session: a claim, or with `grant` both steps at once.
    ///
    /// # Errors
    /// If the request is open already, the parameters or the grant are wrong, or no aux slot is free.
    pub fn open_receive(&mut self, params: &RequestParams, grant: Option<Grant>) -> Result<SessionId> {
        let id = self.admit(params)?;
        let endpoint = params.ctx_info_endpoint.as_ref();
        let endpoint =
            endpoint.ok_or_else(|| error!(Invalid, "the request parameters have no ctx_info_endpoint"))?;
        grant.iter().try_for_each(|grant| self.check_grant(grant))?;
        self.receiving.open(id, params, grant, &mut self.effects)?;
        if self.directory.look_up(endpoint, &mut self.effects) {
            self.route(id, Ok(()));
        }
        Ok(id)
    }

    /// Gives a claim its pages.
    ///
    /// # Errors
    /// If the grant is wrong, or the second. The claim stands.
    pub fn grant(&mut self, id: SessionId, grant: Grant) -> Result<()> {
        self.check_grant(&grant)?;
        self.receiving
            .with(id, &mut self.effects, |session, effects| session.grant(grant, effects))
            .unwrap_or(Ok(()))
    }

    /// Ends a session of either kind. With a [`Cancelled`](crate::ErrorKind::Cancelled) error the request
    /// ends on the other side too; with any other the context side keeps it for a retry.
    pub fn abort(&mut self, id: SessionId, error: &Error) {
        self.sending
            .with(id, &mut self.effects, |session, effects| session.close(Err(error.clone()), effects));
        self.receiving.with(id, &mut self.effects, |session, _| session.fail(error));
    }

    /// Refuses new sessions, and fails the open ones.
    pub fn shut_down(&mut self) {
        self.shut_down = true;
        let error = error!(Shutdown, "the transceiver has shut down");
        self.sending.each(&mut self.effects, |session, effects| session.close(Err(error.clone()), effects));
        self.receiving.each(&mut self.effects, |session, _| session.fail(&error));
    }

    /// What is open.
    pub fn census(&self) -> Census {
        let (sending, unoffered) = self.sending.counts();
        Census {
            sending,
            unoffered,
            receiving: self.receiving.len(),
            quarantined_pages: self.receiving.quarantined_pages(),
        }
    }

    /// The connected peers.
    pub fn pairings(&self) -> impl Iterator<Item = &Arc<Pairing>> {
        self.peers.pairings()
    }

    /// Answers [`Action::Discover`].
    pub fn on_discovered(&mut self, endpoint: &str, greeting: Result<Greeting>) {
        let learnt = self.directory.learn(endpoint, greeting, &self.greeting);
        for id in self.receiving.unrouted(endpoint) {
            self.route(id, learnt.clone());
        }
        self.directory.prune();
    }

    /// Numbers a connection that a generation rank has opened.
    ///
    /// # Errors
    /// If there are too many.
    pub fn accept(&mut self) -> Result<PeerId> {
        self.peers.add()
    }

    /// The handshake of a dialled or accepted connection has ended.
    pub fn on_connected(&mut self, peer: PeerId, pairing: Pairing) {
        let pairing = Arc::new(pairing);
        self.peers.connect(peer, pairing.clone(), &self.effects);
        if pairing.direction == Direction::Receive {
            self.receiving.each(&mut self.effects, |session, _| session.on_connected(peer, &pairing));
            // The sessions have passed the refusal on. The next request tries afresh.
            if let Err(refusal) = &pairing.link {
                self.on_disconnected(peer, refusal);
            }
        }
    }

    /// A connection or its link has failed, or could not be made. `error` should name the peer.
    pub fn on_disconnected(&mut self, peer: PeerId, error: &Error) {
        if self.peers.begin_closing(peer) {
            self.directory.forget(peer);
            self.sending
                .each(&mut self.effects, |session, effects| session.on_peer_lost(peer, error, effects));
            self.receiving.each(&mut self.effects, |session, _| session.on_peer_lost(peer, error));
            self.effects.dismissed.remove(&peer);
            self.effects.act(Action::Close(peer));
        }
    }

    /// Nothing that a closed peer did or does can reach our pages any more.
    pub fn on_fenced(&mut self, peer: PeerId) {
        self.receiving.each(&mut self.effects, |session, _| session.on_fenced(peer));
    }

    /// A message has arrived. Chunks and credits belong to the staging pipeline, not here.
    pub fn on_message(&mut self, peer: PeerId, message: Message) {
        let Some(pairing) = self.peers.hear(peer, self.effects.now) else { return };
        let result = match (pairing.direction, message) {
            (_, Message::Heartbeat) => Ok(()),
            (Direction::Send, Message::ToSender(transfer, message)) => {
                let refusal = self.shut_down.then(|| error!(Shutdown, "the transceiver has shut down"));
                let id = self.next_id(transfer.request);
                self.sending.on_message(id, refusal, (peer, &pairing), transfer, message, &mut self.effects)
            }
            (Direction::Receive, Message::ToReceiver(transfer, message)) => {
                let deliver = |session: &mut RxSession| session.on_message(peer, &pairing, message);
                self.receiving.with_transfer(transfer, &mut self.effects, deliver).unwrap_or(Ok(()))
            }
            _ => Err(error!(Protocol, "it sent a message that is not its to send")),
        };
        self.close_on_error(peer, result);
    }

    /// Answers [`Action::Write`]. After an error the link is in doubt: the connection closes without our
    /// word that we are quiet, so that the receiver fences.
    pub fn on_written(&mut self, peer: PeerId, write: &Write, result: Result<Delivery>) {
        if let Err(error) = &result {
            let error = error.clone().context(format_args!("sending to {}", self.peers.name(peer)));
            self.sending
                .each(&mut self.effects, |session, effects| session.on_peer_lost(peer, &error, effects));
            self.on_disconnected(peer, &error);
        }
        let delivery = result.unwrap_or(Delivery::Halted);
        self.sending.with_request(write.transfer.request, &mut self.effects, |session, effects| {
            session.on_written(peer, write, delivery, effects);
        });
    }

    /// Asks where a chunk goes. `None` means nowhere: its request has ended, or it is a repeat or is wrong.
    pub fn place(&mut self, peer: PeerId, chunk: &Chunk) -> Option<Placing> {
        let placing = self
            .receiving
            .with_transfer(chunk.transfer, &mut self.effects, |session| session.place(peer, chunk))?;
        self.close_on_error(peer, placing).flatten()
    }

    /// Ends a [`Placing`]: the chunk is in its pages and visible, or it was given up.
    pub fn on_placed(&mut self, peer: PeerId, chunk: &Chunk, placed: bool) {
        let note = |session: &mut RxSession| session.on_placed(peer, chunk, placed);
        let result = self.receiving.with_transfer(chunk.transfer, &mut self.effects, note).unwrap_or(Ok(()));
        self.close_on_error(peer, result);
    }

    /// Answers [`Action::Watch`].
    pub fn on_signal(&mut self, wait: Wait, fired: Result<()>) {
        match wait {
            Wait::Slice(id, number) => self
                .sending
                .with(id, &mut self.effects, |session, effects| session.on_signal(number, fired, effects)),
            Wait::Grant(id) => {
                self.receiving.with(id, &mut self.effects, |session, _| session.on_signal(fired))
            }
        };
    }

    fn close_on_error<T>(&mut self, peer: PeerId, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.on_disconnected(peer, &error.context(self.peers.name(peer)))).ok()
    }

    fn admit(&mut self, params: &RequestParams) -> Result<SessionId> {
        ensure!(!self.shut_down, Shutdown, "the transceiver has shut down");
        params.check()?;
        let slots = self.effects.limits.aux_slots;
        let used = self.sending.counts().0 + self.receiving.len();
        ensure!(
            used < slots,
            Exhausted,
            "all {slots} aux slots are in use; wait for a request to end, or raise aux_slots"
        );
        Ok(self.next_id(params.id()?))
    }

    fn next_id(&mut self, request: RequestId) -> SessionId {
        self.serial += 1;
        SessionId { request, serial: self.serial }
    }

    fn check_grant(&self, grant: &Grant) -> Result<()> {
        grant.wanted.check_pages(&self.greeting.cache, grant.pages.blocks())
    }

    fn route(&mut self, id: SessionId, discovered: Result<()>) {
        let (directory, peers) = (&mut self.directory, &mut self.peers);
        self.receiving.with(id, &mut self.effects, |session, effects| {
            session.route(discovered.and_then(|()| directory.senders(&session.params, peers, effects)));
        });
    }
}

/// The keys of `map`, so that its entries can be changed and removed one by one.
fn keys<K: Copy, V>(map: &BTreeMap<K, V>) -> Vec<K> {
    map.keys().copied().collect()
}
