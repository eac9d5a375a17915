//! The ways that bytes take, each as slow and as disorderly as its contract allows.

use std::ops::Range;

use disagg_core::session::{Delivery, Digest, LinkFacts, Path, PeerId, Write};
use disagg_core::wire::{self, Chunk, Message};
use disagg_core::{Result, error};

use super::network::{Connection, RECEIVER, SENDER, State};
use super::{Label, Life, Rank, Step, World};

/// A kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The sender writes through a mapping. Only its farewell or its exit fences it.
    Mapped,
    /// The sender writes most slices page to page, and stages the rest. The receiver can fence it.
    OneSided,
    /// The same, but only the sender's farewell or the operator can say that it has stopped.
    Unfenced,
    /// The receiver places chunks, which come in any order.
    Staged,
}

impl Link {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Mapped, Self::OneSided, Self::Unfenced, Self::Staged];

    pub(super) fn facts(self) -> LinkFacts {
        let direct = match self {
            Self::Mapped => Some(Path::Mapped),
            Self::OneSided | Self::Unfenced => Some(Path::Direct),
            Self::Staged => None,
        };
        LinkFacts::new("simulated", direct, Path::Staged)
    }
}

/// A write that is under way.
struct Copy {
    connection: usize,
    write: Write,
    staged: bool,
    /// What is left of the slice's packed order.
    pieces: Vec<Range<u64>>,
}

impl World {
    pub(super) fn write(&mut self, rank: Rank, peer: PeerId, write: Write) {
        let Some(&connection) = self.processes[rank.0].peers.get(&peer) else {
            return self.soon(Label::on(rank, Step::Copied), move |world| {
                world.step(rank, |node| {
                    node.on_written(peer, &write, Err(error!(PeerLost, "the link is gone")))
                });
            });
        };
        let staged = match self.connections[connection].link.expect("a link for a write") {
            Link::Mapped => false,
            Link::OneSided | Link::Unfenced => self.chance(25),
            Link::Staged => true,
        };
        let len = write.source.len();
        let size = len.div_ceil(self.rng.u64(2..=4));
        let mut pieces: Vec<_> = (0..len).step_by(size as usize).map(|at| at..len.min(at + size)).collect();
        self.rng.shuffle(&mut pieces);
        self.connections[connection].copies += 1;
        self.go_on(Copy { connection, write, staged, pieces });
    }

    /// Tells a receiver that has closed its end, once that is true, that the sender cannot reach its pages.
    pub(super) fn try_fence(&mut self, index: usize) {
        let Connection { ends: [sender, receiver], link: Some(link), copies, .. } = &self.connections[index]
        else {
            return;
        };
        let said_farewell = sender.state == State::Closed && *copies == 0;
        let is_proved = match link {
            Link::Mapped => said_farewell || self.life(sender.rank) == Life::Exited,
            Link::Unfenced => said_farewell && !self.connections[index].severed,
            Link::OneSided | Link::Staged => true,
        };
        if receiver.state != State::Closed || !is_proved {
            return;
        }
        let (rank, peer) = (receiver.rank, receiver.peer);
        self.soon(Label::on(rank, Step::Fence).with(sender.rank), move |world| {
            if !std::mem::replace(&mut world.connections[index].fenced, true) {
                world.step(rank, |node| node.on_fenced(peer));
            }
        });
    }

    /// Reads the pages some time later, as a driver would.
    pub(super) fn digest(&mut self, rank: Rank, digest: Digest) {
        self.soon(Label::on(rank, Step::Digest).about(digest.transfer.request), move |world| {
            let sums = world.sum_pages(rank, &digest);
            world.step(rank, |node| node.on_digested(&digest, Ok(sums)));
        });
    }

    fn label(&self, copy: &Copy, step: Step) -> Label {
        let [sender, receiver] = &self.connections[copy.connection].ends;
        Label::on(sender.rank, step).with(receiver.rank).about(copy.write.transfer.request)
    }

    fn go_on(&mut self, copy: Copy) {
        self.soon(self.label(&copy, Step::Piece), |world| world.move_piece(copy));
    }

