//! The sending session: one request on one context rank, over any number of attempts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::status::News;
use super::tx_ending::already_transferred;
use super::tx_leg::{Attempt, TxLeg};
use super::tx_legs::{LegId, Legs, Milestone};
use super::tx_offer::ambiguous;
use super::tx_receivers::{ReceiverState, Receivers};
use super::{
    Action, AfterDelivery, Awaited, ChecksumJob, Delivery, Direction, Effects, Ending, Note, Offer,
    OpenRequest, Pairing, PeerId, SessionId, SessionState, Source, Status, Time, Wait, Write,
};
use crate::cache::Pages;
use crate::request::{Aux, KvSlice, RequestParams};
use crate::topology::MAX_RANKS;
use crate::wire::{Claim, ToReceiver, ToSender, TransferId};
use crate::{Error, ErrorKind, Halt, Result, ensure, error};

const MAX_LEGS: usize = 4 * MAX_RANKS as usize;
const MAX_ATTEMPTS: usize = 64;
const LONGEST_LEASE: Duration = Duration::from_secs(30 * 24 * 3600);

/// A claim may come first: the session then exists before the engine opens it.
pub(crate) struct TxMachine {
    pub id: SessionId,
    /// `None` until the engine opens the session.
    offer: Option<Offer>,
    /// `None` until then too, and again once the pages are released.
    source: Option<Source>,
    legs: Legs,
    /// The earliest deadline of the legs that the last input concerned.
    leg_deadline: Option<Time>,
    /// The attempts that are over, and what their latecomers are told.
    ended: BTreeMap<Attempt, Error>,
    /// The numbers of the attempts that no further bare claim may join: they have had a receiver, or rivals.
    taken_attempts: BTreeSet<u32>,
    receivers: Receivers,
    /// Whether it is for several receivers. Until it is offered, a claim may say so.
    is_shared: bool,
    /// The latest attempt that has delivered it. A shared request reports a delivery only once all have answered.
    delivered: Option<u32>,
    last_attempt: u32,
    lease_end: Time,
    /// Set once no receiver is served any more. A failed attempt sets the outcome, but not this.
    end: Option<Result<()>>,
    status: Status,
    reported: News,
    reported_receivers: u64,
    /// Set at the end, so that the driver stops asking the slices' signals.
    signals: Halt,
}

impl TxMachine {
    pub fn new(id: SessionId, effects: &Effects) -> Self {
        let status = Status::default();
        Self {
            id,
            offer: None,
            source: None,
            legs: Legs::default(),
            leg_deadline: None,
            ended: BTreeMap::new(),
            taken_attempts: BTreeSet::new(),
            receivers: Receivers::default(),
            is_shared: false,
            delivered: None,
            reported_receivers: 0,
            last_attempt: 0,
            lease_end: effects.now + effects.limits.lease,
            end: None,
            reported: status.news(),
            status,
            signals: Halt::default(),
        }
    }

    pub fn is_opened(&self) -> bool {
        self.offer.is_some()
    }

    pub fn open(&mut self, mut offer: Offer, source: Source, effects: &mut Effects) {
        offer.is_history = source.is_history();
        self.is_shared = offer.receivers().is_some();
        self.receivers.forget_before(offer.attempt());
        self.last_attempt = self.last_attempt.max(offer.attempt());
        // An earlier attempt's failure is no news to an engine that opens the request for a later one.
        if self.end.is_none() && self.ended.keys().all(|failed| failed.number < offer.attempt()) {
            self.status = Status::default();
        }
        for leg in self.legs.select(|_| true) {
            if let Err(refusal) = offer.check_addressee(leg.transfer) {
                leg.announce(&offer, effects);
                leg.stop(Some(&refusal), effects);
            }
        }
        self.offer = Some(offer);
        self.source = Some(source);
        self.renew_lease(effects);
        self.fail_rivals(effects);
    }

    /// Has the lease last for `time` from now, at the least.
    pub fn extend_lease(&mut self, time: Duration, effects: &Effects) {
        self.lease_end = self.lease_end.max(effects.now + time.min(LONGEST_LEASE));
    }

    /// The engine has offered the request a second time, with `params` and `pages`, and was refused.
    pub fn contest(&mut self, params: &RequestParams, pages: &Pages) {
        if let (Some(offer), Some(source)) = (&mut self.offer, &self.source) {
            offer.is_contested |= offer.is_mistakable_for(params) && source.has_lookalike_in(pages);
            self.legs.touch_all();
        }
    }

