//! How the ranks of one instance hear from one another: at start, and whenever they must agree.

mod frames;
mod handshake;
mod tcp;

use std::net::TcpListener;
use std::time::Duration;

use disagg_core::topology::{Member, RankId, Roster};
use disagg_core::{Result, ensure, error, wire};
use disagg_transport::sockets::kept_from_children;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use tcp::{GroupListener, TcpGroup};

use crate::Settings;

/// The ranks of one instance, and one collective among them.
///
/// [`TcpGroup`] is built in. An engine can supply its own, over MPI or `torch.distributed`, say. Blocking
/// calls use it on the caller's thread.
pub trait RankGroup: Send + 'static {
    /// This rank's number.
    fn rank(&self) -> u32;

    /// How many ranks there are.
    fn size(&self) -> u32;

    /// Gives every rank each rank's `value`, in order. All must call it equally often.
    ///
    /// # Errors
    /// If a rank has gone, or has not called within `timeout`.
    fn all_gather(&mut self, value: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>>;
}

/// An instance of one rank.
pub(crate) struct Alone;

impl RankGroup for Alone {
    fn rank(&self) -> u32 {
        0
    }

    fn size(&self) -> u32 {
        1
    }

    fn all_gather(&mut self, value: &[u8], _: Duration) -> Result<Vec<Vec<u8>>> {
        Ok(vec![value.into()])
    }
}

pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    group: &mut dyn RankGroup,
    value: T,
    timeout: Duration,
) -> Result<Vec<T>> {
    let size = group.size();
    ensure!(group.rank() < size, Invalid, "a group of {size} ranks has no rank {}", group.rank());
    if size == 1 {
        return Ok(vec![value]);
    }
    let values = group.all_gather(&wire::to_body(&value)?, timeout)?;
    ensure!(
        values.len() == size as usize,
        Invalid,
        "a group of {size} ranks gathered {} values",
        values.len()
    );
    values.iter().map(|value| wire::decode(value)).collect()
}

/// The ranks that share this one's requests, and so must agree on them: the instance, or under attention DP
/// its own group there. Every rank of the instance must call it, before it serves its `listener`.
pub(crate) fn narrow(
    mut instance: Box<dyn RankGroup>,
    roster: &Roster,
    listener: &TcpListener,
    settings: &Settings,
) -> Result<Box<dyn RankGroup>> {
    if roster.dp_ranks().len() == 1 {
        return Ok(instance);
    }
    let rank = RankId(instance.rank());
    let members = roster.group(roster.member(rank).map_or(0, |member| member.holding.dp_rank()));
    let group = form(rank, &members, listener, settings);
    // A group's leader listens on the port at which it will later serve peers. So all ranks wait here until every
    // group has formed: a peer that dialled earlier would be taken for a joining rank.
    let outcome = match &group {
        Ok(_) => Ok(()),
        Err(error) => Err(error.clone()),
    };
    let outcomes = gather(&mut *instance, outcome, settings.group_timeout);
    let group = group?;
    for outcome in outcomes? {
        outcome?;
    }
    Ok(group)
}

/// The `members` meet at the first one's own port, so that no rank needs a second.
fn form(
    rank: RankId,
    members: &[(RankId, &Member)],
    listener: &TcpListener,
    settings: &Settings,
) -> Result<Box<dyn RankGroup>> {
    let position = members.iter().take_while(|(other, _)| *other != rank).count() as u32;
    let size = members.len() as u32;
    if size == 1 {
        return Ok(Box::new(Alone));
    }
    if position > 0 {
        let (_, leader) = members[0];
        return Ok(Box::new(TcpGroup::join(&leader.endpoint, position, size, settings)?));
    }
    let listener = kept_from_children(|| listener.try_clone())
        .map_err(|cause| error!(Exhausted, "cannot listen for the group: {cause}"))?;
    Ok(Box::new(GroupListener::new(listener)?.accept(size, settings)?))
}
