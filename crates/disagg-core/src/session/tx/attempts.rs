//! How an attempt ends, and what that makes of the request's outcome.

use super::TxMachine;
use super::ending::already_transferred;
use super::leg::{Attempt, TxLeg};
use super::legs::Milestone;
use crate::session::{AfterDelivery, Effects, Offer, ReceiverState, SessionState};
use crate::{Error, ErrorKind, error};

const MAX_ATTEMPTS: usize = 64;

impl TxMachine {
    pub(super) fn note_progress(&mut self, effects: &mut Effects) {
        self.legs.recount();
        let mut has_started = false;
        self.legs.for_each_touched(|leg| has_started |= leg.has_started());
        if let Some(attempt) = self.legs.attempt_at(Milestone::Received) {
            self.delivered = Some(attempt.number);
            self.receivers.on_end(attempt, ReceiverState::Received);
            if self.is_shared {
                return self.end_attempt(attempt, already_transferred(), effects);
            }
            self.status.delivered = self.delivered;
            self.status.reach(SessionState::FullyTransferred);
            if self.offer.as_ref().is_none_or(|offer| offer.after_delivery == AfterDelivery::Release) {
                return self.close(Ok(()), effects);
            }
            self.taken_attempts.insert(attempt.number);
            self.end_attempt(attempt, already_transferred(), effects);
            self.keep_for_a_retry(effects);
        } else if self.legs.have_all(Milestone::Landed) && self.status.bytes > 0 {
            self.status.reach(SessionState::KvTransferred);
        } else if has_started {
            self.status.reach(SessionState::Transferring);
        } else if self.legs.have_all(Milestone::Granted) {
            self.status.reach(SessionState::Ready);
        }
    }

    /// Gives a shared request its outcome, once each of its receivers has one.
    pub(super) fn count_answers(&mut self, effects: &mut Effects) {
        let Some(offer) = &self.offer else { return };
        let Some(count) = offer.receivers() else { return };
        if self.end.is_some() {
            return;
        }
        let is_kept = offer.after_delivery != AfterDelivery::Release && self.delivered.is_some();
        if self.receivers.count(&[ReceiverState::Received, ReceiverState::Declined]) < count {
            self.status.delivered = None;
            if self.delivered.is_none()
                && self.receivers.count(&[ReceiverState::Failed, ReceiverState::Declined]) >= count
                && let Some(failure) = self.some_failure()
            {
                self.status.fail(&failure);
            }
        } else if !is_kept {
            let request = self.id.request;
            self.close(
                Err(error!(Cancelled, "all {count} receivers of request {request} declined it")),
                effects,
            );
        } else if self.status.delivered != Some(self.receivers.retries()) {
            self.status.delivered = Some(self.receivers.retries());
            self.status.reach(SessionState::FullyTransferred);
            self.keep_for_a_retry(effects);
        }
    }

    /// What ended an attempt, other than a receiver's own wish.
    pub(super) fn some_failure(&self) -> Option<Error> {
        self.ended.values().rfind(|error| error.kind() != ErrorKind::Cancelled).cloned()
    }

    /// Ends the attempts of the legs that are still served, and with which `check` finds something wrong.
    pub(super) fn fail_legs(
        &mut self,
        effects: &mut Effects,
        check: impl Fn(&TxLeg, &Effects) -> Option<Error>,
    ) {
        let served = self.legs.iter().filter(|leg| !leg.is_stopped());
        let failures: Vec<_> = served.filter_map(|leg| Some((leg.attempt(), check(leg, effects)?))).collect();
        for (attempt, error) in failures {
            self.end_attempt(attempt, error, effects);
        }
    }

    /// Ends an attempt. The source stays for another lease, for a retry, unless its one receiver has cancelled it.
    pub(super) fn end_attempt(&mut self, attempt: Attempt, error: Error, effects: &mut Effects) {
        for leg in self.legs.select(|leg| leg.attempt() == attempt) {
            leg.stop(Some(&error), effects);
        }
        self.renew_lease(effects);
        let is_cancelled = error.kind() == ErrorKind::Cancelled;
        self.receivers
            .on_end(attempt, if is_cancelled { ReceiverState::Declined } else { ReceiverState::Failed });
        // While nobody else wants the request, the attempt's fate is the session's.
        let alone = !self.is_shared && self.legs.iter().all(TxLeg::is_stopped);
        let most = MAX_ATTEMPTS + self.offer.as_ref().and_then(Offer::receivers).unwrap_or(0);
        let is_last = self.ended.len() + 1 >= most && !self.ended.contains_key(&attempt);
        if is_last || (alone && is_cancelled) {
            return self.close(Err(error), effects);
        }
        if alone {
            self.status.fail(&error);
        }
        self.ended.entry(attempt).or_insert(error);
    }
}
