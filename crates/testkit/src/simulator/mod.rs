//! Many ranks' production [`Node`]s in one thread, on a virtual clock.
//!
//! A [`World`] plays each rank's driver, network, links and engine. It checks as it goes that no released
//! page is touched and that success means the right bytes, and it panics with a trace when either fails.
//! Script one by hand, or let [`run_schedule`] draw everything from a seed.

mod checks;
mod chunks;
mod clock;
mod engine;
mod faults;
mod links;
mod memory;
mod mistakes;
mod network;
mod schedule;
mod script;
mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use disagg_core::Node;
use disagg_core::cache::Occupancy;
use disagg_core::session::{Action, Limits, Note, PeerId, SessionId, Time};
use disagg_core::staging::RingShape;
use disagg_core::topology::{InstanceId, RankId};
use disagg_core::wire::Greeting;
use fastrand::Rng;

pub use clock::{Hold, Label, Step};
pub use engine::{DeviceWork, Request, Session};
pub use links::Link;
pub use network::Traffic;
pub use schedule::run_schedule;
pub use tally::Tally;

use crate::cases;
use clock::{Clock, Event};
use engine::{PendingSignal, SessionRecord};
use links::DirectWrite;
use memory::{Memory, Unpinned};
use network::{Connection, Tamper};

const PORTS_PER_INSTANCE: u16 = 1024;

/// What a [`World`] is like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conditions {
    /// The limits of every rank.
    pub limits: Limits,
    /// Each connection draws one of these.
    pub links: Vec<Link>,
    /// The staging ring of every link.
    pub ring: RingShape,
    /// The most that a message or a piece of a copy usually takes. One in sixteen takes up to eight times that.
    pub delay: Duration,
    /// How many of a hundred messages and chunks arrive twice.
    pub repeats: u32,
    /// Whether the ranks want checksums.
    pub checksums: bool,
}

impl Conditions {
    /// Links of one kind, a lease of 30 s, a transfer timeout of 5 s and a peer timeout of 10 s.
    pub fn over(link: Link) -> Self {
        let [lease, transfer_timeout, peer_timeout] = [30, 5, 10].map(Duration::from_secs);
        let limits =
            Limits { lease, transfer_timeout, peer_timeout, idle_timeout: 20 * lease, aux_slots: 64 };
        Self {
            limits,
            links: vec![link],
            ring: RingShape::new(8, 8, 1 << 20),
            delay: Duration::from_millis(1),
            repeats: 0,
            checksums: false,
        }
    }
}

/// One process. A restart makes a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(usize);

/// One incarnation of an instance. It can both send and receive.
#[derive(Clone, Debug)]
pub struct Instance {
    /// Its ranks, in order.
    pub ranks: Vec<Rank>,
    caches: cases::Instance,
    first_port: u16,
}

impl Instance {
    /// The ranks of one attention-DP group.
    pub fn group(&self, dp_rank: u32) -> Vec<Rank> {
        let ranks = self.ranks.iter().zip(&self.caches.ranks);
        ranks.filter(|(_, cache)| cache.holding().dp_rank() == dp_rank).map(|(rank, _)| *rank).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ProcessState {
    Running,
    Stalled,
    /// Its sockets have closed, but its copies still run.
    Dying,
    Exited,
}

struct Process {
    node: Node,
    occupancy: Arc<Occupancy>,
    greeting: Greeting,
    memory: Memory,
    state: ProcessState,
    listening: bool,
    /// How many more of its links die at their first write.
    failing_links: u32,
    /// Spoils the next piece that it sends.
    spoils: Option<fn(&mut [u8])>,
    timer_at: Option<Time>,
    /// Indices into [`World::connections`].
    peers: BTreeMap<PeerId, usize>,
    sessions: BTreeMap<SessionId, Session>,
    /// The connections that it makes ahead, until they report.
    warmups: BTreeSet<SessionId>,
    pending_signals: Vec<PendingSignal>,
    /// What fell due during a stall.
    parked: Vec<Event>,
}

/// Ranks, and all that lies between them. The same seed and the same calls give the same run.
pub struct World {
    conditions: Conditions,
    rng: Rng,
    clock: Clock,
    processes: Vec<Process>,
    addresses: BTreeMap<String, Rank>,
    connections: Vec<Connection>,
    /// The copies that wait for their signals.
    armed: Vec<DirectWrite>,
    records: Vec<SessionRecord>,
    unpinned: Unpinned,
    tamper: Option<Tamper>,
    traffic: Traffic,
    instances: u16,
}

impl World {
    /// A world without ranks.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self {
            conditions,
            rng: Rng::with_seed(seed),
            clock: Clock::default(),
            processes: Vec::new(),
            addresses: BTreeMap::new(),
            connections: Vec::new(),
            armed: Vec::new(),
            records: Vec::new(),
            unpinned: Unpinned::default(),
            tamper: None,
            traffic: Traffic::default(),
            instances: 0,
        }
    }

