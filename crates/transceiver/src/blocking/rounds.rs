//! The rounds in which the ranks of an instance agree.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::{Duration, Instant};

use disagg_core::agreement::{Ballot, agree};
use disagg_core::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use crate::{Session, Transceiver, group};

/// The one call that belongs to a request, and so to one attention-DP group. A round needs every rank, so the
/// other groups stay in whatever call they are in until this group joins it.
pub(super) const RECEIVE_SYNC: &str = "request_and_receive_sync";
/// The longest that a waiting rank stays out of a round, and so that a failure elsewhere stays unknown to it.
const ROUND_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
struct Round {
    call: String,
    dp_rank: u32,
    ballot: Ballot,
    /// Whether this rank would return after this round. The call goes on until all would.
    satisfied: bool,
}

/// Agrees until `at_least` requests have an outcome, or waiting cannot help.
pub(super) fn count_outcomes<S: Deref<Target = Session>>(
    transceiver: &Transceiver,
    ledger: &mut Ledger<S>,
    call: &str,
    at_least: Option<usize>,
    stops: fn(&Error) -> bool,
) -> Result<()> {
    let deadline = at_least.map(|_| Instant::now() + transceiver.settings().status_wait);
    let wanted = at_least.unwrap_or(usize::MAX);
    ledger.entries.values_mut().for_each(|entry| entry.awaited = true);
    let satisfied = |ledger: &Ledger<S>| {
        ledger.unread.outcomes() >= wanted
            || !ledger.awaits_any()
            || deadline.is_some_and(|deadline| Instant::now() >= deadline)
    };
    let has_news = |ledger: &Ledger<S>| {
        let (ended, awaits_no_other) = ledger.local_outcomes();
        awaits_no_other || ledger.unread.outcomes() + ended >= wanted
    };
    rounds(transceiver, ledger, call, stops, satisfied, has_news)
}

/// Agrees again and again until every rank is `satisfied`. Before each round a rank that is not waits a little
/// for news of its own.
pub(super) fn rounds<S: Deref<Target = Session>>(
    transceiver: &Transceiver,
    ledger: &mut Ledger<S>,
    call: &str,
    stops: fn(&Error) -> bool,
    mut satisfied: impl FnMut(&Ledger<S>) -> bool,
    has_news: impl Fn(&Ledger<S>) -> bool,
) -> Result<()> {
    let (driver, mut group) = (&transceiver.driver, transceiver.group.lock());
    let dp_rank = driver.greeting.cache.holding().dp_rank();
    let is_collective = driver.greeting.roster.dp_ranks().len() < group.size() as usize;
    loop {
        let satisfied = satisfied(ledger);
        if !satisfied {
            driver.wait_until(ROUND_INTERVAL, || has_news(ledger));
        }
        let ours = Round { call: call.into(), dp_rank, ballot: ledger.ballot(), satisfied };
        let all = if is_collective {
            group::gather(&mut **group, &ours, driver.settings.group_timeout)?
        } else {
            vec![ours]
        };
        check_in_step(&all)?;
        let done = match call {
            RECEIVE_SYNC => all.iter().all(|round| round.satisfied || round.dp_rank != dp_rank),
            _ => all.iter().all(|round| round.satisfied && round.call == call),
        };
        let ballots: Vec<_> =
            all.into_iter().filter(|round| round.dp_rank == dp_rank).map(|round| round.ballot).collect();
        ledger.apply(agree(&ballots), stops);
        if done {
            return Ok(());
        }
    }
}

/// Every rank finds the same fault, so all leave their calls together.
fn check_in_step(all: &[Round]) -> Result<()> {
    // The first rank of each group, and under `None` the first in a call of the whole instance.
    let mut leaders = BTreeMap::new();
    for (rank, Round { call, dp_rank, .. }) in all.iter().enumerate() {
        for scope in [Some(*dp_rank)].into_iter().chain((call != RECEIVE_SYNC).then_some(None)) {
            let (leader, led) = *leaders.entry(scope).or_insert((rank, call));
            ensure!(led == call, Invalid, "rank {leader} called {led} while rank {rank} called {call}");
        }
    }
    Ok(())
}
