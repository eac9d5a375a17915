//! How the ranks of one instance hear from one another: at start, and whenever they must agree.

mod frames;
mod tcp;

use std::time::Duration;

use disagg_core::topology::{Member, RankId, Roster};
use disagg_core::{Result, ensure, wire};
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
/// its own group there. Every rank of the instance must call it.
pub(crate) fn narrow(
    mut instance: Box<dyn RankGroup>,
    roster: &Roster,
    settings: &Settings,
) -> Result<Box<dyn RankGroup>> {
    if roster.dp_ranks().len() == 1 {
        return Ok(instance);
    }
    let (rank, timeout) = (RankId(instance.rank()), settings.group_timeout);
    let members = roster.group(roster.member(rank).map_or(0, |member| member.holding.dp_rank()));
    let (position, size) =
        (members.iter().take_while(|(other, _)| *other != rank).count() as u32, members.len() as u32);
    let leads = position == 0 && size > 1;
    let listener = leads
        .then(|| GroupListener::new(disagg_transport::listen(settings.bind, settings.ports.clone())?))
        .transpose();
    let port = listener
        .as_ref()
        .map(|listener| listener.as_ref().map(|listener| listener.address().port()))
        .map_err(Clone::clone);
    let ports = gather(&mut *instance, port, timeout)?.into_iter().collect::<Result<Vec<_>>>()?;
    let (leader, Member { endpoint, .. }) = members[0];
    Ok(match (listener?, ports[leader.0 as usize], endpoint.rsplit_once(':')) {
        (Some(listener), ..) => Box::new(listener.accept(size, settings)?),
        (None, Some(port), Some((host, _))) => {
            Box::new(TcpGroup::join(format!("{host}:{port}"), position, size, settings)?)
        }
        _ => Box::new(Alone),
    })
}
