//! The receiving session: one attempt at one request on one generation rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rx_leg::{RxLeg, Told};
use super::rx_pages::{GrantedPages, HeldGrant};
use super::rx_probe::Probe;
use super::status::News;
use super::waiting::Waiting;
use super::{
    Action, Awaited, ChecksumJob, Direction, Effects, Note, OpenRequest, Pairing, Path, PeerId, Placing,
    SessionId, SessionState, Status, Time, Wait,
};
use crate::request::{Aux, Grant, RequestParams};
use crate::schedule::Ticket;
use crate::wire::{Chunk, Claim, Granted, ToReceiver, ToSender, TransferId};
use crate::{Error, Halt, Result, ensure, error};

/// It has no clock of its own: the senders enforce its deadline, and their silence ends their connections.
pub(crate) struct RxMachine {
    pub id: SessionId,
    pub params: RequestParams,
    transfer: TransferId,
    /// `None` until the context instance's ranks are known.
    legs: Option<BTreeMap<PeerId, RxLeg>>,
    /// The attention-DP group that has the request, once that is known.
    group: Option<u32>,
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
        self.legs =
            Some(senders.map_err(|error| self.fail(&error)).unwrap_or_default().into_iter().collect());
        let first = self.legs().next().map(|leg| leg.dp_rank);
        self.group = first.filter(|&group| self.legs().all(|leg| leg.dp_rank == group));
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
        leg.pairing = Some(pairing.clone());
        if let Err(refusal) = &pairing.link {
            self.fail(refusal);
        }
    }

    /// The pages stay exposed: a closed connection does not prove that the sender has stopped.
    pub fn on_peer_lost(&mut self, peer: PeerId, error: &Error) {
        let needs_aux = self.aux.is_none();
        let Some(leg) = self.leg(peer) else { return };
        leg.told = Told::Everything;
        let owes_aux = needs_aux && leg.pairing.as_ref().is_some_and(|pairing| pairing.carries_aux);
        if !leg.is_complete() || owes_aux {
            self.fail_leg(peer, error);
        }
    }

    pub fn on_fenced(&mut self, peer: PeerId) {
        if let Some(leg) = self.leg(peer) {
            leg.exposed = false;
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
                self.fail_leg(peer, &error.context(&pairing.name));
            }
        }
        Ok(())
    }

    /// # Errors
    /// If the chunk lies outside the grant.
    pub fn place(&mut self, peer: PeerId, chunk: &Chunk) -> Result<Option<Placing>> {
        let leg = self.legs.as_mut().and_then(|legs| legs.get_mut(&peer));
        let (Some(leg), Some(grant), false) = (leg, &self.grant, self.status.state.is_final()) else {
            return Ok(None);
        };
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
        if let Some(leg) = self.leg(peer).filter(|_| placed) {
            let arrived = leg.on_placed(chunk)?;
            self.count(peer, arrived, effects);
        }
        Ok(())
    }

    pub fn on_checksummed(&mut self, job: &ChecksumJob, found: Result<Vec<u32>>) {
        let wanted = self.grant.as_ref().map(|grant| grant.wanted);
        let checked =
            wanted.zip(self.leg(job.peer)).map(|(wanted, leg)| leg.on_checksummed(&job.area, found, wanted));
        if let Some(Err(error)) = checked {
            self.fail(&error);
        }
    }

    /// Does all that the last input made possible. Every input is followed by this.
    pub fn settle(&mut self, effects: &mut Effects) {
        if let Err(error) = self.choose_group().and_then(|()| self.fit_plans()) {
            self.fail(&error);
        }
        // Twice, since a grant that wants nothing of its sender can complete the request as it goes out.
        for _ in 0..2 {
            self.note_progress();
            self.tell_senders(effects);
        }
        self.begin_checks(effects);
        self.waiting.turn(self.awaits().0, effects.now);
        if self.status.state.is_final() && !self.is_reachable() && !self.status.released {
            self.held = None;
            let pages = self.grant.take().map(|grant| grant.pages);
            self.status.received = pages.zip(self.aux.take()).filter(|_| self.status.error.is_none());
            self.status.released = true;
        }
        if std::mem::replace(&mut self.reported, self.status.news()) != self.status.news() {
            let received = self.status.received.take();
            effects.act(Action::Report(self.id, Status { received, ..self.status.clone() }));
        }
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

    /// The senders that may write its pages.
    pub fn exposures(&self) -> impl Iterator<Item = (PeerId, &Pairing)> {
        let exposed = self.legs.iter().flatten().filter(|(_, leg)| leg.exposed);
        exposed.filter_map(|(&peer, leg)| Some((peer, &**leg.pairing.as_ref()?)))
    }

    pub fn describe(&self, now: Time) -> OpenRequest {
        let (awaits, leg) = self.awaits();
        let peer = leg.and_then(|leg| Some(leg.pairing.as_ref()?.name.clone()));
        let peer =
            peer.or_else(|| self.params.ctx_info_endpoint.clone().filter(|_| awaits == Awaited::Connection));
        let queued = match awaits {
            Awaited::Grant | Awaited::Offer => true,
            // The sender's deadline ends a first slice that does not arrive.
            Awaited::Sender => self.status.bytes == 0,
            _ => false,
        };
        OpenRequest {
            id: self.id.request,
            direction: Direction::Receive,
            state: self.status.state,
            awaits,
            peer,
            waited: now.saturating_sub(self.waiting.since),
            queued,
        }
    }

    fn awaits(&self) -> (Awaited, Option<&RxLeg>) {
        let ours = || self.legs().filter(|leg| self.group.is_none_or(|group| group == leg.dp_rank));
        let carries_aux = |leg: &&RxLeg| leg.pairing.as_ref().is_some_and(|pairing| pairing.carries_aux);
        match self.legs().find(|leg| leg.exposed) {
            Some(leg) if self.status.state.is_final() => (Awaited::Fence, Some(leg)),
            _ if self.status.state.is_final() && self.is_reachable() => (Awaited::Copies, None),
            _ if !self.is_routed() || ours().any(|leg| leg.pairing.is_none()) => (Awaited::Connection, None),
            _ if self.grant.is_none() => (Awaited::Grant, None),
            _ if !self.grant_is_ready => (Awaited::Consumer, None),
            _ if self.group.is_none() => (Awaited::Offer, None),
            _ if ours().any(|leg| leg.checksums.is_computing()) => (Awaited::Checksum, None),
            _ => {
                (Awaited::Sender, ours().find(|leg| !leg.is_complete()).or_else(|| ours().find(carries_aux)))
            }
        }
    }

    fn is_reachable(&self) -> bool {
        self.chunks_being_placed > 0 || self.legs().any(|leg| leg.exposed || leg.checksums.is_computing())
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

    fn begin_checks(&mut self, effects: &mut Effects) {
        let transfer = self.transfer;
        let direction = Direction::Receive;
        let is_open = !self.status.state.is_final();
        for (&peer, leg) in self.legs.iter_mut().flatten().filter(|_| is_open) {
            while let Some((area, pages)) = leg.checksums.begin() {
                let halt = self.halt.clone();
                effects.act(Action::Checksum(ChecksumJob { peer, direction, transfer, area, pages, halt }));
            }
        }
    }

    fn note_progress(&mut self) {
        let Some(group) = self.group else { return };
        let all = |test: fn(&RxLeg) -> bool| self.legs().filter(|leg| leg.dp_rank == group).all(test);
        let state = match (all(RxLeg::is_complete), all(|leg| leg.told >= Told::Grant)) {
            (true, _) if self.aux.is_some() && self.chunks_being_placed == 0 => {
                SessionState::FullyTransferred
            }
            (true, _) => SessionState::KvTransferred,
            (false, true) => SessionState::Ready,
            (false, false) => SessionState::Init,
        };
        self.status.reach(state);
    }

    fn tell_senders(&mut self, effects: &mut Effects) {
        let grant = self.grant.as_ref().filter(|_| self.grant_is_ready && self.group.is_some());
        for (&peer, leg) in self.legs.iter_mut().flatten() {
            let Some(pairing) = leg.pairing.clone().filter(|_| leg.told < Told::Everything) else { continue };
            let claim = |grant: Option<&Grant>| {
                ToSender::Claim(Claim {
                    tag: self.params.tag.clone(),
                    prompt_hash: self.params.prompt_hash.clone(),
                    generation_first: self.params.is_generation_first(),
                    probe: self.group.is_none(),
                    priority: self.params.priority,
                    timeout_ms: effects.limits.transfer_timeout.as_millis().try_into().unwrap_or(u64::MAX),
                    grant: grant.zip(self.held.as_ref()).map(|(grant, held)| Granted {
                        wanted: grant.wanted,
                        blocks: grant.pages.lists.clone(),
                        whole_groups: held.whole_groups.clone(),
                    }),
                })
            };
            let (told, message) = match (&self.status.error, grant) {
                _ if leg.dismissed || self.group.is_some_and(|group| group != leg.dp_rank) => {
                    (Told::Everything, ToSender::Withdraw)
                }
                (Some(error), _) => (Told::Everything, ToSender::Abandon(error.clone())),
                _ if self.status.state.is_final() => (Told::Everything, ToSender::Received),
                (None, Some(grant)) if leg.told < Told::Grant => {
                    leg.on_granted(&pairing, grant.wanted);
                    (Told::Grant, claim(Some(grant)))
                }
                _ if leg.told == Told::Nothing => (Told::Claim, claim(None)),
                _ if leg.awaits_landed() => (Told::Landed, ToSender::Landed),
                _ => continue,
            };
            leg.told = told;
            effects.tell_sender(peer, self.transfer, message);
        }
    }

    /// While several groups are being asked, the request fails only with the last of them.
    fn fail_leg(&mut self, peer: PeerId, error: &Error) {
        let Some(group) = self.leg(peer).map(|leg| leg.dp_rank) else { return };
        self.probe.failures.entry(group).or_insert_with(|| error.clone());
        let all_failed = || self.legs().all(|leg| self.probe.failures.contains_key(&leg.dp_rank));
        if self.group.map_or_else(all_failed, |chosen| chosen == group) {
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
        let rivals = self.legs().filter(|_| is_bare).map(|leg| leg.dp_rank);
        self.group = self.probe.choose(self.id.request, rivals)?;
        match self.group.and_then(|group| self.probe.failures.get(&group)) {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    fn count(&mut self, peer: PeerId, arrived: Option<(u64, Path)>, effects: &mut Effects) {
        if let Some((bytes, path)) = arrived {
            effects.note(Note::Moved(peer, bytes, path));
            self.waiting.since = effects.now;
            self.status.count(bytes, path);
            self.status.reach(SessionState::Transferring);
        }
    }

    fn leg(&mut self, peer: PeerId) -> Option<&mut RxLeg> {
        self.legs.as_mut()?.get_mut(&peer)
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
