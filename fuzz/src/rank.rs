//! A real node with open requests and one peer, and a driver that checks what the node asks of it.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::cache::{Description, Occupancy, Pages};
use disagg_core::planner::View;
use disagg_core::request::{Aux, Grant, KvSlice, RequestParams};
use disagg_core::session::{
    Action, AfterDelivery, Delivery, Direction, HeldGrant, HeldSource, Limits, LinkFacts, Pairing, Path,
    PeerId, RankIdentity, SessionId, SessionState, Write,
};
use disagg_core::wire::{self, Chunk, Greeting, Message};
use disagg_core::{Node, error};

use crate::greetings::BLOCKS;

const PROMPT_TOKENS: u32 = 30;
const LIMITS: Limits = Limits {
    lease: Duration::from_secs(8),
    transfer_timeout: Duration::from_secs(4),
    peer_timeout: Duration::from_secs(16),
    idle_timeout: Duration::from_secs(32),
    aux_slots: 4,
};

pub struct Rank {
    node: Node,
    occupancy: Arc<Occupancy>,
    direction: Direction,
    ours: Greeting,
    theirs: Greeting,
    direct: bool,
    /// The connection that the input speaks on.
    peer: Option<PeerId>,
    /// Every connection that there has been.
    peers: Vec<PeerId>,
    sessions: Vec<SessionId>,
    engine_turns: u32,
    now: Duration,
    /// What it has said to its peer.
    pub outbox: Vec<Message>,
    /// How many of its requests have succeeded.
    pub successes: usize,
}

impl Rank {
    /// Opens two requests. The second has no slice or grant until the [engine](Self::run_engine) gives it.
    pub fn new(direction: Direction, ours: Greeting, theirs: Greeting, direct: bool) -> Self {
        let mut rank = Self {
            node: Node::new(ours.clone(), LIMITS),
            occupancy: Occupancy::of_description(ours.cache.clone()).unwrap(),
            direction,
            ours,
            theirs,
            direct,
            peer: None,
            peers: Vec::new(),
            sessions: Vec::new(),
            engine_turns: 0,
            now: Duration::ZERO,
            outbox: Vec::new(),
            successes: 0,
        };
        for id in [1, 2] {
            let mut params = RequestParams::default().with_id(id);
            params.ctx_info_endpoint = Some("peer:1".into());
            let request = params.id().unwrap();
            let session = match direction {
                Direction::Send => {
                    let source = HeldSource::new(request, pages(), &rank.occupancy);
                    rank.node.open_send(&params, source, AfterDelivery::Release)
                }
                Direction::Receive => {
                    let grant = (id == 1).then(|| HeldGrant::new(request, pages().into(), &rank.occupancy));
                    rank.node.open_receive(&params, grant)
                }
            };
            rank.sessions.push(session.unwrap());
        }
        if direction == Direction::Send {
            rank.node.push_slice(rank.sessions[0], KvSlice::all()).unwrap();
            rank.node.finish(rank.sessions[0], Aux::first_token(7));
            rank.accept();
        }
        rank.answer();
        rank
    }

    pub fn hear(&mut self, message: Message) {
        let Some(peer) = self.peer else { return };
        match message {
            Message::Chunk(chunk) => {
                if let Some(placing) = self.node.place(peer, &chunk) {
                    assert!(chunk.offset + chunk.len <= placing.destination.len());
                    assert_inside(&placing.destination, &self.ours.cache);
                    self.node.on_placed(peer, &chunk, true);
                }
            }
            Message::Relinking if self.direction == Direction::Send => {
                self.node.on_message(peer, Message::Relinking);
                self.accept();
            }
            message => self.node.on_message(peer, message),
        }
    }

