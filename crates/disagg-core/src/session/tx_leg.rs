//! A sending session's dealings with one generation rank.

use std::sync::Arc;
use std::time::Duration;

use super::tx_legs::Milestone;
use super::waiting::Waiting;
use super::{
    Action, Awaited, ChecksumJob, Direction, Effects, Note, Offer, Pairing, PeerId, Source, Time, Write,
};
use crate::cache::Pages;
use crate::planner::{Area, MAX_CELLS};
use crate::schedule::Ticket;
use crate::topology::InstanceId;
use crate::wire::{Claim, Granted, ToReceiver, TransferId};
use crate::{Error, Halt, Result, ensure, error};

/// The legs that succeed or fail together: one try by one attention-DP group of one instance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Attempt {
    pub group: (InstanceId, u32),
    pub number: u32,
}

pub(super) struct TxLeg {
    pub peer: PeerId,
    pub transfer: TransferId,
    pub pairing: Arc<Pairing>,
    claim: Option<Arc<Claim>>,
    /// What the grant wants of this rank, and how much of that has been given to the driver.
    owed_bytes: u64,
    issued_bytes: u64,
    slices_taken: usize,
    /// The writes and the checksums that read the source.
    writes_in_flight: u32,
    offered: bool,
    aux_sent: bool,
    pub landed: bool,
    pub received: bool,
    pub deadline: Option<Time>,
    pub waiting: Waiting,
    halt: Halt,
}

impl TxLeg {
    /// The session has waited for this receiver `since` then.
    pub fn new(peer: PeerId, transfer: TransferId, pairing: Arc<Pairing>, since: Time) -> Self {
        Self {
            peer,
            transfer,
            pairing,
            claim: None,
            owed_bytes: 0,
            issued_bytes: 0,
            slices_taken: 0,
            writes_in_flight: 0,
            offered: false,
            aux_sent: false,
            landed: false,
            received: false,
            deadline: None,
            waiting: Waiting { awaits: Awaited::Grant, since },
            halt: Halt::default(),
        }
    }

    pub fn attempt(&self) -> Attempt {
        Attempt { group: self.pairing.group, number: self.transfer.attempt }
    }

    /// Whether it has made a claim that passes for the offer's.
    pub fn has_fitting_claim(&self, offer: &Offer) -> bool {
        let fits = |claim| offer.check_claim(self.transfer, claim, &self.pairing.name).is_ok();
        !self.is_stopped() && self.claim.as_deref().is_some_and(fits)
    }

    fn grant(&self) -> Option<&Granted> {
        self.claim.as_ref()?.grant.as_ref()
    }

    fn owes_aux(&self) -> bool {
        self.pairing.carries_aux && !self.aux_sent
    }

    fn is_granted(&self) -> bool {
        self.grant().is_some() || self.received
    }

    /// Whether the receiver has all the cache that it wants of this rank.
    fn has_landed(&self) -> bool {
        self.landed || self.received || (self.grant().is_some() && self.owed_bytes == 0)
    }

    /// `None` once it has stopped.
    pub fn milestone(&self) -> Option<Milestone> {
        if self.is_stopped() {
            None
        } else if self.received {
            Some(Milestone::Received)
        } else if self.is_granted() && self.has_landed() {
            Some(Milestone::Landed)
        } else if self.is_granted() {
            Some(Milestone::Granted)
        } else {
            Some(Milestone::Claimed)
        }
    }

    pub fn has_started(&self) -> bool {
        self.issued_bytes > 0
    }

    pub fn is_writing(&self) -> bool {
        self.writes_in_flight > 0
    }

    pub fn is_stopped(&self) -> bool {
        self.halt.is_set()
    }

    /// A repeated claim changes nothing: the first grant stands. The node has checked its limits.
    pub fn on_claim(&mut self, claim: Claim) -> Result<()> {
        if self.grant().is_some() {
            return Ok(());
        }
        self.pairing.link.as_ref().map_err(Error::clone)?;
        if let Some(grant) = &claim.grant {
            self.pairing = self.pairing.for_grant(&grant.whole_groups)?;
        }
        self.claim = Some(Arc::new(claim));
        Ok(())
    }

    /// Sends whatever the source and the claim now allow.
    pub fn advance(&mut self, offer: &Offer, source: &Source, effects: &mut Effects) -> Result<()> {
        if self.is_stopped() || self.received {
            return Ok(());
        }
        let Some(claim) = self.claim.clone() else { return Ok(()) };
        self.announce(offer, effects);
        let name = &self.pairing.name;
        offer.check_claim(self.transfer, &claim, name)?;
        let Some(grant) = &claim.grant else { return Ok(()) };
        let ours = source.prompt_tokens();
        let theirs = grant.wanted.prompt_tokens;
        ensure!(
            ours == theirs,
            Mismatch,
            "the prompt has {ours} tokens on the context side and {theirs} on {name}"
        );

        self.pairing.plan.check_size(grant.wanted)?;
        self.owed_bytes = self.pairing.plan.bytes(grant.wanted, &Area::ALL);
        let ticket =
            Ticket { priority: offer.priority_of(&claim), peer: self.peer, serial: self.transfer.serial };
        while let Some((area, pages)) = source.take_ready(&mut self.slices_taken) {
            self.start(self.plan(grant, ticket, area, pages)?, effects);
        }
        if source.is_exhausted(self.slices_taken) && self.issued_bytes != self.owed_bytes {
            let gap = self
                .pairing
                .plan
                .first_gap(grant.wanted, |layer, token| source.coverage.covered_to(layer, token));
            return Err(gap.unwrap_or_else(|| error!(Missing, "the slices do not cover the prompt")));
        }
        if self.owes_aux()
            && let Some(aux) = &source.aux
        {
            effects.tell_receiver(self.peer, self.transfer, ToReceiver::Aux(aux.clone()));
            self.aux_sent = true;
        }
        Ok(())
    }

