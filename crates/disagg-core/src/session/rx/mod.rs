//! The receiving session: one attempt at one request on one generation rank.

mod awaited;
mod checksums;
mod claims;
mod leg;
mod pages;
mod probe;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use leg::RxLeg;
use leg::{Arrival, Told};
use pages::GrantedPages;
pub use pages::HeldGrant;
use probe::Probe;

use super::pairing::reported_by;
use super::status::News;
use super::waiting::Waiting;
use super::{
    Action, Awaited, ChecksumJob, Direction, DpRank, Effects, Note, Pairing, PeerId, Placing, SessionId,
    SessionState, Status, Time, Wait,
};
use crate::request::{Aux, Grant, RequestParams};
use crate::schedule::Ticket;
use crate::wire::{Chunk, ToReceiver, TransferId};
use crate::{Error, Halt, Result, ensure, error};

/// It has no clock of its own: the senders enforce its deadline, and their silence ends their connections.
pub(crate) struct RxMachine {
    pub id: SessionId,
    pub params: RequestParams,
    transfer: TransferId,
    /// `None` until the context instance's ranks are known.
    legs: Option<BTreeMap<PeerId, RxLeg>>,
    /// The attention-DP group that has the request, once that is known.
    group: Option<DpRank>,
    probe: Probe,
    grant: Option<Grant>,
    /// It comes and goes with the grant.
    held: Option<GrantedPages>,
    grant_is_ready: bool,
    aux: Option<Aux>,
    chunks_being_placed: u32,
    status: Status,
    reported: News,
    waiting: Waiting,
    halt: Halt,
}

impl RxMachine {
    pub fn new(id: SessionId, params: RequestParams, now: Time) -> Self {
        let status = Status::default();
        Self {
            id,
            transfer: TransferId {
                request: id.request,
                attempt: params.attempt,
                serial: id.serial,
                nonce: params.nonce,
                is_shared: params.is_shared(),
            },
            params,
            legs: None,
            group: None,
            probe: Probe::default(),
            grant: None,
            held: None,
            grant_is_ready: false,
            aux: None,
            chunks_being_placed: 0,
            reported: status.news(),
            status,
            waiting: Waiting { awaits: Awaited::Connection, since: now },
            halt: Halt::default(),
        }
    }

    pub fn transfer(&self) -> TransferId {
        self.transfer
    }

    pub fn is_routed(&self) -> bool {
        self.legs.is_some()
    }

    /// Learns its senders.
    pub fn route(&mut self, senders: Result<Vec<(PeerId, RxLeg)>>) {
        let senders = senders.unwrap_or_else(|error| {
            self.fail(&error);
            Vec::new()
        });
        self.legs = Some(senders.into_iter().collect());
        // With senders in several attention-DP groups, the probe must first find the one that has the request.
        let first = self.legs().next().map(|leg| leg.dp_rank);
        if self.legs().all(|leg| Some(leg.dp_rank) == first) {
            self.group = first;
        }
    }

    /// After the outcome a grant is dropped unused.
    pub fn grant(&mut self, held: HeldGrant, effects: &mut Effects) -> Result<()> {
        if self.status.state.is_final() {
            return Ok(());
        }
        ensure!(self.grant.is_none(), Invalid, "request {} was granted pages twice", self.id.request);
        let HeldGrant { pages, mut grant } = held;
        self.held = Some(pages?);
        match grant.after.take() {
            Some(signal) => effects.act(Action::PollSignal(Wait::Grant(self.id), signal, self.halt.clone())),
            None => self.grant_is_ready = true,
        }
        self.grant = Some(grant);
        Ok(())
    }

    pub fn on_signal(&mut self, fired: Result<()>) {
        match fired {
            Ok(()) => self.grant_is_ready = true,
            Err(error) => self.fail(&error.context("waiting for the pages to be free")),
        }
    }

    pub fn fail(&mut self, error: &Error) {
        self.status.fail(error);
        self.halt.set();
    }

    pub fn on_connected(&mut self, peer: PeerId, pairing: &Arc<Pairing>) {
        let Some(leg) = self.leg(peer) else { return };
        let refusal = pairing.link.as_ref().err().map(|refusal| leg.after_break(refusal));
        leg.on_connected(pairing);
        if let Some(refusal) = refusal {
            self.fail(&refusal);
        }
    }