    /// Takes the second request one step on. A refusal is as good an answer as any.
    pub fn run_engine(&mut self) {
        let node = &mut self.node;
        let id = self.sessions[1];
        match (self.direction, self.engine_turns) {
            (Direction::Receive, _) => {
                let grant = Grant::new(pages()).cached_tokens(9);
                drop(node.grant(id, HeldGrant::new(id.request, grant, &self.occupancy)))
            }
            (Direction::Send, 0) => drop(node.push_slice(id, KvSlice::chunk(8..13))),
            (Direction::Send, 1..4) => {
                drop(node.push_slice(id, KvSlice::layer(self.engine_turns - 1).tokens(13..PROMPT_TOKENS)))
            }
            (Direction::Send, _) => node.finish(id, Aux::first_token(7).with_user([1, 2])),
        }
        self.engine_turns += 1;
    }

    pub fn cancel(&mut self) {
        self.node.abort(self.sessions[1], &error!(Cancelled, "by the engine"));
    }

    pub fn break_link(&mut self) {
        if let Some(peer) = self.peer {
            self.node.on_link_broken(peer, &error!(PeerLost, "its card has failed"));
        }
    }

    pub fn wait(&mut self) {
        self.now += Duration::from_secs(3);
        self.node.at(self.now).on_time();
    }

    /// Carries out the actions so far. Until then, writes and checksums are in flight.
    pub fn answer(&mut self) {
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Discover { endpoint } => self.node.on_discovered(&endpoint, Ok(self.theirs.clone())),
                Action::Dial { peer, expected: RankIdentity { rank, .. }, .. } => {
                    self.peers.push(peer);
                    if rank == self.theirs.rank {
                        self.connect(peer);
                    }
                }
                Action::Send(_, message) => {
                    self.outbox.push(wire::decode(&wire::to_body(&message).unwrap()).unwrap())
                }
                Action::Close(peer) => self.node.on_fenced(peer),
                Action::Write(peer, write) => self.write(peer, &write),
                Action::Checksum(job) => {
                    assert_inside(&job.pages, &self.ours.cache);
                    self.node.on_checksummed(&job, Ok(vec![0; job.pages.cell_count()]));
                }
                Action::Report(_, status) => {
                    self.successes +=
                        usize::from(status.state == SessionState::FullyTransferred && status.released)
                }
                Action::PollSignal(..) | Action::Note(_) => {}
            }
        }
    }

    /// Whatever the peer has said, every page comes back once it is gone.
    pub fn shut_down(&mut self) {
        // Describing the open sessions must not panic, whatever state the peer has left them in.
        self.node.open_requests().for_each(drop);
        self.node.shut_down();
        for &peer in &self.peers {
            self.node.on_disconnected(peer, &error!(PeerLost, "the input has ended"));
        }
        self.answer();
        assert_eq!(self.node.census(), Default::default());
    }

    fn accept(&mut self) {
        let Ok(peer) = self.node.accept() else { return };
        self.peers.push(peer);
        self.connect(peer);
    }

    fn connect(&mut self, peer: PeerId) {
        match Pairing::new(self.direction, &self.ours, &self.theirs) {
            Ok(mut pairing) => {
                if pairing.needs_link() {
                    pairing.link =
                        Ok(LinkFacts::new("fuzz", self.direct.then_some(Path::Direct), Path::Staged));
                }
                self.peer = Some(peer);
                self.node.on_connected(peer, pairing);
            }
            Err(error) => self.node.on_disconnected(peer, &error),
        }
    }

    fn write(&mut self, peer: PeerId, write: &Write) {
        assert_inside(&write.source, &self.ours.cache);
        let delivery = if let Some(destination) = &write.destination {
            assert_inside(destination, &self.theirs.cache);
            assert!(write.source.pairs_with(destination));
            Delivery::Direct
        } else {
            let transfer = write.transfer;
            let len = write.source.len() / 2;
            let half =
                |offset| Message::Chunk(Chunk::new(transfer, write.area.clone(), offset..offset + len, 0));
            self.outbox.extend([0, len].map(half));
            Delivery::Staged
        };
        self.node.on_written(peer, write, Ok(delivery));
    }
}

fn pages() -> Pages {
    Pages::new(PROMPT_TOKENS, [0..BLOCKS / 2, 0..BLOCKS / 2, 0..1])
}

fn assert_inside(view: &View, cache: &Description) {
    assert!(view.reach().iter().enumerate().all(|(region, end)| *end <= cache.region_bytes()[region]));
}
