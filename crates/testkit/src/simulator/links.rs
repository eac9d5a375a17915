//! The ways that bytes take, each as slow and as disorderly as its contract allows.

use std::ops::Range;

use disagg_core::session::{ChecksumJob, Delivery, LinkFacts, Path, PeerId, Write};
use disagg_core::{Result, error};

use super::network::{Connection, RECEIVER, SENDER, State};
use super::{Label, ProcessState, Rank, Step, World};

/// A kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The sender writes through a mapping. Only its release guard or its exit fences it.
    Mapped,
    /// Like `Mapped`, but the sender's copies are armed behind their signals, as on a GPU.
    Armed,
    /// The sender writes most slices page to page, and stages the rest, or a part of them. The receiver can fence it.
    OneSided,
    /// Like `OneSided`, but only the sender's release guard or the operator can say that it has stopped. It is heavy.
    Unfenced,
    /// The receiver places chunks, which come in any order.
    Staged,
}

impl Link {
    /// Every kind.
    pub const ALL: [Self; 5] = [Self::Mapped, Self::Armed, Self::OneSided, Self::Unfenced, Self::Staged];

    pub(super) fn facts(self) -> LinkFacts {
        let direct = match self {
            Self::Mapped | Self::Armed => Some(Path::Mapped),
            Self::OneSided | Self::Unfenced => Some(Path::Direct),
            Self::Staged => None,
        };
        let mut facts = LinkFacts::new("simulated", direct, Path::Staged);
        facts.arms = self == Self::Armed;
        facts.is_heavy = self == Self::Unfenced;
        facts
    }
}

