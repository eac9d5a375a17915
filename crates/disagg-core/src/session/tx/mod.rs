//! The sending session: one request on one context rank, over any number of attempts.

mod attempts;
mod claims;
mod ending;
mod lease;
mod leg;
mod legs;
mod offer;
mod pages;
mod receivers;
mod source;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use ending::Ending;
use ending::already_transferred;
use leg::{Attempt, TxLeg};
use legs::{LegId, Legs};
pub(crate) use offer::Offer;
pub(super) use offer::ambiguous;
pub use offer::{AfterDelivery, Origin};
pub use pages::SliceHold;
use receivers::Receivers;
pub use receivers::{Receiver, ReceiverState};
pub use source::HeldSource;
pub(crate) use source::Source;

use super::status::News;
use super::{
    Action, ChecksumJob, Delivery, Effects, Note, PeerId, SessionId, SessionState, Status, Time, Wait, Write,
};
use crate::cache::Pages;
use crate::request::{Aux, KvSlice, RequestParams};
use crate::wire::ToReceiver;
use crate::{Error, ErrorKind, Halt, Result};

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

    pub fn pinned_pages(&self) -> usize {
        self.source.as_ref().map_or(0, |source| source.pinned_pages)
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
}

impl Drop for TxMachine {
    fn drop(&mut self) {
        if self.legs.iter().any(TxLeg::is_writing) {
            std::mem::forget(self.source.take());
        }
    }
}