    /// The source, for as long as it takes slices.
    pub fn open_source(&self) -> Option<&Source> {
        if self.end.is_some() { None } else { self.source.as_ref() }
    }

    /// After the end a slice is dropped: the outcome says why, or that nobody needs it.
    pub fn push(&mut self, slice: KvSlice, effects: &mut Effects) -> Result<()> {
        if self.end.is_some() {
            return Ok(());
        }
        let Some(source) = &mut self.source else { return Ok(()) };
        if let Some(number) = source.push(&slice)?
            && let Some(signal) = slice.after
        {
            effects.act(Action::PollSignal(Wait::Slice(self.id, number), signal, self.signals.clone()));
        }
        self.legs.touch_all();
        self.renew_lease(effects);
        Ok(())
    }

    pub fn finish(&mut self, aux: Aux, effects: &mut Effects) {
        self.legs.touch_all();
        self.renew_lease(effects);
        if let Some(source) = &mut self.source
            && let Err(error) = source.finish(aux)
        {
            self.close(Err(error), effects);
        }
    }

    pub fn on_signal(&mut self, number: usize, fired: Result<()>, effects: &mut Effects) {
        self.legs.touch_all();
        if let Err(error) = fired {
            self.close(Err(error.context("waiting for prefill")), effects);
        } else if let Some(source) = &mut self.source {
            source.mark_ready(number);
        }
    }

    /// # Errors
    /// If the sender is to be turned away without a leg.
    pub fn on_message(
        &mut self,
        peer: PeerId,
        pairing: &Arc<Pairing>,
        transfer: TransferId,
        message: ToSender,
        effects: &mut Effects,
    ) -> Result<()> {
        let id = LegId { peer, serial: transfer.serial };
        // It ends the request and not only an attempt, so it counts even if that has failed already.
        let cancels = matches!(&message, ToSender::Abandon(error) if error.kind() == ErrorKind::Cancelled);
        if !self.legs.contains(id) {
            // A claim that comes over a broken link is dropped, so there a last message may also be the first.
            let is_broken = effects.broken.contains(&peer);
            match message {
                ToSender::Landed => return Ok(()),
                ToSender::Received | ToSender::Withdraw if !is_broken => return Ok(()),
                _ => {}
            }
            if let Some(offer) = &self.offer {
                offer.check_addressee(transfer)?;
            }
            if let Some(end) = &self.end {
                return Err(end.clone().err().unwrap_or_else(already_transferred));
            }
            let attempt = Attempt { group: pairing.group, number: transfer.attempt };
            if !cancels && let Some(failure) = self.ended.get(&attempt) {
                return Err(failure.clone());
            }
            ensure!(self.legs.len() < MAX_LEGS, Exhausted, "a request has at most {MAX_LEGS} claims");
            let mut leg = TxLeg::new(peer, transfer, pairing.clone(), self.lease_start(effects));
            if let ToSender::Claim(Claim { resumed: Some(resumed), .. }) = &message {
                let has_predecessor = self.take_over(&mut leg, effects);
                // Without one, what the receiver has may be of an earlier prefill.
                ensure!(
                    has_predecessor || !resumed.has_begun,
                    Missing,
                    "the request ended while its link was broken"
                );
            } else if is_broken {
                self.take_over(&mut leg, effects);
            }
            self.last_attempt = self.last_attempt.max(transfer.attempt);
            self.is_shared |= transfer.is_shared && self.offer.is_none();
            self.receivers.on_claim(attempt, pairing, None);
            self.legs.insert(id, leg);
        }
        let Some(leg) = self.legs.get_mut(id) else { return Ok(()) };
        let attempt = leg.attempt();
        match message {
            _ if leg.is_stopped() && !cancels => {}
            ToSender::Claim(claim) => match leg.on_claim(claim, effects) {
                Ok(()) => {
                    self.receivers.on_claim(attempt, pairing, leg.grant().map(|grant| grant.wanted));
                    if self.offer.is_some() {
                        self.renew_lease(effects);
                        self.fail_rivals(effects);
                    }
                }
                Err(error) => self.end_attempt(attempt, error, effects),
            },
            ToSender::Landed => leg.on_landed(),
            ToSender::Received => leg.on_received(),
            ToSender::Withdraw => {
                leg.stop(None, effects);
                self.receivers.on_withdrawal(attempt);
            }
            ToSender::Abandon(error) => {
                leg.stop(None, effects);
                self.end_attempt(attempt, error.context(&pairing.name), effects);
            }
        }
        Ok(())
    }

