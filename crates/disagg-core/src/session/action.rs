//! What the sessions ask their driver to do, and the limits that they work under.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{Awaited, Direction, Path, Status};
use crate::planner::{Area, View};
use crate::request::{RequestId, RequestKey, Signal};
use crate::schedule::Ticket;
use crate::topology::{InstanceId, RankId};
use crate::wire::{Message, ToReceiver, ToSender, TransferId};
use crate::{Error, Halt};

/// The time since some fixed start, on the driver's clock.
pub type Time = Duration;

/// One control connection. The number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u64);

/// One session. The number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId {
    /// Its request.
    pub request: RequestId,
    pub(crate) chosen_nonce: Option<u64>,
    pub(crate) serial: u64,
}

impl SessionId {
    pub(crate) fn new(key: RequestKey, serial: u64) -> Self {
        Self { request: key.id, chosen_nonce: key.chosen_nonce, serial }
    }

    pub(crate) fn key(self) -> RequestKey {
        RequestKey { id: self.request, chosen_nonce: self.chosen_nonce }
    }
}

/// Deadlines and bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How long a request waits for its other half to appear.
    pub lease: Duration,
    /// How long a granted slice may take to arrive.
    pub transfer_timeout: Duration,
    /// How long a peer may be silent. Heartbeats go out several times within it.
    pub peer_timeout: Duration,
    /// How long a connection that this rank dialled may go unused.
    pub idle_timeout: Duration,
    /// How many sessions may be open. Each holds one aux slot.
    pub aux_slots: usize,
}

/// Work for the driver.
pub enum Action {
    /// Fetch the greeting at `endpoint`, and answer with [`Node::on_discovered`](crate::Node::on_discovered).
    Discover {
        /// The instance's advertised address.
        endpoint: String,
    },
    /// Connect, and answer with [`Node::on_connected`](crate::Node::on_connected) or `on_disconnected`.
    Dial {
        /// The new connection's number.
        peer: PeerId,
        /// The rank's address.
        endpoint: String,
        /// Who must answer there.
        expected: (InstanceId, RankId),
    },
    /// Send a message, after those before it.
    Send(PeerId, Message),
    /// Flush and close a connection, fence its link, and then call [`Node::on_fenced`](crate::Node::on_fenced).
    Close(PeerId),
    /// Move a slice, and answer with [`Node::on_written`](crate::Node::on_written).
    Write(PeerId, Write),
    /// Compute a slice's checksums, and answer with [`Node::on_checksummed`](crate::Node::on_checksummed).
    Checksum(ChecksumJob),
    /// Poll a signal, and answer with [`Node::on_signal`](crate::Node::on_signal) unless it is halted.
    PollSignal(Wait, Arc<dyn Signal>, Halt),
    /// Tell the session's owner.
    Report(SessionId, Status),
    /// Tell the metrics.
    Note(Note),
}

/// Something that was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// A slice has been sent to the peer, or has arrived from it.
    Moved(PeerId, u64, Path),
    /// A request has waited this long to go on with the peer.
    Waited(PeerId, Awaited, Duration),
    /// A request's other half did not come.
    LeaseExpired,
}

/// One slice's pages on this rank, which stay pinned until their checksums are known.
#[derive(Clone, Debug)]
pub struct ChecksumJob {
    /// The other side.
    pub peer: PeerId,
    /// This rank's part.
    pub direction: Direction,
    /// Whose it is.
    pub transfer: TransferId,
    /// The slice.
    pub area: Area,
    /// Its pages.
    pub pages: Arc<View>,
    /// Set when the result is not wanted.
    pub halt: Halt,
}

/// What a signal holds back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// A sending session's slice, by its number.
    Slice(SessionId, usize),
    /// A receiving session's grant.
    Grant(SessionId),
}

/// One slice, for one receiver.
#[derive(Clone, Debug)]
pub struct Write {
    /// Whose it is.
    pub transfer: TransferId,
    /// The slice.
    pub area: Area,
    /// Its place in a schedule.
    pub ticket: Ticket,
    /// The sender's pages.
    pub source: Arc<View>,
    /// The receiver's pages, if the link can write to them.
    pub destination: Option<Arc<View>>,
    /// Set when the rest is not wanted.
    pub halt: Halt,
}

/// How a [`Write`] ended. In each case the source is no longer read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Its bytes are in the receiver's pages.
    Direct,
    /// Its bytes have left as chunks, which the receiver places.
    Staged,
    /// It stopped early, and nothing of it will reach the receiver's pages by our doing.
    Halted,
}

/// Permission to put one chunk into its pages, which stay pinned until
/// [`Node::on_placed`](crate::Node::on_placed).
#[derive(Clone, Debug)]
pub struct Placing {
    /// The pages of the chunk's slice.
    pub destination: Arc<View>,
    /// Its place in a schedule.
    pub ticket: Ticket,
    /// Set when the chunk is not wanted.
    pub halt: Halt,
}

/// A session's window on the world.
pub(crate) struct Effects {
    pub now: Time,
    pub limits: Limits,
    pub actions: VecDeque<Action>,
    /// The serials of the transfers that were [dismissed](Self::dismiss), until their receivers' last words.
    pub dismissed: BTreeMap<PeerId, BTreeSet<u64>>,
}

impl Effects {
    pub fn new(limits: Limits) -> Self {
        Self { now: Time::ZERO, limits, actions: VecDeque::new(), dismissed: BTreeMap::new() }
    }

    /// Tells a receiver that its transfer has failed. A grant of its may be on its way, and must never be
    /// served, whatever becomes of the session: the receiver frees those pages once it hears that we are quiet.
    pub fn dismiss(&mut self, peer: PeerId, transfer: TransferId, reason: Error) {
        self.dismissed.entry(peer).or_default().insert(transfer.serial);
        self.tell_receiver(peer, transfer, ToReceiver::Failed(reason));
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn note(&mut self, note: Note) {
        self.act(Action::Note(note));
    }

    pub fn tell_sender(&mut self, peer: PeerId, transfer: TransferId, message: ToSender) {
        self.act(Action::Send(peer, Message::ToSender(transfer, message)));
    }

    pub fn tell_receiver(&mut self, peer: PeerId, transfer: TransferId, message: ToReceiver) {
        self.act(Action::Send(peer, Message::ToReceiver(transfer, message)));
    }
}