/// A direct write that is under way.
pub(super) struct DirectWrite {
    connection: usize,
    write: Write,
    /// What is left of the slice's packed order.
    pieces: Vec<Range<u64>>,
    /// Where its part of the slice ends. Any rest is staged afterwards.
    direct_bytes: u64,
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
        let len = write.source.len();
        let direct_bytes = match self.connections[connection].link.expect("a link for a write") {
            Link::Mapped | Link::Armed => len,
            Link::OneSided | Link::Unfenced => match self.rng.u32(..100) {
                ..20 => 0,
                20..40 => self.rng.u64(..len),
                _ => len,
            },
            Link::Staged => 0,
        };
        self.connections[connection].copies += 1;
        if direct_bytes == 0 {
            self.stage(connection, write, 0);
        } else {
            let pieces = self.draw_pieces(0..direct_bytes);
            let copy = DirectWrite { connection, write, pieces, direct_bytes };
            if copy.write.trigger.is_some() {
                self.traffic.armed_copies += 1;
                self.armed.push(copy);
            } else {
                self.move_next_piece_soon(copy);
            }
        }
    }

    /// Starts those whose signals have fired, whether or not their nodes know that yet, and calls off the halted ones.
    pub(super) fn start_armed_copies(&mut self) {
        for copy in std::mem::take(&mut self.armed) {
            if copy.write.trigger.as_ref().is_some_and(|trigger| trigger.signal.fired() == Ok(true)) {
                self.move_next_piece_soon(copy);
            } else if copy.write.halt.is_set() {
                self.end_write(copy.connection, copy.write, Ok(Delivery::Halted));
            } else {
                self.armed.push(copy);
            }
        }
    }

    /// Tells the receiver that the link is fenced, if it has closed its end and the sender cannot reach its pages.
    pub(super) fn try_fence(&mut self, index: usize) {
        let Connection { ends: [sender, receiver], link: Some(link), copies, .. } = &self.connections[index]
        else {
            return;
        };
        let has_released = sender.state == State::Closed && *copies == 0;
        let is_proved = match link {
            Link::Mapped | Link::Armed => has_released || self.state(sender.rank) == ProcessState::Exited,
            Link::Unfenced => has_released && !self.connections[index].severed,
            Link::OneSided | Link::Staged => true,
        };
        if receiver.state != State::Closed || !is_proved {
            return;
        }
        let rank = receiver.rank;
        let peer = receiver.peer;
        self.soon(Label::on(rank, Step::Fence).with(sender.rank), move |world| {
            if !world.connections[index].fenced {
                world.connections[index].fenced = true;
                world.step(rank, |node| node.on_fenced(peer));
            }
        });
    }

    /// Reads the pages some time later, as a driver would.
    pub(super) fn checksum(&mut self, rank: Rank, job: ChecksumJob) {
        self.soon(Label::on(rank, Step::Checksum).about(job.transfer.request), move |world| {
            let sums = world.sum_pages(rank, &job);
            world.step(rank, |node| node.on_checksummed(&job, Ok(sums)));
        });
    }

    pub(super) fn label(&self, connection: usize, write: &Write, step: Step) -> Label {
        let [sender, receiver] = &self.connections[connection].ends;
        Label::on(sender.rank, step).with(receiver.rank).about(write.transfer.request)
    }

    /// Cuts a slice in two to four, which move in any order.
    pub(super) fn draw_pieces(&mut self, Range { start, end }: Range<u64>) -> Vec<Range<u64>> {
        let size = (end - start).div_ceil(self.rng.u64(2..=4));
        let mut pieces: Vec<_> =
            (start..end).step_by(size as usize).map(|at| at..end.min(at + size)).collect();
        self.rng.shuffle(&mut pieces);
        pieces
    }

    /// A halt only saves time, so a copy may well ignore it.
    pub(super) fn heeds_halt(&mut self, write: &Write) -> bool {
        write.halt.is_set() && self.chance(30)
    }

    pub(super) fn read_piece(&mut self, rank: Rank, write: &Write, piece: Range<u64>) -> Vec<u8> {
        let mut bytes = self.read_pages(rank, write, piece);
        if let Some(spoil) = self.processes[rank.0].spoils.take() {
            spoil(&mut bytes);
        }
        bytes
    }

    pub(super) fn end_write(&mut self, index: usize, write: Write, result: Result<Delivery>) {
        let connection = &mut self.connections[index];
        let rank = connection.ends[SENDER].rank;
        let peer = connection.ends[SENDER].peer;
        connection.copies -= 1;
        self.try_fence(index);
        self.soon(self.label(index, &write, Step::Copied), move |world| {
            world.step(rank, |node| node.on_written(peer, &write, result));
        });
    }

    fn move_next_piece_soon(&mut self, copy: DirectWrite) {
        self.soon(self.label(copy.connection, &copy.write, Step::Piece), |world| world.move_piece(copy));
    }

    fn move_piece(&mut self, mut copy: DirectWrite) {
        let Connection { ends: [ref sender, _], link, fenced, .. } = self.connections[copy.connection];
        let rank = sender.rank;
        if self.heeds_halt(&copy.write) {
            return self.end_write(copy.connection, copy.write, Ok(Delivery::Halted));
        }
        if fenced && link == Some(Link::OneSided) {
            let error = error!(PeerLost, "the receiver has revoked its keys");
            return self.end_write(copy.connection, copy.write, Err(error));
        }
        let piece = copy.pieces.pop().expect("a slice that is not empty");
        let bytes = self.read_piece(rank, &copy.write, piece.clone());
        if self.fails_a_write(copy.connection) {
            if link == Some(Link::OneSided) {
                self.land_late(&copy, piece, bytes);
            }
            return self.end_write(
                copy.connection,
                copy.write,
                Err(error!(Device, "the link failed a write")),
            );
        }
        self.land(copy.connection, &copy.write, piece, &bytes);
        if !copy.pieces.is_empty() {
            self.move_next_piece_soon(copy);
        } else if copy.direct_bytes < copy.write.source.len() {
            let DirectWrite { connection, write, direct_bytes, .. } = copy;
            self.stage(connection, write, direct_bytes);
            // The request may have ended meanwhile, and nothing else would take its chunks out again.
            self.drop_halted_chunks(rank);
        } else {
            self.end_write(copy.connection, copy.write, Ok(Delivery::Direct));
        }
    }

    fn land(&mut self, connection: usize, write: &Write, piece: Range<u64>, bytes: &[u8]) {
        let destination = write.destination.as_ref().expect("a destination on a direct link");
        let rank = self.connections[connection].ends[RECEIVER].rank;
        self.write_pages(rank, write.transfer, destination, piece, bytes);
    }

    /// A one-sided write that has failed may still be in the network, until the receiver fences.
    fn land_late(&mut self, copy: &DirectWrite, piece: Range<u64>, bytes: Vec<u8>) {
        let connection = copy.connection;
        let write = copy.write.clone();
        let delay = 4 * self.delay();
        self.after(
            delay,
            Label { rank: None, ..self.label(connection, &write, Step::Piece) },
            move |world| {
                if !world.connections[connection].fenced {
                    world.land(connection, &write, piece, &bytes);
                }
            },
        );
    }
}
