//! How the ranks of an instance merge what each knows of its requests, in one round.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::request::RequestId;
use crate::session::{SessionState, Status};
use crate::{Error, ErrorKind};

/// What one rank knows of one request; after [`agree`], what all of them know together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vote {
    /// Which try at the request this is.
    pub attempt: u32,
    /// Its receivers have granted pages.
    pub ready: bool,
    /// Its engine has done its part, so that an outcome will come.
    pub under_way: bool,
    /// It succeeded.
    pub completed: bool,
    /// The latest attempt that it was delivered in, on the context side.
    pub delivered: Option<u32>,
    /// It failed or was cancelled.
    pub error: Option<Error>,
    /// Its pages may be reused.
    pub released: bool,
}

impl From<&Status> for Vote {
    fn from(status: &Status) -> Self {
        Self {
            attempt: 0,
            ready: status.state >= SessionState::Ready && status.error.is_none(),
            under_way: true,
            completed: status.state == SessionState::FullyTransferred,
            delivered: status.delivered,
            error: status.error.clone(),
            released: status.released,
        }
    }
}

/// One rank's votes on all the requests that it has open.
pub type Ballot = BTreeMap<RequestId, Vote>;

/// Merges one ballot from each rank. Errors are a union, in which a cancel outranks a failure, so one rank's
/// failure is known at once. Everything else needs every rank.
pub fn agree(ballots: &[Ballot]) -> Ballot {
    let mut agreed = Ballot::new();
    for &request in ballots.iter().flat_map(BTreeMap::keys) {
        agreed.entry(request).or_insert_with(|| {
            let votes = || ballots.iter().map(|ballot| ballot.get(&request));
            let errors = votes().flatten().filter_map(|vote| vote.error.as_ref());
            let error = errors.min_by_key(|error| error.kind() != ErrorKind::Cancelled).cloned();
            let all = |test: fn(&Vote) -> bool| votes().all(|vote| vote.is_some_and(test));
            // A rank that never opened a failed request has no pages of it.
            let released = votes().all(|vote| vote.map_or(error.is_some(), |vote| vote.released));
            Vote {
                attempt: votes().flatten().map(|vote| vote.attempt).max().unwrap_or(0),
                ready: all(|vote| vote.ready),
                under_way: all(|vote| vote.under_way),
                completed: all(|vote| vote.completed),
                delivered: votes().map(|vote| vote?.delivered).reduce(|a, b| a.filter(|_| a == b)).flatten(),
                released,
                error,
            }
        });
    }
    agreed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error;

    #[test]
    fn failures_are_unions_and_successes_intersections() {
        let pending = Vote::default();
        let done = Vote { ready: true, under_way: true, completed: true, released: true, ..Vote::default() };
        let failed = Vote { error: Some(error!(Timeout, "late")), released: true, ..Vote::default() };
        let cancelled = Vote { error: Some(error!(Cancelled, "stop")), ..Vote::default() };
        for (first, second, expected) in [
            (&done, Some(&done), done.clone()),
            (&done, Some(&pending), pending.clone()),
            (&done, None, pending.clone()),
            (&failed, Some(&done), failed.clone()),
            (&failed, None, failed.clone()),
            (&failed, Some(&pending), Vote { released: false, ..failed.clone() }),
            (&failed, Some(&cancelled), cancelled.clone()),
        ] {
            let ballots = [Some(first), second]
                .map(|vote| vote.map(|vote| (RequestId(1), vote.clone())).into_iter().collect());
            assert_eq!(agree(&ballots)[&RequestId(1)], expected, "{first:?} and {second:?}");
        }
    }
}
