//! Control connections: each keeps its own order, and none waits for another.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use disagg_core::session::{Direction, Pairing, PeerId, RankIdentity, Time, rank_name};
use disagg_core::wire::{self, Greeting, Message, ToReceiver, ToSender};
use disagg_core::{Node, Result, error};

use super::chunks::Ring;
use super::{Label, Link, ProcessState, Rank, Step, World};

pub(super) const SENDER: usize = 0;
pub(super) const RECEIVER: usize = 1;

pub(super) type Tamper = Box<dyn FnMut(Rank, &mut Message) -> usize>;

/// What has crossed between the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Connections dialled, apart from those of discovery.
    pub connections: usize,
    /// Messages sent, apart from heartbeats and chunks.
    pub messages: usize,
    /// Bytes read from source pages.
    pub bytes: u64,
    /// Leases that have run out.
    pub expired_leases: usize,
    /// Calls that were refused for a page that another session used.
    pub refused_pages: usize,
    /// Claims that went on from the bytes of a broken link.
    pub resumed_claims: usize,
    /// Copies that were issued ahead of their signals.
    pub armed_copies: usize,
}

pub(super) struct Connection {
    pub ends: [End; 2],
    /// `None` until the handshake, and for ranks that share no data.
    pub link: Option<Link>,
    pub ring: Ring,
    /// The sender's writes that have not ended.
    pub copies: usize,
    pub fenced: bool,
    /// Nothing more gets through.
    pub severed: bool,
    /// Its link carries nothing more, though its messages do get through.
    pub is_dead: bool,
}

pub(super) struct End {
    pub rank: Rank,
    pub peer: PeerId,
    pub state: State,
    /// What errors call the other end.
    name: String,
    inbox: VecDeque<InFlight>,
    /// Whether an event will take the first of the inbox.
    reading: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Opening,
    Open,
    Closed,
}

/// A frame on its way to one end.
struct InFlight {
    due: Time,
    label: Label,
    frame: Frame,
}

enum Frame {
    Welcome(Box<Pairing>),
    Message(Vec<u8>),
    Hangup,
}

impl End {
    fn new(rank: Rank, peer: PeerId, name: String) -> Self {
        Self { rank, peer, state: State::Opening, name, inbox: VecDeque::new(), reading: false }
    }

    pub fn has_only_heartbeats(&self) -> bool {
        self.inbox.iter().all(|sent| sent.label.step == Step::Timer)
    }

    pub fn lose_inbox(&mut self) {
        self.inbox.clear();
    }
}

impl World {
    /// What has crossed so far.
    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Shows `tamper` each message and chunk, with the rank that sends it. It may change the message, and
    /// says how many times it arrives.
    pub fn tamper(&mut self, tamper: impl FnMut(Rank, &mut Message) -> usize + 'static) {
        self.tamper = Some(Box::new(tamper));
    }

    /// Sends a message that `from` never wrote.
    ///
    /// # Panics
    /// If the two are not connected.
    pub fn inject(&mut self, from: Rank, to: Rank, message: Message) {
        let connection = self.connection(from, to).expect("a connection");
        let peer = self.connections[connection].ends[self.side(connection, from)].peer;
        self.send_message(from, peer, message);
    }

    /// Whether a connection between the two is open at both ends.
    pub fn are_connected(&self, a: Rank, b: Rank) -> bool {
        self.connection(a, b).is_some()
    }

    pub(super) fn connection(&self, a: Rank, b: Rank) -> Option<usize> {
        let joins = |Connection { ends, .. }: &Connection| {
            [a, b].iter().all(|rank| ends.iter().any(|end| end.rank == *rank && end.state == State::Open))
        };
        self.connections.iter().position(joins)
    }

    pub(super) fn discover(&mut self, rank: Rank, endpoint: String) {
        let listener = self.addresses.get(&endpoint).copied();
        let answered = Rc::new(Cell::new(false));
        let lost = error!(PeerLost, "the context instance at {endpoint} does not answer");
        let answer = move |world: &mut Self, greeting: Option<Greeting>| {
            // The greeting and the timeout race, and only the first counts.
            if !answered.get() {
                answered.set(true);
                world.step(rank, |node| node.on_discovered(&endpoint, greeting.ok_or(lost)));
            }
        };
        let give_up = answer.clone();
        let timeout = self.conditions.limits.peer_timeout;
        self.after(timeout, Label::on(rank, Step::Timer), |world| give_up(world, None));
        let Some(listener) = listener else { return };
        self.soon(Label::on(listener, Step::Handshake).with(rank), move |world| {
            let process = &world.processes[listener.0];
            let greeting = process.listening.then(|| process.greeting.clone());
            world.soon(Label::on(rank, Step::Handshake).with(listener), |world| answer(world, greeting));
        });
    }