    /// Lets a new leg go on from the one whose link has broken. Gives whether there is such a one.
    fn take_over(&mut self, leg: &mut TxLeg, effects: &mut Effects) -> bool {
        let Some(broken) = self.legs.select(|broken| broken.is_continued_by(leg)).next() else {
            return false;
        };
        broken.hand_over(leg, effects);
        true
    }

    pub fn on_link_broken(&mut self, peer: PeerId, reason: &Error, effects: &Effects) {
        for leg in self.legs.select(|leg| leg.peer == peer) {
            leg.on_link_broken(reason, effects);
        }
    }

    pub fn on_written(&mut self, peer: PeerId, write: &Write, delivery: Delivery, effects: &mut Effects) {
        let Some(leg) = self.legs.get_mut(LegId { peer, serial: write.transfer.serial }) else { return };
        let bytes = write.source.len();
        let (direct_bytes, staged_bytes) = match delivery {
            Delivery::Direct => (bytes, 0),
            Delivery::Staged => (0, bytes),
            Delivery::Mixed { direct_bytes } => (direct_bytes, bytes - direct_bytes),
            Delivery::Halted => (0, 0),
        };
        // The receiver learns of any other slice from its chunks.
        let news = (delivery == Delivery::Direct).then(|| ToReceiver::Written(write.area.clone()));
        leg.on_read_ended(news, effects);
        for (bytes, path) in leg.pairing.by_path(direct_bytes, staged_bytes) {
            self.status.count(bytes, path);
            effects.note(Note::Moved(peer, bytes, path));
        }
    }

    pub fn on_checksummed(&mut self, job: &ChecksumJob, sums: Result<Vec<u32>>, effects: &mut Effects) {
        let id = LegId { peer: job.peer, serial: job.transfer.serial };
        let news = match sums {
            Ok(sums) => {
                let bytes = sums.into_iter().flat_map(u32::to_le_bytes).collect();
                Some(ToReceiver::Checksums(job.area.clone(), bytes))
            }
            Err(error) => {
                let is_its = |leg: &TxLeg| leg.peer == id.peer && leg.transfer.serial == id.serial;
                self.fail_legs(effects, |leg, _| is_its(leg).then(|| error.clone()));
                None
            }
        };
        if let Some(leg) = self.legs.get_mut(id) {
            leg.on_read_ended(news, effects);
        }
    }