    /// Notes what it waits for now.
    pub fn time_wait(&mut self, effects: &mut Effects) {
        let awaits = if self.is_stopped() {
            Awaited::Copies
        } else if !self.is_granted() {
            Awaited::Grant
        } else if self.is_writing() {
            Awaited::Wire
        } else if self.slices_taken == 0 || self.issued_bytes < self.owed_bytes || self.owes_aux() {
            Awaited::Producer
        } else {
            Awaited::Confirmation
        };
        if let Some((awaited, time)) = self.waiting.turn(awaits, effects.now) {
            effects.note(Note::Waited(self.peer, awaited, time));
        }
    }

    /// Tells a receiver that asked several groups that this one has the request.
    pub fn announce(&mut self, offer: &Offer, effects: &mut Effects) {
        if !self.offered && self.claim.as_ref().is_some_and(|claim| claim.probe) {
            self.offered = true;
            effects.tell_receiver(self.peer, self.transfer, ToReceiver::Offered(offer.attempt()));
        }
    }

    fn plan(&self, grant: &Granted, ticket: Ticket, area: Area, pages: &Pages) -> Result<Write> {
        let plan = &self.pairing.plan;
        let source = Arc::new(plan.source(grant.wanted, &area, &pages.lists)?);
        ensure!(
            !self.pairing.checksums || source.cell_count() <= MAX_CELLS,
            Invalid,
            "a slice with checksums has at most {MAX_CELLS} blocks over all its buffers; send smaller slices"
        );
        let destination = match self.pairing.direct_path() {
            Some(_) => Some(Arc::new(plan.destination(grant.wanted, &area, &grant.blocks)?)),
            None => None,
        };
        Ok(Write { transfer: self.transfer, area, ticket, source, destination, halt: self.halt.clone() })
    }

    fn start(&mut self, write: Write, effects: &mut Effects) {
        if !write.source.is_empty() {
            self.issued_bytes += write.source.len();
            self.writes_in_flight += 1;
            self.deadline = self.deadline.or(Some(effects.now + self.timeout(effects)));
            let Write { transfer, area, source: pages, halt, .. } = write.clone();
            effects.act(Action::Write(self.peer, write));
            if self.pairing.checksums {
                self.writes_in_flight += 1;
                let peer = self.peer;
                let direction = Direction::Send;
                effects.act(Action::Checksum(ChecksumJob { peer, direction, transfer, area, pages, halt }));
            }
        } else if self.issued_bytes < self.owed_bytes {
            // Nothing of this slice is for this receiver. It is told all the same, so that the areas in its account
            // join up and stay few.
            effects.tell_receiver(self.peer, self.transfer, ToReceiver::Written(write.area));
        }
    }

    pub fn timeout(&self, effects: &Effects) -> Duration {
        let theirs =
            self.claim.as_ref().map_or(Duration::MAX, |claim| Duration::from_millis(claim.timeout_ms));
        effects.limits.transfer_timeout.min(theirs)
    }

    /// A write or a checksum has ended, and the receiver may have to hear of it.
    pub fn on_read_ended(&mut self, news: Option<ToReceiver>, effects: &mut Effects) {
        self.writes_in_flight = self.writes_in_flight.saturating_sub(1);
        if self.is_stopped() {
            return self.confirm_if_quiet(effects);
        }
        if let Some(news) = news {
            effects.tell_receiver(self.peer, self.transfer, news);
        }
        self.waiting.since = effects.now;
        // Between slices the wait is prefill's, and has no deadline for as long as heartbeats come.
        let waiting = self.is_writing() || (self.issued_bytes == self.owed_bytes && !self.has_landed());
        self.deadline = waiting.then(|| effects.now + self.timeout(effects));
    }

    /// Ends the leg. The receiver hears the reason at once, and that we are quiet once we are.
    pub fn stop(&mut self, reason: Option<&Error>, effects: &mut Effects) {
        if self.is_stopped() {
            return;
        }
        self.halt.set();
        self.deadline = None;
        if !self.received
            && let Some(reason) = reason
        {
            effects.dismiss(self.peer, self.transfer, reason.clone());
        }
        self.confirm_if_quiet(effects);
    }

    fn confirm_if_quiet(&self, effects: &mut Effects) {
        if !self.is_writing() && !self.received {
            effects.tell_receiver(self.peer, self.transfer, ToReceiver::Quiet);
        }
    }
}