    /// Fails if its links to `peer` keep breaking. The sender can still be told, so this comes before [`Self::relink`].
    pub fn on_link_broken(&mut self, peer: PeerId, reason: &Error) {
        if self.leg(peer).is_some_and(|leg| !leg.survives_break()) {
            self.fail_leg(peer, reason);
        }
    }

    /// Whether it has more to tell `peer`, or to get from it.
    pub fn needs(&self, peer: PeerId) -> bool {
        self.legs.as_ref().and_then(|legs| legs.get(&peer)).is_some_and(|leg| leg.told < Told::Everything)
    }

    /// Goes on over the connection `next`, which is the same sender's as the `broken` one.
    pub fn relink(&mut self, broken: PeerId, next: PeerId, reason: &Error) {
        if self.needs(broken)
            && let Some(legs) = &mut self.legs
            && let Some(mut leg) = legs.remove(&broken)
        {
            leg.leave(broken, reason);
            legs.insert(next, leg);
        }
    }

    /// The pages stay exposed: a closed connection does not prove that the sender has stopped.
    pub fn on_peer_lost(&mut self, peer: PeerId, error: &Error) {
        let needs_aux = self.aux.is_none();
        let Some(leg) = self.leg(peer) else { return };
        leg.told = Told::Everything;
        let owes_aux = needs_aux && leg.carries_aux();
        if !leg.is_complete() || owes_aux {
            let error = leg.after_break(error);
            self.fail_leg(peer, &error);
        }
    }

    pub fn on_fenced(&mut self, peer: PeerId) {
        if let Some(leg) = self.leg(peer) {
            leg.exposed = false;
        }
        for leg in self.legs.iter_mut().flat_map(BTreeMap::values_mut) {
            leg.breaks.unfenced.take_if(|(broken, _)| *broken == peer);
        }
    }

    /// # Errors
    /// If the sender broke the protocol.
    pub fn on_message(
        &mut self,
        peer: PeerId,
        pairing: &Pairing,
        message: ToReceiver,
        effects: &mut Effects,
    ) -> Result<()> {
        let Some(leg) = self.legs.as_mut().and_then(|legs| legs.get_mut(&peer)) else { return Ok(()) };
        let ended = self.status.state.is_final();
        let grant = self.grant.as_ref();
        let grant = || grant.ok_or_else(|| error!(Protocol, "it sent data before the grant"));
        let group = leg.dp_rank;
        leg.has_begun |=
            matches!(message, ToReceiver::Written(_) | ToReceiver::Checksums(..) | ToReceiver::Aux(_));
        match message {
            ToReceiver::Quiet => leg.exposed = false,
            _ if ended => {}
            ToReceiver::Offered(attempt) => self.probe.on_offered(group, attempt),
            ToReceiver::History(attempt) => self.probe.on_history(group, attempt),
            ToReceiver::Written(area) => {
                let arrived = leg.on_written(area, grant()?.wanted)?;
                self.count(peer, arrived, effects);
            }
            ToReceiver::Checksums(area, sums) => leg.on_checksums(area, sums, grant()?)?,
            ToReceiver::Aux(aux) => {
                aux.check()?;
                ensure!(
                    pairing.carries_aux && leg.told >= Told::Grant,
                    Protocol,
                    "it sent an aux that is not its to send"
                );
                self.aux.get_or_insert(aux);
            }
            ToReceiver::Failed(error) => {
                leg.dismissed = true;
                self.fail_leg(peer, &reported_by(&pairing.name, error));
            }
        }
        Ok(())
    }

    /// # Errors
    /// If the chunk lies outside the grant.
    pub fn place(&mut self, peer: PeerId, chunk: &Chunk) -> Result<Option<Placing>> {
        if self.status.state.is_final() {
            return Ok(None);
        }
        let Some(leg) = self.legs.as_mut().and_then(|legs| legs.get_mut(&peer)) else { return Ok(None) };
        let Some(grant) = &self.grant else { return Ok(None) };
        let Some(destination) = leg.locate(chunk, grant)? else { return Ok(None) };
        self.chunks_being_placed += 1;
        self.status.reach(SessionState::Transferring);
        let ticket = Ticket { priority: self.params.priority, peer, serial: self.transfer.serial };
        Ok(Some(Placing { destination, ticket, halt: self.halt.clone() }))
    }

