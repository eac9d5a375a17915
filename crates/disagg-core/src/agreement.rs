//! How the ranks of an instance merge what each knows of its requests, in one round.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::hash::stable_hash;
use crate::request::{Nonce, RequestId, RequestParams};
use crate::session::{SessionState, Status};
use crate::{Error, ErrorKind, Result};

/// The request that a vote is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subject {
    /// Its id.
    pub id: RequestId,
    /// A hash of the parameters that tell it apart from other requests with the same id.
    distinction: u64,
}

impl Subject {
    /// A request that this instance sends.
    ///
    /// # Errors
    /// If the parameters have no id.
    pub fn sent(params: &RequestParams) -> Result<Self> {
        Ok(Self { id: params.id()?, distinction: stable_hash(params.nonce.and_then(Nonce::chosen)) })
    }

    /// A request that this instance receives. Each context instance may count its ids from 1.
    ///
    /// # Errors
    /// If the parameters have no id.
    pub fn received(params: &RequestParams) -> Result<Self> {
        let source = (&params.ctx_info_endpoint, params.nonce.and_then(Nonce::chosen));
        Ok(Self { id: params.id()?, distinction: stable_hash(source) })
    }

    /// The range of all subjects that have the same id.
    pub fn namesakes(self) -> RangeInclusive<Self> {
        Self { distinction: 0, ..self }..=Self { distinction: u64::MAX, ..self }
    }
}

/// What one rank knows of one request; after [`agree`], what all of them know together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vote {
    /// Which try at the request this is.
    pub attempt: u32,
    /// The nonce in its parameters.
    pub nonce: Option<Nonce>,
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
            nonce: None,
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
pub type Ballot = BTreeMap<Subject, Vote>;

/// Merges one ballot from each rank, for the rank whose own ballot is `ours`.
pub fn agree(ballots: &[Ballot], ours: &Ballot) -> Ballot {
    let mut agreed = Ballot::new();
    for &subject in ours.keys().chain(ballots.iter().flat_map(BTreeMap::keys)) {
        if agreed.contains_key(&subject) {
            continue;
        }
        let namesakes = subject.namesakes();
        let is_id_shared = ballots.iter().any(|ballot| ballot.range(namesakes.clone()).nth(1).is_some());
        if is_id_shared {
            // Some rank has several requests with this id, so only votes on exactly this subject count.
            agreed.insert(subject, merge(ballots.iter().map(|ballot| ballot.get(&subject))));
        } else if agreed.range(namesakes.clone()).next().is_none() {
            // No rank has two requests with this id. So a failure on one rank is a failure on all, even if they were
            // given different parameters. A success needs the same parameters everywhere.
            let votes = ballots.iter().map(|ballot| Some(ballot.range(namesakes.clone()).next()?.1));
            let mut vote = merge(votes);
            vote.completed &= ballots.iter().all(|ballot| ballot.contains_key(&subject));
            agreed.insert(subject, vote);
        }
    }
    agreed
}

/// One rank's error is enough, so that a failure is known at once, and a cancel outranks any other error. Everything
/// else needs every rank. A vote of `None` is from a rank that does not have the request open.
fn merge<'a>(votes: impl Iterator<Item = Option<&'a Vote>> + Clone) -> Vote {
    let cast = || votes.clone().flatten();
    let errors = cast().filter_map(|vote| vote.error.as_ref());
    let error = errors.min_by_key(|error| error.kind() != ErrorKind::Cancelled).cloned();
    let all = |test: fn(&Vote) -> bool| votes.clone().all(|vote| vote.is_some_and(test));
    // A rank that never opened a failed request has no pages of it.
    let released = votes.clone().all(|vote| vote.map_or(error.is_some(), |vote| vote.released));
    // All ranks must name the same attempt.
    let delivered =
        votes.clone().map(|vote| vote?.delivered).reduce(|a, b| if a == b { a } else { None }).flatten();
    Vote {
        attempt: cast().map(|vote| vote.attempt).max().unwrap_or(0),
        nonce: cast().find_map(|vote| vote.nonce),
        ready: all(|vote| vote.ready),
        under_way: all(|vote| vote.under_way),
        completed: all(|vote| vote.completed),
        delivered,
        released,
        error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error;

    const SUBJECT: Subject = Subject { id: RequestId(1), distinction: 0 };

    #[test]
    fn requests_with_one_id_complete_apart_but_ranks_that_were_given_different_ones_fail_together() {
        let other = Subject { distinction: 1, ..SUBJECT };
        let done = Vote { completed: true, ..Vote::default() };
        let failed = Vote { error: Some(error!(Invalid, "no endpoint")), ..Vote::default() };
        let agree_on = |ballots: [Ballot; 2]| agree(&ballots, &ballots[1]);

        let both = Ballot::from([(SUBJECT, done.clone()), (other, failed.clone())]);
        assert_eq!(agree_on([both.clone(), both.clone()]), both);
        let crossed = |vote: &Vote| [[(SUBJECT, vote.clone())].into(), [(other, done.clone())].into()];
        assert_eq!(agree_on(crossed(&done)), [(other, Vote::default())].into());
        assert_eq!(agree_on(crossed(&failed)), [(other, failed)].into());
    }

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
                .map(|vote| vote.map(|vote| (SUBJECT, vote.clone())).into_iter().collect());
            assert_eq!(agree(&ballots, &ballots[0])[&SUBJECT], expected, "{first:?} and {second:?}");
        }
    }
}
