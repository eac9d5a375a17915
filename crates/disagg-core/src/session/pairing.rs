//! What two ranks work out from each other's greetings. Both arrive at the same.

use std::sync::Arc;

use super::{DpGroup, DpRank, Path, RankIdentity};
use crate::cache::Description;
use crate::planner::{Plan, Routing};
use crate::topology::RankId;
use crate::wire::Greeting;
use crate::wire::channel::Terms;
use crate::{Error, Result, error};

/// This rank's part on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// It was dialled, and sends.
    Send,
    /// It dialled, and receives.
    Receive,
}

/// How a link carries a pair's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkFacts {
    /// The transport's name.
    pub transport: String,
    /// The path of direct writes, if the sender can reach the receiver's pages at all.
    pub direct: Option<Path>,
    /// The path of chunks.
    pub staged: Path,
    /// Whether the sender can queue a copy behind its slice's [stream event](crate::request::Signal::stream_event).
    pub arms: bool,
    /// Whether it holds so much memory that it should be closed soon after its last request.
    pub is_heavy: bool,
    /// Whether the bytes cross it encrypted.
    pub is_encrypted: bool,
    /// What the library under the transport really uses.
    pub lanes: String,
    /// Why it is slower than it should be.
    pub fallback: Option<String>,
}

impl LinkFacts {
    /// A link that needs no library, and is no fallback.
    #[doc(hidden)]
    pub fn new(transport: &str, direct: Option<Path>, staged: Path) -> Self {
        Self {
            transport: transport.into(),
            direct,
            staged,
            arms: false,
            is_heavy: false,
            is_encrypted: false,
            lanes: String::new(),
            fallback: None,
        }
    }
}

/// One peer, as the sessions see it.
#[derive(Clone, Debug)]
pub struct Pairing {
    /// What errors call the peer.
    pub name: String,
    /// The address that it advertises.
    pub endpoint: String,
    /// This rank's part.
    pub direction: Direction,
    /// The peer's instance, and its attention-DP group there.
    pub(crate) group: DpGroup,
    /// The address that the peer's instance advertises.
    pub(crate) instance_endpoint: Arc<str>,
    pub(crate) rank: RankId,
    pub(crate) cache: Arc<Description>,
    /// Every generation rank of that group that will ask the sender for a request.
    pub(crate) receivers: Vec<RankId>,
    pub(crate) carries_aux: bool,
    pub(crate) checksums: bool,
    pub(crate) plan: Plan,
    /// What their connection has agreed on.
    pub terms: Terms,
    /// The link, or why the two ranks cannot work together. They still connect, to pass the reason on.
    pub link: Result<LinkFacts>,
}

impl Pairing {
    /// Pairs `ours` with `theirs`. `terms` is left for the driver to fill, and so is `link` unless they are refused.
    ///
    /// # Errors
    /// If the greeting contradicts itself, or the two have no business with each other.
    pub fn new(direction: Direction, ours: &Greeting, theirs: &Greeting) -> Result<Self> {
        let (sender, receiver) = if direction == Direction::Send { (ours, theirs) } else { (theirs, ours) };
        let names = [
            rank_name(Direction::Send, sender.rank, &sender.member()?.endpoint),
            rank_name(Direction::Receive, receiver.rank, &receiver.member()?.endpoint),
        ];
        let [context, generation] =
            [sender, receiver].map(|rank| rank.roster.group(rank.cache.holding().dp_rank()));
        let routing = Routing::new(sender.cache.model(), &context, &generation)?;
        let pair = routing.pair(sender.rank, receiver.rank);
        let pair = pair.ok_or_else(|| error!(Protocol, "{} has nothing for {}", names[0], names[1]))?;
        let (plan, link) = match Plan::new(pair, &sender.cache, &receiver.cache, [&names[0], &names[1]]) {
            Ok(plan) => (plan, Ok(LinkFacts::new("none", None, Path::Staged))),
            Err(refusal) => (Plan::default(), Err(refusal)),
        };
        let [sender_name, receiver_name] = names;
        Ok(Self {
            name: if direction == Direction::Send { receiver_name } else { sender_name },
            endpoint: theirs.member()?.endpoint.clone(),
            direction,
            group: DpGroup {
                instance: theirs.roster.instance(),
                dp_rank: DpRank(theirs.cache.holding().dp_rank()),
            },
            instance_endpoint: theirs.roster.member(RankId(0)).map_or("", |first| &first.endpoint).into(),
            rank: theirs.rank,
            cache: theirs.cache.clone(),
            receivers: routing.receivers(sender.rank).collect(),
            carries_aux: pair.aux,
            checksums: ours.checksums || theirs.checksums,
            plan,
            terms: Terms::default(),
            link,
        })
    }