    /// # Errors
    /// If the sender broke the protocol.
    pub fn on_placed(
        &mut self,
        peer: PeerId,
        chunk: &Chunk,
        placed: bool,
        effects: &mut Effects,
    ) -> Result<()> {
        self.chunks_being_placed = self.chunks_being_placed.saturating_sub(1);
        if placed && let Some(leg) = self.leg(peer) {
            let arrived = leg.on_placed(chunk)?;
            self.count(peer, arrived, effects);
        }
        Ok(())
    }

    pub fn on_checksummed(&mut self, job: &ChecksumJob, found: Result<Vec<u32>>) {
        let Some(wanted) = self.grant.as_ref().map(|grant| grant.wanted) else { return };
        let Some(leg) = self.leg_that_used(job.peer) else { return };
        if let Err(error) = leg.on_checksummed(&job.area, found, wanted) {
            self.fail(&error);
        }
    }

    /// Does all that the last input made possible. Every input is followed by this.
    pub fn settle(&mut self, effects: &mut Effects) {
        if let Err(error) = self.choose_group().and_then(|()| self.fit_plans()) {
            self.fail(&error);
        }
        self.note_progress();
        let has_granted = self.tell_senders(effects);
        if has_granted {
            // That makes the session ready, or even complete if it wants nothing of its senders.
            self.note_progress();
            self.tell_senders(effects);
        }
        self.begin_checksums(effects);
        self.waiting.turn(self.awaits().0, effects.now);
        if self.status.state.is_final() && !self.is_reachable() && !self.status.released {
            self.release();
        }
        if self.reported != self.status.news() {
            self.reported = self.status.news();
            // The report takes the pages along, so that this session no longer pins them.
            let received = self.status.received.take();
            effects.act(Action::Report(self.id, Status { received, ..self.status.clone() }));
        }
    }

    fn release(&mut self) {
        self.held = None;
        let pages = self.grant.take().map(|grant| grant.pages);
        let aux = self.aux.take();
        if self.status.error.is_none() {
            self.status.received = pages.zip(aux);
        }
        self.status.released = true;
    }

