//! What can happen to a rank or to a connection.

use std::time::Duration;

use disagg_core::{Node, error};

use super::network::{Connection, RECEIVER, SENDER, State};
use super::{Instance, Label, ProcessState, Rank, Step, World};

impl World {
    /// Freezes a rank: its sockets stay open, and its copies stop halfway.
    pub fn stall(&mut self, rank: Rank) {
        if self.state(rank) == ProcessState::Running {
            self.processes[rank.0].state = ProcessState::Stalled;
        }
    }

    /// Lets a stalled rank go on from where it stopped.
    pub fn resume(&mut self, rank: Rank) {
        let process = &mut self.processes[rank.0];
        if process.state == ProcessState::Stalled {
            process.state = ProcessState::Running;
            self.clock.requeue(std::mem::take(&mut process.parked));
        }
    }

    /// Freezes all ranks at once for a while, as pausing their host would.
    pub fn pause_all(&mut self, pause: Duration) {
        let ranks = (0..self.processes.len()).map(Rank);
        for rank in ranks.clone() {
            self.stall(rank);
        }
        self.run_for(pause);
        for rank in ranks {
            self.resume(rank);
        }
    }

    /// Kills a rank. Its sockets close at once, and its copies run on for a moment.
    pub fn crash(&mut self, rank: Rank) {
        self.resume(rank);
        if self.state(rank) != ProcessState::Running {
            return;
        }
        self.processes[rank.0].state = ProcessState::Dying;
        for index in self.connections_of(rank) {
            self.hang_up(index, 1 - self.side(index, rank));
        }
        let delay = 4 * self.delay();
        self.after(delay, Label::outside(Step::Fault("exit")).with(rank), move |world| {
            world.processes[rank.0].state = ProcessState::Exited;
            for index in world.connections_of(rank) {
                world.try_fence(index);
            }
        });
    }

    /// Kills an instance, and starts it again on the same addresses.
    pub fn restart(&mut self, instance: &Instance) -> Instance {
        for &rank in &instance.ranks {
            self.crash(rank);
        }
        self.start_at(&instance.caches, instance.first_port)
    }

    /// Shuts a rank's node down. A little later its connections close, whether or not the peers have let go.
    pub fn shut_down(&mut self, rank: Rank) {
        self.processes[rank.0].listening = false;
        self.step(rank, Node::shut_down);
        let grace = self.up_to(16 * self.conditions.delay);
        self.after(grace, Label::on(rank, Step::Call("close")), move |world| {
            for index in world.processes[rank.0].peers.clone().into_values() {
                world.disconnect(index, world.side(index, rank), "the transceiver has shut down");
            }
        });
    }

    /// Makes the next piece that a rank copies fail, on each of so many `links` in a row.
    pub fn fail_writes(&mut self, rank: Rank, links: u32) {
        self.processes[rank.0].failing_links = links;
    }

    /// Whether a connection's link is dead, or dies now since its sender's writes are to fail.
    pub(super) fn fails_a_write(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        let failing_links = &mut self.processes[connection.ends[SENDER].rank.0].failing_links;
        if !connection.is_dead && *failing_links > 0 {
            *failing_links -= 1;
            connection.is_dead = true;
        }
        connection.is_dead
    }

    /// Changes the bytes of the next piece that a rank copies, after it has read them.
    pub fn spoil_next_write(&mut self, rank: Rank, spoil: fn(&mut [u8])) {
        self.processes[rank.0].spoils = Some(spoil);
    }

    /// Has a rank refuse new requests.
    pub fn drain(&mut self, rank: Rank) {
        self.step(rank, Node::drain);
    }

    /// Plays an operator who has made sure that a rank's unfenced senders write no more, and evicts them.
    pub fn evict_the_silent(&mut self, rank: Rank) {
        for peer in Vec::from_iter(self.node(rank).unfenced().into_keys()) {
            let is_theirs = |connection: &&mut Connection| {
                let receiver = &connection.ends[RECEIVER];
                receiver.rank == rank && receiver.peer == peer
            };
            let connection = self.connections.iter_mut().find(is_theirs).expect("its connection");
            let sender = &connection.ends[SENDER];
            if self.processes[sender.rank.0].state == ProcessState::Exited
                || (sender.state == State::Closed && connection.copies == 0)
            {
                connection.fenced = true;
                self.step(rank, |node| node.on_fenced(peer));
            }
        }
    }

    /// Loses the connection between two ranks, with all that is on its way. Only those in `told` notice.
    ///
    /// # Panics
    /// If they are not connected.
    pub fn sever(&mut self, a: Rank, b: Rank, told: &[Rank]) {
        self.sever_connection(self.connection(a, b).expect("a connection"), told);
    }

    pub(super) fn sever_connection(&mut self, index: usize, told: &[Rank]) {
        for side in [SENDER, RECEIVER] {
            self.connections[index].ends[side].lose_inbox();
            if told.contains(&self.connections[index].ends[side].rank) {
                self.hang_up(index, side);
            }
        }
        self.connections[index].severed = true;
    }

    /// Breaks the link between two ranks, while their connection works. `noticing` finds out a little later.
    ///
    /// # Panics
    /// If they are not connected.
    pub fn break_link(&mut self, noticing: Rank, other: Rank) {
        let index = self.connection(noticing, other).expect("a connection");
        self.break_link_of(index, self.side(index, noticing));
    }

    pub(super) fn break_link_of(&mut self, index: usize, noticing_side: usize) {
        let connection = &mut self.connections[index];
        if connection.link.is_none() || connection.ends.iter().any(|end| end.state != State::Open) {
            return;
        }
        connection.is_dead = true;
        let rank = connection.ends[noticing_side].rank;
        let peer = connection.ends[noticing_side].peer;
        self.soon(Label::on(rank, Step::Fault("broken link")), move |world| {
            world.step(rank, |node| node.on_link_broken(peer, &error!(PeerLost, "the link has broken")));
        });
    }

    fn connections_of(&self, rank: Rank) -> Vec<usize> {
        let is_ours = |index: &usize| self.connections[*index].ends.iter().any(|end| end.rank == rank);
        (0..self.connections.len()).filter(is_ours).collect()
    }
}
