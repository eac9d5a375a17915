//! A sending session's dealings with one generation rank.

use std::sync::Arc;
use std::time::Duration;

use super::legs::Milestone;
use super::source::Cursor;
use crate::cache::Pages;
use crate::planner::{Area, MAX_CELLS};
use crate::schedule::Ticket;
use crate::session::coverage::intersect;
use crate::session::waiting::Waiting;
use crate::session::{
    Action, Awaited, ChecksumJob, Direction, DpGroup, Effects, Note, Offer, Pairing, PeerId, Source, Time,
    Write,
};
use crate::wire::{Claim, Granted, Resumed, ToReceiver, TransferId};
use crate::{Error, Halt, Latch, Result, ensure, error};

/// The legs that succeed or fail together: one try by one attention-DP group of one instance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Attempt {
    pub group: DpGroup,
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
    cursor: Cursor,
    /// The writes and the checksums that read the source.
    writes_in_flight: u32,
    /// The slice that was issued ahead of its signal. No later one follows until that has fired.
    armed: Option<Armed>,
    offered: bool,
    aux_sent: bool,
    landed: bool,
    pub received: bool,
    deadline: Option<Time>,
    /// Set if its link has broken. It then only waits for its receiver to claim again.
    interruption: Option<Interruption>,
    pub waiting: Waiting,
    halt: Halt,
}

struct Armed {
    fired: Latch,
    bytes: u64,
}

struct Interruption {
    reason: Error,
    deadline: Time,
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
            cursor: Cursor::default(),
            writes_in_flight: 0,
            armed: None,
            offered: false,
            aux_sent: false,
            landed: false,
            received: false,
            deadline: None,
            interruption: None,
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

    pub fn grant(&self) -> Option<&Granted> {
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
        self.issued_bytes > self.armed_bytes()
    }

    fn armed_bytes(&self) -> u64 {
        self.armed.as_ref().map_or(0, |armed| armed.bytes)
    }

    /// Whether a write is under way that waits for no signal.
    fn is_moving(&self) -> bool {
        self.writes_in_flight > u32::from(self.armed_bytes() > 0)
    }

    /// Between slices the wait is prefill's, and has no deadline for as long as heartbeats come.
    fn needs_deadline(&self) -> bool {
        let has_sent_all = self.issued_bytes - self.armed_bytes() == self.owed_bytes;
        self.is_moving() || (has_sent_all && !self.has_landed())
    }

    pub fn is_writing(&self) -> bool {
        self.writes_in_flight > 0
    }

    pub fn is_stopped(&self) -> bool {
        self.halt.is_set()
    }

    /// A repeated claim changes nothing: the first grant stands. The node has checked its limits.
    pub fn on_claim(&mut self, claim: Claim, effects: &Effects) -> Result<()> {
        if self.grant().is_some() {
            return Ok(());
        }
        self.pairing.link.as_ref().map_err(Error::clone)?;
        if let Some(grant) = &claim.grant {
            self.pairing = self.pairing.for_grant(&grant.whole_groups)?;
        }
        let awaits_fence = claim.resumed.as_ref().is_some_and(|resumed| resumed.awaits_fence);
        self.claim = Some(Arc::new(claim));
        self.deadline = awaits_fence.then(|| effects.now + self.timeout(effects));
        Ok(())
    }

    pub fn on_landed(&mut self) {
        self.landed = true;
        self.deadline = None;
    }

    pub fn on_received(&mut self) {
        self.received = true;
        self.deadline = None;
        self.interruption = None;
    }

    pub fn on_link_broken(&mut self, reason: &Error, effects: &Effects) {
        if !self.is_stopped() && !self.received {
            let deadline = effects.now + self.timeout(effects);
            self.interruption = Some(Interruption { reason: reason.clone(), deadline });
        }
    }

    /// Whether `next` is the same transfer as this one, whose link has broken.
    pub fn is_continued_by(&self, next: &Self) -> bool {
        self.interruption.is_some()
            && self.transfer == next.transfer
            && self.pairing.identity() == next.pairing.identity()
    }

    /// Ends this leg in favour of `next`, which will go through the same slices. This one only waits for its writes.
    pub fn hand_over(&mut self, next: &mut Self, effects: &mut Effects) {
        next.cursor = std::mem::take(&mut self.cursor).rewound();
        self.stop(None, effects);
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.interruption {
            Some(interruption) => Some(interruption.deadline),
            None => self.deadline,
        }
    }

    /// Why it fails, if its deadline has passed.
    pub fn overdue(&self, effects: &Effects) -> Option<Error> {
        if self.deadline()? > effects.now {
            return None;
        }
        let name = &self.pairing.name;
        let timeout = self.timeout(effects);
        Some(if let Some(interruption) = &self.interruption {
            interruption.reason.clone().context(format_args!("no new link was made within {timeout:?}"))
        } else if !self.is_granted() {
            error!(Timeout, "after {timeout:?} a broken link was still not fenced by {name}")
        } else if self.is_moving() {
            error!(Timeout, "after {timeout:?} a slice was still being sent to {name}")
        } else {
            error!(Timeout, "after {timeout:?} all was sent, but not confirmed by {name}")
        })
    }

