//! What a driver tells its node: of connections, messages, copies and the time.

use std::sync::Arc;

use super::Node;
use super::sending::Incoming;
use crate::session::{Action, ChecksumJob, Delivery, Direction, Pairing, PeerId, Placing, Wait, Write};
use crate::wire::{Chunk, Greeting, Message, ToSender};
use crate::{Error, Result, error};

impl Node {
    /// Sends heartbeats, and ends whatever has waited too long.
    pub fn on_time(&mut self) {
        for (peer, error) in self.peers.on_time(&mut self.effects) {
            self.on_disconnected(peer, &error);
        }
        for peer in self.peers.idle(&self.effects, |peer, pairing| self.directory.is_preferred(peer, pairing))
        {
            if self.receiving.sessions().any(|session| session.uses(peer)) {
                self.peers.note_use(peer, self.effects.now);
            } else {
                self.on_disconnected(peer, &error!(PeerLost, "the connection was idle"));
            }
        }
        self.sending.on_time(&mut self.effects);
    }

    /// Answers [`Action::Discover`].
    pub fn on_discovered(&mut self, endpoint: &str, greeting: Result<Greeting>) {
        let discovered = self.directory.learn(endpoint, greeting, &self.greeting);
        for id in self.receiving.unrouted(endpoint) {
            self.route(id, discovered.clone());
        }
        self.route_warmups(endpoint, &discovered);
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
        if !self.peers.connect(peer, pairing.clone(), &self.effects) {
            return self.effects.act(Action::Close(peer));
        }
        if pairing.direction == Direction::Receive {
            self.receiving.each(&mut self.effects, |session, _| session.on_connected(peer, &pairing));
            self.warmups.on_peer(peer, pairing.link.as_ref().err(), &mut self.effects);
            // The sessions have passed the refusal on. The next request tries afresh.
            if let Err(refusal) = &pairing.link {
                self.on_disconnected(peer, refusal);
            }
        }
    }

    /// A connection has failed, or could not be made. `error` should name the peer.
    pub fn on_disconnected(&mut self, peer: PeerId, error: &Error) {
        if self.peers.begin_closing(peer) {
            self.directory.forget(peer);
            self.sending
                .each(&mut self.effects, |session, effects| session.on_peer_lost(peer, error, effects));
            self.receiving.each(&mut self.effects, |session, _| session.on_peer_lost(peer, error));
            self.warmups.on_peer(peer, Some(error), &mut self.effects);
            self.effects.dismissed.remove(&peer);
            self.effects.act(Action::Send(peer, Message::Closing(error.clone())));
            self.effects.act(Action::Close(peer));
        }
    }

    /// Nothing that a closed peer did or does can reach our pages any more.
    pub fn on_fenced(&mut self, peer: PeerId) {
        self.receiving.each(&mut self.effects, |session, _| session.on_fenced(peer));
    }

    /// A message has arrived. Chunks and credits belong to the staging pipeline, not here.
    pub fn on_message(&mut self, peer: PeerId, message: Message) {
        let Some(pairing) = self.peers.note_message(peer, self.effects.now) else { return };
        let is_broken = self.effects.broken.contains(&peer);
        let result = match (pairing.direction, message) {
            (_, Message::Heartbeat) => Ok(()),
            (_, Message::Closing(reason)) => Err(error!(PeerLost, "it closed the connection: {reason}")),
            (Direction::Send, Message::Broken(error)) => return self.on_link_broken(peer, &error),
            (Direction::Receive, Message::Broken(error)) => return self.relink(peer, &pairing, error),
            (Direction::Send, Message::Relinking) if is_broken => return self.on_relinking(peer),
            // The receiver will make it again on the next connection.
            (Direction::Send, Message::ToSender(_, ToSender::Claim(_))) if is_broken => Ok(()),
            (Direction::Send, Message::ToSender(transfer, message)) => {
                let refusal = self.phase.refusal();
                let id = self.next_id(transfer.key());
                let incoming = Incoming { peer, pairing: &pairing, transfer, message };
                self.sending.on_message(id, refusal, incoming, &mut self.effects)
            }
            (Direction::Receive, Message::ToReceiver(transfer, message)) => self
                .receiving
                .with_transfer(transfer, &mut self.effects, |session, effects| {
                    session.on_message(peer, &pairing, message, effects)
                })
                .unwrap_or(Ok(())),
            _ => Err(error!(Protocol, "it sent a message that is not its to send")),
        };
        self.close_on_error(peer, result);
    }

    /// Answers [`Action::Write`].
    ///
    /// A write that has failed may still be in the network. So it breaks the link, after which no
    /// [`Quiet`](crate::wire::ToReceiver::Quiet) is sent, and the receiver has to fence before it reuses its pages.
    pub fn on_written(&mut self, peer: PeerId, write: &Write, result: Result<Delivery>) {
        if let Err(error) = &result {
            self.on_link_broken(peer, error);
        }
        let delivery = result.unwrap_or(Delivery::Halted);
        self.sending.with_request(write.transfer.key(), &mut self.effects, |session, effects| {
            session.on_written(peer, write, delivery, effects);
        });
    }

    /// Asks where a chunk goes. `None` means nowhere: its request has ended, or it is a repeat or is wrong.
    pub fn place(&mut self, peer: PeerId, chunk: &Chunk) -> Option<Placing> {
        let placing = self
            .receiving
            .with_transfer(chunk.transfer, &mut self.effects, |session, _| session.place(peer, chunk))?;
        self.close_on_error(peer, placing).flatten()
    }

    /// Ends a [`Placing`]: the chunk is in its pages and visible, or it was given up.
    pub fn on_placed(&mut self, peer: PeerId, chunk: &Chunk, placed: bool) {
        let result = self.receiving.with_transfer(chunk.transfer, &mut self.effects, |session, effects| {
            session.on_placed(peer, chunk, placed, effects)
        });
        self.close_on_error(peer, result.unwrap_or(Ok(())));
    }

    /// Answers [`Action::Checksum`], with one checksum for each cell. After a halt they may be too few.
    pub fn on_checksummed(&mut self, job: &ChecksumJob, sums: Result<Vec<u32>>) {
        let effects = &mut self.effects;
        let transfer = job.transfer;
        match job.direction {
            Direction::Send => self.sending.with_request(transfer.key(), effects, |session, effects| {
                session.on_checksummed(job, sums, effects)
            }),
            Direction::Receive => self
                .receiving
                .with_transfer(transfer, effects, |session, _| session.on_checksummed(job, sums)),
        };
    }

    /// Answers [`Action::PollSignal`].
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

    /// Gives the value of `result`. An error is the peer's fault, so it closes the connection.
    fn close_on_error<T>(&mut self, peer: PeerId, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                let error = error.context(self.peers.name(peer));
                self.on_disconnected(peer, &error);
                None
            }
        }
    }
}
