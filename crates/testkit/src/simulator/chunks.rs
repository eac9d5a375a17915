//! The staged path, with the production ring: its schedule, its chunks and its credits.

use std::cell::RefCell;
use std::rc::Rc;

use disagg_core::schedule::{Piece, Ticket};
use disagg_core::session::{Delivery, Write};
use disagg_core::staging::{Credits, RingShape, SendingRing};
use disagg_core::wire::{self, Chunk, Message};
use disagg_core::{Halt, Result, error};

use super::network::{Connection, RECEIVER, SENDER, State};
use super::{Label, Rank, Step, World};

/// Both ends' accounts of one connection's ring.
pub(super) struct Ring {
    sending: SendingRing<Rc<Slice>>,
    receiving: Credits,
    /// The transfers that may have slices in the schedule.
    queued: Vec<(Ticket, Halt)>,
}

struct Slice {
    write: Write,
    /// How much of it was written into the pages before.
    direct_bytes: u64,
    progress: RefCell<Progress>,
}

struct Progress {
    /// The bytes that have been neither read nor given up.
    open_bytes: u64,
    result: Result<Delivery>,
}

/// A chunk on its way.
struct SentChunk {
    connection: usize,
    label: Label,
    chunk: Chunk,
    bytes: Vec<u8>,
    /// The slot that it holds. A repeat holds none.
    slot: Option<u32>,
}

impl Ring {
    pub fn new(shape: RingShape) -> Self {
        Self { sending: SendingRing::new(shape), receiving: Credits::new(shape.slots()), queued: Vec::new() }
    }
}

impl World {
    /// Sends all of a slice but its first `direct_bytes`.
    pub(super) fn stage(&mut self, connection: usize, write: Write, direct_bytes: u64) {
        let len = write.source.len();
        let delivery = if direct_bytes == 0 { Delivery::Staged } else { Delivery::Mixed { direct_bytes } };
        let start = write.start + direct_bytes;
        let progress = Progress { open_bytes: len - start, result: Ok(delivery) };
        let pieces = self.draw_pieces(start..len);
        let slice = Rc::new(Slice { write, direct_bytes, progress: RefCell::new(progress) });
        let ring = &mut self.connections[connection].ring;
        ring.queued.push((slice.write.ticket, slice.write.halt.clone()));
        for range in pieces {
            ring.sending.push(slice.write.ticket, slice.clone(), range);
        }
        self.fill_slots(connection);
    }

    /// Takes what is no longer wanted out of a rank's schedules, where it could wait for ever for a credit.
    pub(super) fn drop_halted_chunks(&mut self, rank: Rank) {
        for index in 0..self.connections.len() {
            let Connection { ends: [sender, _], ring, .. } = &mut self.connections[index];
            if sender.rank != rank {
                continue;
            }
            if !ring.sending.has_waiting() {
                ring.queued.clear();
            }
            let given_up =
                ring.queued.extract_if(.., |(_, halt)| halt.is_set() || sender.state == State::Closed);
            for piece in Vec::from_iter(given_up.flat_map(|(ticket, _)| ring.sending.remove(ticket))) {
                self.end_chunk(index, &piece, Ok(Delivery::Halted));
            }
        }
    }

    fn fill_slots(&mut self, index: usize) {
        while let Some((slot, piece)) = self.connections[index].ring.sending.next() {
            self.soon(self.label(index, &piece.item.write, Step::Piece), move |world| {
                let result = world.send_chunk(index, slot, &piece);
                world.connections[index].ring.sending.end(slot);
                world.end_chunk(index, &piece, result);
                world.fill_slots(index);
            });
        }
    }

    fn end_chunk(&mut self, index: usize, piece: &Piece<Rc<Slice>>, result: Result<Delivery>) {
        let mut progress = piece.item.progress.borrow_mut();
        progress.open_bytes -= piece.bytes();
        if progress.result.is_ok() && result != Ok(Delivery::Staged) {
            progress.result = result;
        }
        if progress.open_bytes == 0 {
            self.end_write(index, piece.item.write.clone(), progress.result.clone());
        }
    }

    fn send_chunk(&mut self, index: usize, slot: u32, piece: &Piece<Rc<Slice>>) -> Result<Delivery> {
        let write = &piece.item.write;
        let [sender, receiver] = [SENDER, RECEIVER].map(|side| self.connections[index].ends[side].rank);
        if self.heeds_halt(write) || self.connections[index].ends[SENDER].state == State::Closed {
            return Ok(Delivery::Halted);
        }
        let bytes = self.read_piece(sender, write, piece.range.clone());
        if self.connections[index].is_dead {
            // A socket takes bytes that will never arrive.
            return Ok(Delivery::Staged);
        }
        if self.fails_a_write(index) {
            // The pipeline reports this at once, since the other chunks may wait for its credits.
            let error = error!(Device, "the link failed a write");
            let peer = self.connections[index].ends[SENDER].peer;
            self.step(sender, |node| node.on_link_broken(peer, &error));
            return Err(error);
        }
        self.connections[index].ring.sending.announce(slot).expect("a slot that has credit");
        let Write { transfer, area, .. } = write.clone();
        let chunk = Chunk::new(transfer, area, piece.range.clone(), slot);
        let mut message = Message::Chunk(Chunk { direct_bytes: piece.item.direct_bytes, ..chunk });
        let times = self.arrivals(sender, &mut message);
        let Ok(Message::Chunk(chunk)) = wire::to_body(&message).and_then(|body| wire::decode(&body)) else {
            panic!("a chunk did not survive the wire");
        };
        let label = Label::on(receiver, Step::Chunk).with(sender).about(transfer.request);
        for time in 0..times {
            let slot = (time == 0).then_some(slot);
            let sent =
                SentChunk { connection: index, label, chunk: chunk.clone(), bytes: bytes.clone(), slot };
            self.soon(label, |world| world.place(sent));
        }
        Ok(Delivery::Staged)
    }

    fn place(&mut self, sent: SentChunk) {
        let Connection { ends: [_, receiver], severed, is_dead, ring, .. } =
            &mut self.connections[sent.connection];
        if *severed || *is_dead || receiver.state != State::Open {
            return;
        }
        let rank = receiver.rank;
        let peer = receiver.peer;
        if let Some(slot) = sent.slot {
            ring.receiving.spend(slot).expect("a slot that the receiver has emptied");
        }
        let Some(placing) = self.step(rank, |node| node.place(peer, &sent.chunk)) else {
            return self.return_credit(&sent);
        };
        self.soon(Label { step: Step::Scatter, ..sent.label }, move |world| {
            let SentChunk { chunk, bytes, .. } = &sent;
            let placed = !(placing.halt.is_set() && world.chance(30));
            if placed {
                let range = chunk.offset..chunk.offset + chunk.len;
                world.write_pages(rank, chunk.transfer, &placing.destination, range, bytes);
            }
            world.step(rank, |node| node.on_placed(peer, chunk, placed));
            world.return_credit(&sent);
        });
    }

    fn return_credit(&mut self, sent: &SentChunk) {
        let Some(slot) = sent.slot else { return };
        let index = sent.connection;
        let Connection { ends: [sender, receiver], ring, .. } = &mut self.connections[index];
        ring.receiving.repay(slot).expect("a slot that held a chunk");
        let label = Label::on(sender.rank, Step::Message("credit")).with(receiver.rank);
        self.soon(label, move |world| {
            let Connection { ends: [sender, _], severed, ring, .. } = &mut world.connections[index];
            if !*severed && sender.state == State::Open {
                ring.sending.on_credit(slot).expect("a slot that was announced");
                world.fill_slots(index);
            }
        });
    }
}
