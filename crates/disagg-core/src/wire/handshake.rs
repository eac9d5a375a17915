//! The messages that open a connection.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cache::Description;
use crate::session::RankIdentity;
use crate::staging::RingShape;
use crate::topology::{Member, RankId, Roster};
use crate::{Error, Result, ensure, error};

const MAGIC: &[u8; 8] = b"disagg\r\n";

/// The protocol versions that one side speaks. Its form never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preamble(pub RangeInclusive<u16>);

impl Preamble {
    /// Those of this build.
    pub const OURS: Self = Self(2..=2);
    /// Its size on the wire.
    pub const BYTES: usize = 12;

    /// Its form on the wire.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8..10].copy_from_slice(&self.0.start().to_le_bytes());
        bytes[10..].copy_from_slice(&self.0.end().to_le_bytes());
        bytes
    }

    /// The highest version that both we and the sender of `theirs` speak.
    ///
    /// # Errors
    /// If it is something else than disagg, or no version is common.
    pub fn agree(&self, theirs: [u8; Self::BYTES]) -> Result<u16> {
        ensure!(theirs.starts_with(MAGIC), Protocol, "the peer does not speak disagg's protocol");
        let [oldest, newest] = [8, 10].map(|at| u16::from_le_bytes([theirs[at], theirs[at + 1]]));
        let ours = &self.0;
        let version = newest.min(*self.0.end());
        let older = if newest < *ours.start() { "the peer" } else { "this side" };
        ensure!(
            version >= oldest && ours.contains(&version),
            Mismatch,
            "the protocol versions are {oldest} to {newest} on the peer and {} to {} here; upgrade disagg on {older}",
            ours.start(),
            ours.end()
        );
        Ok(version)
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_common_version_is_chosen() {
        let agree = |ours, theirs| Preamble(ours).agree(Preamble(theirs).to_bytes());
        assert_eq!(agree(1..=3, 2..=5), Ok(3));
        assert_eq!(agree(2..=5, 1..=3), Ok(3));
        let error = agree(1..=1, 2..=3).unwrap_err();
        assert!(
            error.to_string().contains("2 to 3 on the peer and 1 to 1 here; upgrade disagg on this"),
            "{error}"
        );
        assert!(agree(2..=3, 1..=1).is_err());
        assert!(Preamble::OURS.agree(*b"GET / HTTP/1").is_err());
    }
}
