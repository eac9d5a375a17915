//! Remembers which transports have failed towards which context rank, so that the next link goes another way.

use std::collections::HashMap;
use std::time::Duration;

use disagg_core::Error;
use disagg_core::wire::LinkFailure;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A failure that is older than this says nothing of the next try.
const MEMORY: Duration = Duration::from_secs(120);
const MAX_ADDRESSES: usize = 4096;
/// Keeps a link that breaks as soon as it is made from being made again and again at full speed.
const PAUSE_PER_FAILURE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// By the rank's address.
#[derive(Default)]
pub(super) struct Failures(Mutex<HashMap<String, Vec<Failure>>>);

struct Failure {
    transport: String,
    reason: Error,
    at: Instant,
    /// How many came before it, each within the [`MEMORY`] of the next.
    earlier: u32,
    /// Whether the transport has made a link since.
    is_mended: bool,
}

impl Failures {
    pub fn note_failure(&self, address: &str, transport: &str, reason: &Error) {
        let mut all = self.0.lock();
        all.retain(|_, failures| {
            failures.retain(|failure| failure.at.elapsed() < MEMORY);
            !failures.is_empty()
        });
        if all.len() >= MAX_ADDRESSES && !all.contains_key(address) {
            return;
        }
        let failures = all.entry(address.into()).or_default();
        let last = failures.extract_if(.., |failure| failure.transport == transport).next();
        failures.push(Failure {
            transport: transport.into(),
            reason: reason.clone(),
            at: Instant::now(),
            earlier: last.map_or(0, |last| last.earlier.saturating_add(1)),
            is_mended: false,
        });
    }

    pub fn note_link(&self, address: &str, transport: &str) {
        for failure in self.0.lock().get_mut(address).into_iter().flatten() {
            failure.is_mended |= failure.transport == transport;
        }
    }

    /// The transports that have failed and not worked since.
    pub fn unmended(&self, address: &str) -> Vec<LinkFailure> {
        let mut unmended = Vec::new();
        for failure in self.0.lock().get(address).into_iter().flatten() {
            if !failure.is_mended && failure.at.elapsed() < MEMORY {
                let Failure { transport, reason, earlier, .. } = failure;
                let card_turn = earlier.saturating_add(1);
                unmended.push(LinkFailure {
                    transport: transport.clone(),
                    reason: reason.clone(),
                    card_turn,
                });
            }
        }
        unmended
    }

    /// How often the transport that fails most has done so before its latest failure.
    pub fn repeats(&self, address: &str) -> u32 {
        let all = self.0.lock();
        let recent = all.get(address).into_iter().flatten().filter(|failure| failure.at.elapsed() < MEMORY);
        recent.map(|failure| failure.earlier).max().unwrap_or(0)
    }

    /// Waits a moment if links to `address` keep failing. It does not wait after a first failure.
    pub async fn pause(&self, address: &str) {
        let pause = PAUSE_PER_FAILURE.saturating_mul(self.repeats(address)).min(LONGEST_PAUSE);
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use disagg_core::error;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failure_counts_for_its_own_rank_until_the_transport_works_or_it_is_old() {
        let failures = Failures::default();
        let turns =
            |address| Vec::from_iter(failures.unmended(address).iter().map(|failure| failure.card_turn));
        let fail = || failures.note_failure("a", "ucx", &error!(Timeout, "no"));
        fail();
        assert_eq!([turns("a"), turns("b")], [vec![1], vec![]]);
        failures.note_link("a", "tcp");
        assert_eq!(turns("a"), [1]);
        failures.note_link("a", "ucx");
        assert!(turns("a").is_empty());
        fail();
        assert_eq!((turns("a"), failures.repeats("a")), (vec![2], 1));
        tokio::time::advance(MEMORY).await;
        assert_eq!((turns("a"), failures.repeats("a")), (vec![], 0));
    }
}