    /// Whether its pages are released and every sender knows the outcome.
    pub fn is_over(&self) -> bool {
        self.status.released && self.is_routed() && self.legs().all(|leg| leg.told == Told::Everything)
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn pinned_pages(&self) -> usize {
        self.grant.as_ref().map_or(0, |grant| grant.pages.lists.pages())
    }

    /// The pages that it keeps, after a failure, until they are safe.
    pub fn quarantined_pages(&self) -> usize {
        if self.status.state.is_final() { self.pinned_pages() } else { 0 }
    }

    pub fn uses(&self, peer: PeerId) -> bool {
        self.legs.as_ref().is_some_and(|legs| legs.contains_key(&peer))
    }

    /// The connections that are being made in place of broken ones, each with the sender's pairing.
    pub fn awaited_links(&self) -> impl Iterator<Item = (PeerId, &Arc<Pairing>)> {
        let waiting = self.legs.iter().flatten().filter(|(_, leg)| leg.breaks.unmended.is_some());
        waiting.filter_map(|(&peer, leg)| Some((peer, leg.pairing.as_ref()?)))
    }

    /// The senders that may write its pages.
    pub fn exposures(&self) -> impl Iterator<Item = (PeerId, &Pairing)> {
        let exposed = self.legs.iter().flatten().filter(|(_, leg)| leg.exposed);
        let current = exposed.filter_map(|(&peer, leg)| Some((peer, &**leg.pairing.as_ref()?)));
        let broken = self.legs().flat_map(|leg| &leg.breaks.unfenced);
        current.chain(broken.map(|(peer, pairing)| (*peer, &**pairing)))
    }

    fn is_reachable(&self) -> bool {
        self.chunks_being_placed > 0
            || self.legs().any(|leg| leg.may_be_written() || leg.checksums.is_computing())
    }

    /// Fits the plan of each sender that has not had the grant yet to it.
    fn fit_plans(&mut self) -> Result<()> {
        let (Some(grant), Some(held), Some(legs)) = (&self.grant, &self.held, &mut self.legs) else {
            return Ok(());
        };
        for pairing in legs.values_mut().filter(|leg| leg.told < Told::Grant).flat_map(|leg| &mut leg.pairing)
        {
            *pairing = pairing.for_grant(&held.whole_groups)?;
            pairing.plan.check_size(grant.wanted)?;
        }
        Ok(())
    }

    fn begin_checksums(&mut self, effects: &mut Effects) {
        if self.status.state.is_final() {
            return;
        }
        for (&peer, leg) in self.legs.iter_mut().flatten() {
            while let Some((area, pages)) = leg.checksums.begin() {
                effects.act(Action::Checksum(ChecksumJob {
                    peer,
                    direction: Direction::Receive,
                    transfer: self.transfer,
                    area,
                    pages,
                    halt: self.halt.clone(),
                }));
            }
        }
    }

    fn note_progress(&mut self) {
        let Some(group) = self.group else { return };
        let ours = || self.legs().filter(|leg| leg.dp_rank == group);
        let has_cache = ours().all(RxLeg::is_complete);
        let state = if has_cache && self.aux.is_some() && self.chunks_being_placed == 0 {
            SessionState::FullyTransferred
        } else if has_cache {
            SessionState::KvTransferred
        } else if ours().all(|leg| leg.told >= Told::Grant) {
            SessionState::Ready
        } else {
            SessionState::Init
        };
        self.status.reach(state);
    }

    /// While several groups are being asked, the request fails only with the last of them.
    fn fail_leg(&mut self, peer: PeerId, error: &Error) {
        let Some(group) = self.leg(peer).map(|leg| leg.dp_rank) else { return };
        self.probe.failures.entry(group).or_insert_with(|| error.clone());
        let is_fatal = match self.group {
            Some(chosen) => chosen == group,
            None => self.legs().all(|leg| self.probe.failures.contains_key(&leg.dp_rank)),
        };
        if is_fatal {
            // If one group has the request, its reason is the one that matters.
            let error = self.choose_group().err().unwrap_or_else(|| error.clone());
            self.fail(&error);
        }
    }

    fn choose_group(&mut self) -> Result<()> {
        if self.group.is_some() || self.status.state.is_final() {
            return Ok(());
        }
        // With a nonce or a hash of the prompt, the sender itself refuses the wrong request.
        let is_bare = self.params.nonce.is_none() && self.params.prompt_hash.is_none();
        let rivals = if is_bare { self.legs().map(|leg| leg.dp_rank).collect() } else { Vec::new() };
        self.group = self.probe.choose(self.id.request, rivals)?;
        match self.group.and_then(|group| self.probe.failures.get(&group)) {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    fn count(&mut self, peer: PeerId, arrival: Arrival, effects: &mut Effects) {
        let Some(pairing) = self.leg(peer).and_then(|leg| leg.pairing.clone()) else { return };
        for (bytes, path) in pairing.by_path(arrival.direct_bytes, arrival.staged_bytes) {
            effects.note(Note::Moved(peer, bytes, path));
            self.waiting.since = effects.now;
            self.status.count(bytes, path);
            self.status.reach(SessionState::Transferring);
        }
    }

    fn leg(&mut self, peer: PeerId) -> Option<&mut RxLeg> {
        self.legs.as_mut()?.get_mut(&peer)
    }

    /// Like [`leg`](Self::leg), but it also finds one that has left that connection.
    fn leg_that_used(&mut self, peer: PeerId) -> Option<&mut RxLeg> {
        let legs = self.legs.as_mut()?;
        if legs.contains_key(&peer) {
            return legs.get_mut(&peer);
        }
        legs.values_mut().find(|leg| leg.breaks.peers.contains(&peer))
    }

    fn legs(&self) -> impl Iterator<Item = &RxLeg> {
        self.legs.iter().flat_map(BTreeMap::values)
    }
}

impl Drop for RxMachine {
    fn drop(&mut self) {
        if self.is_reachable() {
            std::mem::forget(self.grant.take());
            std::mem::forget(self.held.take());
        }
    }
}
