//! The rounds in which the ranks that share requests agree.

use std::ops::Deref;
use std::time::{Duration, Instant};

use disagg_core::agreement::{Ballot, agree};
use disagg_core::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use crate::{Session, Transceiver, group, interrupt};

/// The longest that a waiting rank stays out of a round, and so that a failure elsewhere stays unknown to it.
const ROUND_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
struct Round {
    call: String,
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
    for entry in ledger.entries.values_mut() {
        entry.awaited = true;
    }
    let satisfied = |ledger: &Ledger<S>| {
        ledger.unread_outcomes() >= wanted
            || !ledger.awaits_any()
            || deadline.is_some_and(|deadline| Instant::now() >= deadline)
    };
    let has_news = |ledger: &Ledger<S>| {
        let local = ledger.local_outcomes();
        !local.awaits_others || ledger.unread_outcomes() + local.ended >= wanted
    };
    rounds(transceiver, ledger, call, stops, satisfied, has_news)
}

/// Runs rounds until every rank is `satisfied`. Before each round, an unsatisfied rank waits until it `has_news`, for
/// at most [`ROUND_INTERVAL`].
pub(super) fn rounds<S: Deref<Target = Session>>(
    transceiver: &Transceiver,
    ledger: &mut Ledger<S>,
    call: &str,
    stops: fn(&Error) -> bool,
    mut satisfied: impl FnMut(&Ledger<S>) -> bool,
    has_news: impl Fn(&Ledger<S>) -> bool,
) -> Result<()> {
    transceiver.check_group()?;
    let driver = &transceiver.driver;
    let mut group = transceiver.group.lock();
    loop {
        let satisfied = satisfied(ledger);
        if !satisfied {
            interrupt::check()?;
            driver.wait_until(ROUND_INTERVAL, || has_news(ledger));
        }
        let ours = Round { call: call.into(), ballot: ledger.ballot(), satisfied };
        let all = match group::gather(&mut **group, ours, driver.settings.group_timeout) {
            Ok(all) => all,
            Err(error) => {
                // The ranks are out of step for good. The first failure is the one that is kept.
                let _ = transceiver.group_failure.set(error.clone());
                return Err(error);
            }
        };
        // Every rank finds the same fault, so all leave their calls together.
        for (rank, round) in all.iter().enumerate() {
            let led = &all[0].call;
            let call = &round.call;
            ensure!(led == call, Invalid, "rank 0 called {led} while rank {rank} called {call}");
        }
        let done = all.iter().all(|round| round.satisfied);
        let ballots: Vec<_> = all.into_iter().map(|round| round.ballot).collect();
        let let_go = ledger.apply(agree(&ballots, &ballots[group.rank() as usize]), stops);
        if done && !let_go {
            return Ok(());
        }
    }
}
