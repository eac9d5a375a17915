//! What the sessions ask their driver to do.

use std::sync::Arc;
use std::time::Duration;

use super::{Awaited, Direction, Path, PeerId, RankIdentity, SessionId, Status};
use crate::planner::{Area, View};
use crate::request::Signal;
use crate::schedule::Ticket;
use crate::wire::{Message, TransferId};
use crate::{Halt, Latch};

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
        expected: RankIdentity,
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
    /// Where to begin in the packed order, since a broken link has delivered the rest. It is 0 if there is a destination.
    pub start: u64,
    /// Set when the rest is not wanted.
    pub halt: Halt,
    /// If it is there, the source has not been written yet. Only a link that [arms](super::LinkFacts::arms) gets one.
    pub trigger: Option<Trigger>,
}

/// What a write waits for that is issued ahead of its slice's signal. The copy engine may then *arm* it: queue it behind
/// the signal's event, so that the GPU starts it without the host.
#[derive(Clone)]
pub struct Trigger {
    /// The slice's signal, which has a [stream event](Signal::stream_event).
    pub signal: Arc<dyn Signal>,
    /// Set once the node has heard that the signal has fired.
    pub fired: Latch,
}

impl std::fmt::Debug for Trigger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trigger").field("fired", &self.fired.is_set()).finish_non_exhaustive()
    }
}

/// How a [`Write`] ended. In each case the source is no longer read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Its bytes are in the receiver's pages.
    Direct,
    /// Its bytes have left as chunks, which the receiver places.
    Staged,
    /// Some of its bands were written into the receiver's pages, and then the others left as chunks.
    Mixed {
        /// The size of those that were written.
        direct_bytes: u64,
    },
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
