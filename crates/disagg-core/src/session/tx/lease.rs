//! How long a request waits for its other half, and what it is waiting for.

use std::time::Duration;

use super::TxMachine;
use super::leg::TxLeg;
use super::legs::Milestone;
use crate::error;
use crate::session::{Awaited, Direction, Effects, Note, OpenRequest, Source, Time};

const LONGEST_LEASE: Duration = Duration::from_secs(30 * 24 * 3600);

impl TxMachine {
    /// Has the lease last for `time` from now, at the least.
    pub fn extend_lease(&mut self, time: Duration, effects: &Effects) {
        self.lease_end = self.lease_end.max(effects.now + time.min(LONGEST_LEASE));
    }

    pub fn on_time(&mut self, effects: &mut Effects) {
        self.fail_legs(effects, TxLeg::overdue);
        // The node keeps only the earliest deadline, so it must now hear of all the others again.
        self.legs.touch_all();
        self.legs.recount();
        if self.lease().is_some_and(|end| end <= effects.now) {
            let request = self.id.request;
            let lease = effects.limits.lease;
            let error = if !self.is_opened() {
                error!(Missing, "the context side did not offer request {request} within {lease:?}")
            } else if self.is_shared
                && let Some(failure) = self.some_failure()
            {
                failure
            } else if self.legs.have_all(Milestone::Claimed) {
                error!(Missing, "the prefill of request {request} stopped after a failed attempt")
            } else {
                error!(
                    Missing,
                    "the lease of request {request} ended: not every generation rank claimed it within {lease:?}"
                )
            };
            effects.note(Note::LeaseExpired);
            self.close(Err(error), effects);
        }
    }

    /// The earliest deadline that the last input may have set. After [`on_time`](Self::on_time), the earliest of all.
    pub fn deadline(&self) -> Option<Time> {
        self.leg_deadline.into_iter().chain(self.lease()).min()
    }

    /// While the lease runs that is what it waits for; otherwise, for whichever leg has waited longest.
    pub fn describe(&self, effects: &Effects) -> OpenRequest {
        let longest = self
            .legs
            .iter()
            .min_by_key(|leg| (leg.waiting.awaits == Awaited::Confirmation, leg.waiting.since));
        let (awaits, peer, since) = match longest {
            Some(leg) if self.lease().is_none() => {
                (leg.waiting.awaits, Some(leg.pairing.name.clone()), leg.waiting.since)
            }
            _ if !self.is_opened() => (Awaited::Offer, None, self.lease_start(effects)),
            _ if self.status.state.is_final() => (Awaited::Retry, None, self.lease_start(effects)),
            _ => (Awaited::Claim, None, self.lease_start(effects)),
        };
        let queued = match awaits {
            Awaited::Offer | Awaited::Claim | Awaited::Retry | Awaited::Grant => true,
            Awaited::Producer | Awaited::Confirmation => !self.source.as_ref().is_some_and(Source::has_begun),
            _ => false,
        };
        OpenRequest {
            id: self.id.request,
            direction: Direction::Send,
            state: self.status.state,
            awaits,
            peer,
            waited: effects.now.saturating_sub(since),
            queued,
        }
    }

    /// Another rank's part of an attempt that has delivered here may take that long to fail.
    pub(super) fn keep_for_a_retry(&mut self, effects: &Effects) {
        self.extend_lease(effects.limits.transfer_timeout + effects.limits.lease, effects);
    }

    /// The lease runs until both halves are there. From then on the peers' heartbeats stand in for it, unless
    /// the engine was told of a failure before it had offered everything, and so may never offer the rest.
    fn lease(&self) -> Option<Time> {
        let will_come =
            self.source.as_ref().is_some_and(|source| source.aux.is_some() || self.status.error.is_none());
        let has_both_halves = will_come && self.legs.have_all(Milestone::Claimed);
        if self.end.is_some() || has_both_halves { None } else { Some(self.lease_end) }
    }

    pub(super) fn lease_start(&self, effects: &Effects) -> Time {
        self.lease_end.saturating_sub(effects.limits.lease)
    }

    /// It never shortens a longer lease, such as follows a delivery.
    pub(super) fn renew_lease(&mut self, effects: &Effects) {
        self.extend_lease(effects.limits.lease, effects);
    }
}
