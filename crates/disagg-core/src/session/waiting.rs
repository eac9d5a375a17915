//! What an open session waits for, and since when: for an operator, and for the metrics.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::{Direction, SessionState, Time};
use crate::request::RequestId;

/// What keeps a request from going on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Awaited {
    /// First contact with the context instance, or a new link in place of a broken one.
    Connection,
    /// The context engine, which has not opened a request that was claimed.
    Offer,
    /// A generation rank's claim.
    Claim,
    /// Another attempt, after one has ended.
    Retry,
    /// The generation engine's pages.
    Grant,
    /// The signal that the granted pages are idle.
    Consumer,
    /// Prefill: the next slice, its signal, or the aux.
    Producer,
    /// Bytes that are being sent.
    Wire,
    /// A context rank's bytes or aux.
    Sender,
    /// A checksum that is being computed.
    Checksum,
    /// The receiver's word that all has arrived.
    Confirmation,
    /// After the outcome: copies on this rank that still touch the pages.
    Copies,
    /// Proof that a closed link can write nothing more. After the outcome, the pages are in quarantine until then.
    Fence,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Connection => "a connection",
            Self::Offer => "the context engine to open it",
            Self::Claim => "a claim",
            Self::Retry => "a retry",
            Self::Grant => "a grant of pages",
            Self::Consumer => "its pages to be idle",
            Self::Producer => "prefill",
            Self::Wire => "its bytes to be sent",
            Self::Sender => "the sender",
            Self::Checksum => "a checksum",
            Self::Confirmation => "confirmation",
            Self::Copies => "its copies to end",
            Self::Fence => "proof that the sender has stopped",
        })
    }
}

/// One session that has not ended, or still holds pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OpenRequest {
    /// Its request.
    pub id: RequestId,
    /// This rank's part in it.
    pub direction: Direction,
    /// How far it has come.
    pub state: SessionState,
    /// What it waits for.
    pub awaits: Awaited,
    /// The peer that this concerns, if any.
    pub peer: Option<String>,
    /// For how long it has made no progress.
    pub waited: Duration,
    /// Whether it only waits for its turn in an engine: for pages, or for its prefill to begin.
    pub queued: bool,
}

impl fmt::Display for OpenRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, awaits, waited, .. } = self;
        let verb = if self.direction == Direction::Send { "sending" } else { "receiving" };
        write!(f, "{verb} request {id} has waited {waited:.1?} for {awaits}")?;
        if let Some(peer) = &self.peer {
            write!(f, ": {peer}")?;
        }
        Ok(())
    }
}

/// Times one wait after another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Waiting {
    pub awaits: Awaited,
    pub since: Time,
}

impl Waiting {
    /// Gives the wait that has ended, if `awaits` is another.
    pub fn turn(&mut self, awaits: Awaited, now: Time) -> Option<(Awaited, Duration)> {
        let ended = (self.awaits, now.saturating_sub(self.since));
        (self.awaits != awaits).then(|| *self = Self { awaits, since: now }).map(|()| ended)
    }
}