    /// Whether the two need a link: they are not refused, and have bytes to move.
    pub fn needs_link(&self) -> bool {
        self.link.is_ok() && !self.plan.is_empty()
    }

    /// Who the peer is: its instance's incarnation, and its place there.
    pub fn identity(&self) -> RankIdentity {
        RankIdentity { instance: self.group.instance, rank: self.rank }
    }

    /// The peer's cache.
    pub fn cache(&self) -> &Description {
        &self.cache
    }

    /// The same for one request, whose grant wants every block of `whole_groups`.
    pub(crate) fn for_grant(self: &Arc<Self>, whole_groups: &[usize]) -> Result<Arc<Self>> {
        let mut pairing = self.clone();
        if !whole_groups.is_empty() {
            Arc::make_mut(&mut pairing).plan.keep_whole(whole_groups)?;
        }
        Ok(pairing)
    }

    /// Checksums read the source on the host's word alone, so they rule out armed copies.
    pub(super) fn arms(&self) -> bool {
        !self.checksums && self.link.as_ref().is_ok_and(|link| link.arms)
    }

    pub(crate) fn direct_path(&self) -> Option<Path> {
        self.link.as_ref().ok()?.direct
    }

    /// The parts of a slice that are not empty, each with its path.
    pub(super) fn by_path(&self, direct_bytes: u64, staged_bytes: u64) -> impl Iterator<Item = (u64, Path)> {
        let direct = self.direct_path().map(|path| (direct_bytes, path));
        direct.into_iter().chain([(staged_bytes, self.staged_path())]).filter(|(bytes, _)| *bytes > 0)
    }

    pub(crate) fn staged_path(&self) -> Path {
        self.link.as_ref().map_or(Path::Staged, |link| link.staged)
    }
}

/// What errors call a rank that plays this part.
pub fn rank_name(part: Direction, rank: RankId, endpoint: &str) -> String {
    format!("{} rank {rank} ({endpoint})", if part == Direction::Send { "context" } else { "generation" })
}

/// An error that the rank `peer` has sent.
///
/// A failure spreads from rank to rank. However far it has come, its message names only the rank where it began and the
/// first that reported it.
pub(crate) fn reported_by(peer: &str, error: Error) -> Error {
    const REPORTED: &str = " (reported by ";
    let message = error.to_string();
    let place = message.split(": ").next().unwrap_or_default();
    let has_origin = (place.starts_with("context rank ") || place.starts_with("generation rank "))
        && place.len() < message.len()
        && place.split(' ').count() == peer.split(' ').count();
    if !has_origin {
        error.context(peer)
    } else if message.contains(REPORTED) {
        error
    } else {
        Error::new(error.kind(), format_args!("{message}{REPORTED}{peer})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANKS: [&str; 3] = [
        "context rank 0 (10.0.0.7:7400)",
        "generation rank 1 ([fd00::8]:7400)",
        "context rank 1 (node7:7401)",
    ];

    #[test]
    fn an_error_names_its_origin_and_first_witness_however_far_it_travels() {
        let relay = |error, peer: &&str| reported_by(peer, error);
        let error = RANKS.iter().cycle().take(7).fold(error!(Cancelled, "request 7 was cancelled"), relay);
        assert_eq!(
            error,
            error!(Cancelled, "{}: request 7 was cancelled (reported by {})", RANKS[0], RANKS[1])
        );
    }

    #[test]
    fn an_error_that_is_about_another_rank_still_says_who_found_it() {
        let error = error!(Mismatch, "{} differs from this rank: fp16 and bf16", RANKS[0]);
        assert_eq!(reported_by(RANKS[1], error.clone()), error.context(RANKS[1]));
    }
}