    pub fn on_peer_lost(&mut self, peer: PeerId, error: &Error, effects: &mut Effects) {
        self.fail_legs(effects, |leg, _| (leg.peer == peer && !leg.received).then(|| error.clone()));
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

    /// Stops serving the request.
    pub fn close(&mut self, end: Result<()>, effects: &mut Effects) {
        if self.end.is_some() {
            return;
        }
        // Letting go of a request that was kept after its delivery cancels nothing.
        let end = if self.delivered.is_some() { Ok(()) } else { end };
        self.status.delivered = self.status.delivered.or(self.delivered);
        match &end {
            Ok(()) => self.status.reach(SessionState::FullyTransferred),
            Err(error) => self.status.fail(error),
        }
        let reason = end.clone().err().unwrap_or_else(already_transferred);
        for leg in self.legs.select(|_| true) {
            if let Some(offer) = &self.offer {
                leg.announce(offer, effects);
            }
            leg.stop(Some(&reason), effects);
        }
        self.signals.set();
        self.end = Some(end);
    }

    /// Does all that the last input made possible. Every input is followed by this.
    pub fn settle(&mut self, effects: &mut Effects) {
        if let (Some(offer), Some(source)) = (&self.offer, &self.source) {
            let mut failures = Vec::new();
            self.legs.for_each_touched(|leg| {
                if let Err(error) = leg.advance(offer, source, effects) {
                    failures.push((leg.attempt(), error));
                }
            });
            for (attempt, error) in failures {
                self.end_attempt(attempt, error, effects);
            }
            self.note_progress(effects);
            self.count_answers(effects);
        }
        self.leg_deadline = None;
        self.legs.for_each_touched(|leg| {
            if !leg.is_stopped() || leg.is_writing() {
                leg.time_wait(effects);
            }
            self.leg_deadline = self.leg_deadline.into_iter().chain(leg.deadline()).min();
        });
        self.legs.prune();
        if self.end.is_some() && self.legs.is_empty() {
            self.source = None;
            self.status.released = true;
        }
        let has_news =
            self.reported != self.status.news() || self.reported_receivers != self.receivers.version;
        if self.is_opened() && has_news {
            self.reported = self.status.news();
            self.reported_receivers = self.receivers.version;
            let receivers = Some(self.receivers.list.clone());
            effects.act(Action::Report(self.id, Status { receivers, ..self.status.clone() }));
        }
    }

    /// The earliest deadline that the last input may have set. After [`on_time`](Self::on_time), the earliest of all.
    pub fn deadline(&self) -> Option<Time> {
        self.leg_deadline.into_iter().chain(self.lease()).min()
    }

    pub fn pinned_pages(&self) -> usize {
        self.source.as_ref().map_or(0, |source| source.pinned_pages)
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

    /// Whether the session has nothing left to do or to remember.
    pub fn is_over(&self) -> bool {
        self.status.released || (!self.is_opened() && self.legs.is_empty() && self.ended.is_empty())
    }

    /// What to remember. A claim that merely went away leaves nothing.
    pub fn ending(&self) -> Option<Ending> {
        let error = self.end.clone()?.err();
        let cancelled = error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Cancelled);
        (self.is_opened() || cancelled).then_some(Ending {
            error,
            offered_attempt: self.offer.as_ref().map(Offer::attempt),
            last_attempt: self.last_attempt,
        })
    }

    fn note_progress(&mut self, effects: &mut Effects) {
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
    fn count_answers(&mut self, effects: &mut Effects) {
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
    fn some_failure(&self) -> Option<Error> {
        self.ended.values().rfind(|error| error.kind() != ErrorKind::Cancelled).cloned()
    }

    /// Another rank's part of an attempt that has delivered here may take that long to fail.
    fn keep_for_a_retry(&mut self, effects: &Effects) {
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

    fn lease_start(&self, effects: &Effects) -> Time {
        self.lease_end.saturating_sub(effects.limits.lease)
    }

    /// It never shortens a longer lease, such as follows a delivery.
    fn renew_lease(&mut self, effects: &Effects) {
        self.extend_lease(effects.limits.lease, effects);
    }

    /// Ends the attempts of the legs that are still served, and with which `check` finds something wrong.
    fn fail_legs(&mut self, effects: &mut Effects, check: impl Fn(&TxLeg, &Effects) -> Option<Error>) {
        let served = self.legs.iter().filter(|leg| !leg.is_stopped());
        let failures: Vec<_> = served.filter_map(|leg| Some((leg.attempt(), check(leg, effects)?))).collect();
        for (attempt, error) in failures {
            self.end_attempt(attempt, error, effects);
        }
    }

    /// Two instances that claim one attempt may want two prompts, so a bare claim that has a rival is not served.
    fn fail_rivals(&mut self, effects: &mut Effects) {
        let Some(offer) = &self.offer else { return };
        let may_have_rivals = self.legs.attempts() > 1 || !self.taken_attempts.is_empty();
        if offer.after_delivery == AfterDelivery::KeepForAll || self.is_shared || !may_have_rivals {
            return;
        }
        let claims = || self.legs.iter().filter(|leg| leg.has_fitting_claim(offer));
        let bare: BTreeSet<_> =
            claims().filter(|leg| offer.is_bare(leg.transfer)).map(TxLeg::attempt).collect();
        for attempt in &bare {
            if claims().map(TxLeg::attempt).any(|rival| rival.number == attempt.number && rival != *attempt) {
                self.taken_attempts.insert(attempt.number);
            }
        }
        for attempt in bare {
            if self.taken_attempts.contains(&attempt.number) {
                let error = ambiguous(self.id.request, "was claimed by two instances under one attempt");
                self.end_attempt(attempt, error, effects);
            }
        }
    }

    /// Ends an attempt. The source stays for another lease, for a retry, unless its one receiver has cancelled it.
    fn end_attempt(&mut self, attempt: Attempt, error: Error, effects: &mut Effects) {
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

impl Drop for TxMachine {
    fn drop(&mut self) {
        if self.legs.iter().any(TxLeg::is_writing) {
            std::mem::forget(self.source.take());
        }
    }
}