    /// Sends whatever the source and the claim now allow.
    pub fn advance(&mut self, offer: &Offer, source: &Source, effects: &mut Effects) -> Result<()> {
        if self.is_stopped() || self.received || self.interruption.is_some() {
            return Ok(());
        }
        let Some(claim) = self.claim.clone() else { return Ok(()) };
        self.announce(offer, effects);
        let name = &self.pairing.name;
        offer.check_claim(self.transfer, &claim, name)?;
        let Some(grant) = &claim.grant else { return Ok(()) };
        source.check_prompt(grant.wanted.prompt_tokens, claim.prompt_hash.as_deref(), name)?;
        if source.is_history() {
            self.pairing.plan.check_prefix(grant.wanted, source.prompt_tokens())?;
        }
        self.pairing.plan.check_size(grant.wanted)?;
        self.owed_bytes = self.pairing.plan.bytes(grant.wanted, &Area::ALL);
        let ticket =
            Ticket { priority: offer.priority_of(&claim), peer: self.peer, serial: self.transfer.serial };
        self.armed.take_if(|armed| armed.fired.is_set());
        while self.armed.is_none()
            && let Some((area, pages)) = source.take_ready(&mut self.cursor)
        {
            let write = self.plan(grant, ticket, area, pages)?;
            self.start(write, claim.resumed.as_deref(), effects);
        }
        if self.armed.is_none()
            && self.pairing.arms()
            && claim.resumed.is_none()
            && let Some((area, pages, trigger)) = source.take_to_arm(&mut self.cursor)
        {
            let write = self.plan(grant, ticket, area, pages)?;
            self.armed = Some(Armed { fired: trigger.fired.clone(), bytes: write.source.len() });
            self.start(Write { trigger: Some(trigger), ..write }, None, effects);
        }
        if self.deadline.is_none() && self.needs_deadline() {
            self.deadline = Some(effects.now + self.timeout(effects));
        }
        if source.is_exhausted(&self.cursor) && self.issued_bytes != self.owed_bytes {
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
        } else if self.interruption.is_some() {
            Awaited::Connection
        } else if !self.is_granted() {
            Awaited::Grant
        } else if self.is_moving() {
            Awaited::Wire
        } else if self.cursor.is_at_start()
            || self.issued_bytes - self.armed_bytes() < self.owed_bytes
            || self.owes_aux()
        {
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
        let halt = self.halt.clone();
        Ok(Write {
            transfer: self.transfer,
            area,
            ticket,
            source,
            destination,
            start: 0,
            halt,
            trigger: None,
        })
    }

    fn start(&mut self, mut write: Write, resumed: Option<&Resumed>, effects: &mut Effects) {
        if write.source.is_empty() {
            // Nothing of this slice is for this receiver. It is told all the same, so that the areas in its account
            // join up and stay few.
            if self.issued_bytes < self.owed_bytes {
                effects.tell_receiver(self.peer, self.transfer, ToReceiver::Written(write.area));
            }
            return;
        }
        self.issued_bytes += write.source.len();
        let Write { transfer, area, source: pages, halt, .. } = write.clone();
        write.start = resumed.map_or(0, |resumed| delivered_bytes(resumed, &write));
        if write.start < write.source.len() {
            self.begin_read(Action::Write(self.peer, write), effects);
        }
        // The sums of a slice that has arrived may have been lost with its connection, so they are sent again too.
        if self.pairing.checksums {
            let job =
                ChecksumJob { peer: self.peer, direction: Direction::Send, transfer, area, pages, halt };
            self.begin_read(Action::Checksum(job), effects);
        }
    }

    fn begin_read(&mut self, read: Action, effects: &mut Effects) {
        self.writes_in_flight += 1;
        effects.act(read);
    }

    fn timeout(&self, effects: &Effects) -> Duration {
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
        self.deadline = self.needs_deadline().then(|| effects.now + self.timeout(effects));
    }

    /// Ends the leg. The receiver hears the reason at once, and that we are quiet once we are.
    pub fn stop(&mut self, reason: Option<&Error>, effects: &mut Effects) {
        if self.is_stopped() {
            return;
        }
        self.halt.set();
        self.deadline = None;
        self.interruption = None;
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

/// How much of a slice, from its start, need not be sent again.
fn delivered_bytes(resumed: &Resumed, write: &Write) -> u64 {
    if resumed.covered.iter().any(|area| intersect(area, &write.area)) {
        return write.source.len();
    }
    match resumed.partial.iter().find(|slice| slice.area == write.area) {
        Some(slice) if write.destination.is_none() && slice.bytes < write.source.len() => slice.bytes,
        _ => 0,
    }
}