    pub(super) fn dial(&mut self, rank: Rank, peer: PeerId, endpoint: &str, expected: RankIdentity) {
        let listener = self.addresses[endpoint];
        let index = self.connections.len();
        let name = rank_name(Direction::Send, expected.rank, endpoint);
        let ends = [End::new(listener, PeerId(0), String::new()), End::new(rank, peer, name)];
        let ring = Ring::new(self.conditions.ring);
        self.connections.push(Connection {
            ends,
            link: None,
            ring,
            copies: 0,
            fenced: false,
            severed: false,
            is_dead: false,
        });
        self.processes[rank.0].peers.insert(peer, index);
        self.traffic.connections += 1;
        self.after(self.conditions.limits.peer_timeout, Label::on(rank, Step::Timer), move |world| {
            if world.connections[index].ends[RECEIVER].state == State::Opening {
                world.disconnect(index, RECEIVER, "the handshake did not end");
            }
        });
        self.soon(Label::on(listener, Step::Handshake).with(rank), move |world| {
            world.answer(index, expected)
        });
    }

    pub(super) fn send_message(&mut self, rank: Rank, peer: PeerId, mut message: Message) {
        let Some(&index) = self.processes[rank.0].peers.get(&peer) else { return };
        let side = 1 - self.side(index, rank);
        let times = self.arrivals(rank, &mut message);
        let label = label(self.connections[index].ends[side].rank, &message).with(rank);
        if let Message::ToSender(_, ToSender::Claim(claim)) = &message {
            self.traffic.resumed_claims +=
                usize::from(claim.resumed.as_ref().is_some_and(|resumed| resumed.has_begun));
        }
        self.traffic.messages += usize::from(label.step != Step::Timer);
        for _ in 0..times {
            let mut frame = Vec::new();
            wire::encode(&message, &mut frame).expect("a message that fits a frame");
            self.post(index, side, label, Frame::Message(frame));
        }
    }

    /// How many times a message is to arrive.
    pub(super) fn arrivals(&mut self, from: Rank, message: &mut Message) -> usize {
        let repeated = self.chance(self.conditions.repeats);
        let times = match &mut self.tamper {
            Some(tamper) => tamper(from, message),
            None => 1,
        };
        if repeated { 2 * times } else { times }
    }

    pub(super) fn close(&mut self, rank: Rank, peer: PeerId) {
        let Some(index) = self.processes[rank.0].peers.remove(&peer) else { return };
        let side = self.side(index, rank);
        self.connections[index].ends[side].state = State::Closed;
        self.hang_up(index, 1 - side);
        self.try_fence(index);
    }

    /// Lets one end learn, after all that was sent to it, that the connection has closed.
    pub(super) fn hang_up(&mut self, index: usize, side: usize) {
        let [ours, theirs] = [side, 1 - side].map(|side| self.connections[index].ends[side].rank);
        self.post(index, side, Label::on(ours, Step::Hangup).with(theirs), Frame::Hangup);
    }

    pub(super) fn side(&self, index: usize, rank: Rank) -> usize {
        if self.connections[index].ends[SENDER].rank == rank { SENDER } else { RECEIVER }
    }

    fn answer(&mut self, index: usize, expected: RankIdentity) {
        let Connection { ends: [sender, receiver], severed, .. } = &self.connections[index];
        let ranks = [sender.rank, receiver.rank];
        let given_up = *severed || receiver.state == State::Closed;
        let [ours, theirs] = ranks.map(|rank| &self.processes[rank.0]);
        let is_expected = ours.greeting.identity() == expected;
        if given_up || !ours.listening || !is_expected {
            return self.hang_up(index, RECEIVER);
        }
        let mut pairings = [(Direction::Send, ours, theirs), (Direction::Receive, theirs, ours)].map(
            |(direction, ours, theirs)| {
                Pairing::new(direction, &ours.greeting, &theirs.greeting).expect("a pairing")
            },
        );
        if pairings[SENDER].needs_link() {
            let link = self.conditions.links[self.rng.usize(..self.conditions.links.len())];
            for pairing in &mut pairings {
                pairing.link = Ok(link.facts());
            }
            self.connections[index].link = Some(link);
        }
        let [ours, theirs] = pairings;
        let peer = self.step(ranks[SENDER], Node::accept).expect("room for a connection");
        let end = End::new(ranks[SENDER], peer, ours.name.clone());
        self.connections[index].ends[SENDER] = End { state: State::Open, ..end };
        self.processes[ranks[SENDER].0].peers.insert(peer, index);
        let label = Label::on(ranks[RECEIVER], Step::Handshake).with(ranks[SENDER]);
        self.post(index, RECEIVER, label, Frame::Welcome(Box::new(theirs)));
        self.step(ranks[SENDER], |node| node.on_connected(peer, ours));
    }