    fn move_piece(&mut self, mut copy: Copy) {
        // A halt only saves time, so a copy may well ignore it.
        let halted = copy.write.halt.is_set() && self.chance(30);
        let Connection { ends: [sender, _], link, fenced, .. } = &self.connections[copy.connection];
        let (rank, link, fenced) = (sender.rank, *link, *fenced);
        if halted || (copy.staged && sender.state == State::Closed) {
            return self.end_copy(copy, Ok(Delivery::Halted));
        }
        if fenced && link == Some(Link::OneSided) {
            return self.end_copy(copy, Err(error!(PeerLost, "the receiver has revoked its keys")));
        }
        let piece = copy.pieces.pop().expect("a slice that is not empty");
        let mut bytes = self.read_pages(rank, &copy.write, piece.clone());
        self.processes[rank.0].spoils.take().inspect(|spoil| spoil(&mut bytes));
        if std::mem::take(&mut self.processes[rank.0].next_write_fails) {
            if link == Some(Link::OneSided) && !copy.staged {
                self.land_late(&copy, piece, bytes);
            }
            return self.end_copy(copy, Err(error!(Device, "the link failed a write")));
        }
        match copy.staged {
            true => self.send_chunk(&copy, piece, bytes),
            false => self.land(copy.connection, &copy.write, piece, &bytes),
        }
        match (copy.pieces.is_empty(), copy.staged) {
            (false, _) => self.go_on(copy),
            (true, true) => self.end_copy(copy, Ok(Delivery::Staged)),
            (true, false) => self.end_copy(copy, Ok(Delivery::Direct)),
        }
    }

    fn end_copy(&mut self, copy: Copy, result: Result<Delivery>) {
        let connection = &mut self.connections[copy.connection];
        let (rank, peer) = (connection.ends[SENDER].rank, connection.ends[SENDER].peer);
        connection.copies -= 1;
        self.try_fence(copy.connection);
        self.soon(self.label(&copy, Step::Copied), move |world| {
            world.step(rank, |node| node.on_written(peer, &copy.write, result));
        });
    }

    fn land(&mut self, connection: usize, write: &Write, piece: Range<u64>, bytes: &[u8]) {
        let destination = write.destination.as_ref().expect("a destination on a direct link");
        let rank = self.connections[connection].ends[RECEIVER].rank;
        self.write_pages(rank, write.transfer, destination, piece, bytes);
    }

    /// A one-sided write that has failed may still be in the network, until the receiver fences.
    fn land_late(&mut self, copy: &Copy, piece: Range<u64>, bytes: Vec<u8>) {
        let (connection, write, delay) = (copy.connection, copy.write.clone(), 4 * self.delay());
        self.after(delay, Label { rank: None, ..self.label(copy, Step::Piece) }, move |world| {
            if !world.connections[connection].fenced {
                world.land(connection, &write, piece, &bytes);
            }
        });
    }

    fn send_chunk(&mut self, copy: &Copy, piece: Range<u64>, bytes: Vec<u8>) {
        let (index, Write { transfer, area, .. }) = (copy.connection, copy.write.clone());
        let [sender, receiver] = [SENDER, RECEIVER].map(|side| self.connections[index].ends[side].rank);
        let chunk = Chunk { transfer, area, offset: piece.start, len: piece.end - piece.start, slot: 0 };
        let mut message = Message::Chunk(chunk);
        let times = self.arrivals(sender, &mut message);
        let Ok(Message::Chunk(chunk)) = wire::to_body(&message).and_then(|body| wire::decode(&body)) else {
            panic!("a chunk did not survive the wire");
        };
        for _ in 0..times {
            let (chunk, bytes) = (chunk.clone(), bytes.clone());
            let label = Label::on(receiver, Step::Chunk).with(sender).about(transfer.request);
            self.soon(label, move |world| world.place(index, label, chunk, bytes));
        }
    }

    fn place(&mut self, index: usize, label: Label, chunk: Chunk, bytes: Vec<u8>) {
        let Connection { ends: [_, receiver], severed, .. } = &self.connections[index];
        let (rank, peer) = (receiver.rank, receiver.peer);
        if *severed || receiver.state != State::Open {
            return;
        }
        let Some(placing) = self.step(rank, |node| node.place(peer, &chunk)) else { return };
        self.soon(Label { step: Step::Scatter, ..label }, move |world| {
            let placed = !(placing.halt.is_set() && world.chance(30));
            if placed {
                let range = chunk.offset..chunk.offset + chunk.len;
                world.write_pages(rank, chunk.transfer, &placing.destination, range, &bytes);
            }
            world.step(rank, |node| node.on_placed(peer, &chunk, placed));
        });
    }
}
