//! The first frames of a control connection: who the two ranks are, and which link they can make.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cache::Description;
use crate::session::RankIdentity;
use crate::staging::RingShape;
use crate::topology::{Member, RankId, Roster};
use crate::{Error, Result, error};

/// Who a rank is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    /// Its instance.
    pub roster: Arc<Roster>,
    /// Its place there.
    pub rank: RankId,
    /// Its cache.
    pub cache: Arc<Description>,
    /// Whether it wants checksums. They are used if either side does.
    pub checksums: bool,
}

impl Greeting {
    /// Who greets.
    pub fn identity(&self) -> RankIdentity {
        RankIdentity { instance: self.roster.instance(), rank: self.rank }
    }

    /// Its line in the roster.
    ///
    /// # Errors
    /// If the roster lacks the rank, or disagrees with its cache.
    pub fn member(&self) -> Result<&Member> {
        match self.roster.member(self.rank) {
            Some(member) if *member == self.cache.member(member.endpoint.clone()) => Ok(member),
            _ => Err(error!(Protocol, "rank {} is not the one that its roster lists", self.rank)),
        }
    }
}

/// The first frame of the rank that dials.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hello {
    /// Answer with a [`Greeting`] and close.
    Discover,
    /// Answer with a [`Greeting`] and set up a link.
    Pair(Greeting),
}

/// The links that a rank can make. Both send one after the greetings, unless they have nothing to move.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkOffer {
    /// Its transports, best first. The receiver's order decides.
    pub transports: Vec<String>,
    /// Whether its settings name them, rather than leave the choice to `auto`.
    pub named: bool,
    /// Whether it refuses to fall back.
    pub strict: bool,
    /// Whether its cache is on a GPU.
    pub on_gpu: bool,
    /// Whether it lets the sender write to the receiver's pages.
    pub direct: bool,
    /// The largest ring that it wants.
    pub ring: RingShape,
    /// Whether that is a small one, since the rank has many links.
    pub is_narrow: bool,
    /// Whether it allows more sockets than the ring has streams, since the peer may be far and `streams` is not set.
    pub allows_more_sockets: bool,
    /// Its transfer timeout, if it has one. A link may stand still for the shorter of the two.
    pub timeout_ms: Option<u64>,
    /// The transports that have failed between the two of late. Only the receiver keeps this account.
    pub failures: Vec<LinkFailure>,
    /// Whether the two have a link already, and only look for a better one. It is then no fault if there is none.
    pub is_upgrade: bool,
}

/// A transport that has failed between two ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkFailure {
    /// Its name.
    pub transport: String,
    /// Its latest failure.
    pub reason: Error,
    /// Which of its choices of network cards to try next. The best is 0.
    pub card_turn: u32,
}

/// One step in trying a transport.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkStep {
    /// Something that one end of the transport tells the other.
    Relay(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This end is ready.
    Ready,
    /// This end is ready, but its link takes a GPU's bytes through the host. The other transports are tried first.
    LastResort,
    /// This end cannot use the transport.
    Failed(Error),
}