    fn post(&mut self, index: usize, side: usize, label: Label, frame: Frame) {
        let due = self.now() + self.delay();
        let Connection { ends, severed, .. } = &self.connections[index];
        let unanswered = side == SENDER && ends[side].state == State::Opening;
        if *severed
            || unanswered
            || ends[side].state == State::Closed
            || self.state(ends[side].rank) == ProcessState::Exited
        {
            return;
        }
        self.connections[index].ends[side].inbox.push_back(InFlight { due, label, frame });
        self.keep_reading(index, side);
    }

    fn keep_reading(&mut self, index: usize, side: usize) {
        let end = &mut self.connections[index].ends[side];
        if end.reading {
            return;
        }
        let Some(&InFlight { due, label, .. }) = end.inbox.front() else { return };
        end.reading = true;
        self.after(due.saturating_sub(self.now()), label, move |world| {
            world.read(index, side);
            world.keep_reading(index, side);
        });
    }

    fn read(&mut self, index: usize, side: usize) {
        let end = &mut self.connections[index].ends[side];
        let rank = end.rank;
        let peer = end.peer;
        end.reading = false;
        let Some(InFlight { frame, .. }) = end.inbox.pop_front() else { return };
        if end.state == State::Closed {
            return;
        }
        match frame {
            Frame::Welcome(pairing) => {
                end.state = State::Open;
                self.step(rank, |node| node.on_connected(peer, *pairing));
            }
            Frame::Message(frame) => {
                let message = unframe(&frame).expect("a well-formed message");
                self.step(rank, |node| node.on_message(peer, message));
            }
            Frame::Hangup => self.disconnect(index, side, "the connection closed"),
        }
    }

    pub(super) fn disconnect(&mut self, index: usize, side: usize, why: &str) {
        let end = &self.connections[index].ends[side];
        let peer = end.peer;
        let error = error!(PeerLost, "{}: {why}", end.name);
        self.step(end.rank, |node| node.on_disconnected(peer, &error));
    }
}

fn unframe(frame: &[u8]) -> Result<Message> {
    let (header, body) = frame.split_first_chunk().expect("a header");
    wire::decode(&body[..wire::frame_len(*header, wire::MAX_FRAME_BYTES)?])
}

fn label(to: Rank, message: &Message) -> Label {
    let (transfer, name) = match message {
        Message::ToSender(transfer, message) => (
            transfer,
            match message {
                ToSender::Claim(claim) if claim.grant.is_some() => "grant",
                ToSender::Claim(_) => "claim",
                ToSender::Landed => "landed",
                ToSender::Received => "received",
                ToSender::Withdraw => "withdraw",
                ToSender::Abandon(_) => "abandon",
            },
        ),
        Message::ToReceiver(transfer, message) => (
            transfer,
            match message {
                ToReceiver::Offered(_) => "offered",
                ToReceiver::History(_) => "history",
                ToReceiver::Written(_) => "written",
                ToReceiver::Checksums(..) => "checksums",
                ToReceiver::Aux(_) => "aux",
                ToReceiver::Failed(_) => "failed",
                ToReceiver::Quiet => "quiet",
            },
        ),
        Message::Relay(_) | Message::Heartbeat => return Label::on(to, Step::Timer),
        Message::Broken(_) => return Label::on(to, Step::Message("broken")),
        Message::Relinking => return Label::on(to, Step::Message("relinking")),
        Message::Closing(_) => return Label::on(to, Step::Hangup),
        Message::Chunk(_) | Message::Credit(_) | Message::WantsCompression(_) => {
            return Label::on(to, Step::Message("staging"));
        }
    };
    Label::on(to, Step::Message(name)).about(transfer.request)
}
