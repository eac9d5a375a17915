//! The ranks of one instance: where each listens and what it holds.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Holding;
use crate::{Error, Result, ensure};

/// The most ranks in one instance.
pub const MAX_RANKS: u32 = 1024;

/// A rank's number in its instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RankId(pub u32);

/// One incarnation of an instance. A restart on the same address draws a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceId(pub u64);

/// One rank of a [`Roster`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The `host:port` of its control listener.
    pub endpoint: String,
    /// Its part of the model.
    pub holding: Holding,
    /// The tokens in a block that context parallelism deals out, which decides its share of them; otherwise 1.
    pub block_tokens: u32,
}

/// Every rank of an instance, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Roster {
    instance: InstanceId,
    members: Vec<Member>,
}

impl Roster {
    /// Lists an instance.
    ///
    /// # Errors
    /// If there are no members or too many, or one is malformed.
    pub fn new(instance: InstanceId, members: Vec<Member>) -> Result<Self> {
        ensure!(
            (1..=MAX_RANKS as usize).contains(&members.len()),
            Invalid,
            "an instance has 1 to {MAX_RANKS} ranks"
        );
        for member in &members {
            member.holding.check()?;
            crate::request::check_endpoint(&member.endpoint)?;
            ensure!(member.block_tokens > 0, Invalid, "a block holds at least one token");
        }
        Ok(Self { instance, members })
    }

    /// The instance's incarnation.
    pub fn instance(&self) -> InstanceId {
        self.instance
    }

    /// One rank.
    pub fn member(&self, rank: RankId) -> Option<&Member> {
        self.members.get(rank.0 as usize)
    }

    /// The attention-DP groups.
    pub fn dp_ranks(&self) -> BTreeSet<u32> {
        self.members.iter().map(|member| member.holding.dp_rank()).collect()
    }

    /// The ranks that share the requests of one attention-DP group.
    pub fn group(&self, dp_rank: u32) -> Vec<(RankId, &Member)> {
        (0..)
            .map(RankId)
            .zip(&self.members)
            .filter(|(_, member)| member.holding.dp_rank() == dp_rank)
            .collect()
    }
}

impl fmt::Display for RankId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Deserialize)]
struct Unchecked {
    instance: InstanceId,
    members: Vec<Member>,
}

impl TryFrom<Unchecked> for Roster {
    type Error = Error;

    fn try_from(roster: Unchecked) -> Result<Self> {
        Self::new(roster.instance, roster.members)
    }
}