    /// Starts an instance with these caches, on new addresses.
    pub fn start(&mut self, caches: &cases::Instance) -> Instance {
        self.start_at(caches, (self.instances + 1) * PORTS_PER_INSTANCE)
    }

    /// A rank's protocol state.
    pub fn node(&self, rank: Rank) -> &Node {
        &self.processes[rank.0].node
    }

    /// How many of a rank's pages are not in its pool.
    pub fn pages_in_use(&self, rank: Rank) -> usize {
        self.processes[rank.0].memory.pages_in_use()
    }

    fn start_at(&mut self, caches: &cases::Instance, first_port: u16) -> Instance {
        self.instances += 1;
        let roster = Arc::new(caches.roster(InstanceId(self.instances.into()), first_port));
        let mut ranks = Vec::new();
        for (id, cache) in (0..).map(RankId).zip(&caches.ranks) {
            let greeting = Greeting {
                roster: roster.clone(),
                rank: id,
                cache: cache.clone(),
                checksums: self.conditions.checksums,
            };
            let occupancy = Occupancy::of_description(cache.clone()).expect("buffers that share no bytes");
            let rank = Rank(self.processes.len());
            self.addresses.insert(greeting.member().expect("a listed rank").endpoint.clone(), rank);
            self.processes.push(Process {
                node: Node::new(greeting.clone(), self.conditions.limits),
                occupancy,
                greeting,
                memory: Memory::new(cache.clone(), &mut self.rng),
                state: ProcessState::Running,
                listening: true,
                failing_links: 0,
                spoils: None,
                timer_at: None,
                peers: BTreeMap::new(),
                sessions: BTreeMap::new(),
                warmups: BTreeSet::new(),
                pending_signals: Vec::new(),
                parked: Vec::new(),
            });
            ranks.push(rank);
        }
        Instance { ranks, caches: caches.clone(), first_port }
    }

    /// Gives a node one input, and carries out what follows from it.
    fn step<T>(&mut self, rank: Rank, input: impl FnOnce(&mut Node) -> T) -> T {
        let output = input(self.processes[rank.0].node.at(self.clock.now));
        self.carry_out(rank);
        output
    }

    fn carry_out(&mut self, rank: Rank) {
        while let Some(action) = self.processes[rank.0].node.next_action() {
            match action {
                Action::Discover { endpoint } => self.discover(rank, endpoint),
                Action::Dial { peer, endpoint, expected } => self.dial(rank, peer, &endpoint, expected),
                Action::Send(peer, message) => self.send_message(rank, peer, message),
                Action::Close(peer) => self.close(rank, peer),
                Action::Write(peer, write) => self.write(rank, peer, write),
                Action::Checksum(job) => self.checksum(rank, job),
                Action::Note(note) => self.traffic.expired_leases += usize::from(note == Note::LeaseExpired),
                Action::PollSignal(wait, signal, halt) => {
                    self.poll_signal(rank, PendingSignal { wait, signal, halt })
                }
                Action::Report(id, status) => self.report(rank, id, status),
            }
        }
        self.drop_halted_chunks(rank);
        self.start_armed_copies();
        self.take_back_unpinned();
        self.set_timer(rank);
    }

    fn set_timer(&mut self, rank: Rank) {
        let process = &mut self.processes[rank.0];
        let Some(due) = process.node.deadline() else { return };
        if process.timer_at.is_some_and(|at| at <= due) {
            return;
        }
        process.timer_at = Some(due);
        self.after(due.saturating_sub(self.clock.now), Label::on(rank, Step::Timer), move |world| {
            // An earlier timer may have replaced this one.
            if world.processes[rank.0].timer_at == Some(due) {
                world.processes[rank.0].timer_at = None;
                world.step(rank, Node::on_time);
            }
        });
    }

    fn state(&self, rank: Rank) -> ProcessState {
        self.processes[rank.0].state
    }

    fn running_ranks(&self) -> Vec<Rank> {
        (0..self.processes.len())
            .map(Rank)
            .filter(|&rank| self.state(rank) == ProcessState::Running)
            .collect()
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }
}
