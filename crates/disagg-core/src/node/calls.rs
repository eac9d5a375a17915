//! What an engine asks of its node.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Node, Phase};
use crate::cache::Pages;
use crate::request::{Aux, KvSlice, RequestParams};
use crate::session::{AfterDelivery, HeldGrant, HeldSource, Offer, RxMachine, SessionId, SliceHold};
use crate::{Error, Result, ensure, error};

impl Node {
    /// Opens a sending session. The prompt is as long as the pages are for.
    ///
    /// # Errors
    /// If the request is open or has been offered before, the pages do not exist, or no aux slot is free.
    pub fn open_send(
        &mut self,
        params: &RequestParams,
        held: HeldSource,
        after_delivery: AfterDelivery,
    ) -> Result<SessionId> {
        self.note_second_offer(params, &held.pages);
        // A request that has been claimed already is not new, so a draining rank still offers it.
        let is_new_work = !self.sending.has(params.key()?);
        let id = self.admit(params, is_new_work)?;
        self.sending.check_unused(id.key(), params.attempt)?;
        let offer = Offer::new(params, self.sending.origin.nonce(id.request, params), after_delivery);
        Ok(self.sending.open(id, offer, held.source?, &mut self.effects))
    }

    /// Tells the open sending session with this id, if there is one, that the engine has offered the id again and
    /// was refused.
    ///
    /// In generation-first order, the router has called the second prompt's receiver already. That receiver will claim
    /// the id, and must not get the first prompt's cache.
    pub fn note_second_offer(&mut self, params: &RequestParams, pages: &Pages) {
        if let Ok(key) = params.key()
            && params.is_generation_first()
        {
            self.sending.with_request(key, &mut self.effects, |session, _| session.contest(params, pages));
        }
    }

    /// Checks a slice that brings pages of its own. Marking those pages as in use takes long, so the caller may do
    /// that through the result, outside the node's lock. [`push_slice`](Self::push_slice) then finds it done.
    ///
    /// # Errors
    /// If the slice is malformed.
    pub fn prepare_slice(&self, id: SessionId, slice: &KvSlice) -> Result<Option<SliceHold>> {
        match self.sending.get(id).and_then(|session| session.open_source()) {
            Some(source) => source.prepare(slice),
            None => Ok(None),
        }
    }

    /// Adds a slice to a sending session.
    ///
    /// # Errors
    /// If the slice is malformed. The session goes on as if it had not been given.
    pub fn push_slice(&mut self, id: SessionId, slice: KvSlice) -> Result<()> {
        self.sending
            .with(id, &mut self.effects, |session, effects| session.push(slice, effects))
            .unwrap_or(Ok(()))
    }

    /// Ends a sending session's slices, and supplies its aux.
    pub fn finish(&mut self, id: SessionId, aux: Aux) {
        self.sending.with(id, &mut self.effects, |session, effects| session.finish(aux, effects));
    }

    /// Has a sending session wait for its receivers for `time` from now, at the least.
    pub fn extend_lease(&mut self, id: SessionId, time: Duration) {
        self.sending.with(id, &mut self.effects, |session, effects| session.extend_lease(time, effects));
    }

    /// Opens a receiving session: a claim, or with `grant` both steps at once.
    ///
    /// # Errors
    /// If the request is open already, the parameters or the grant are wrong, or no aux slot is free.
    pub fn open_receive(&mut self, params: &RequestParams, grant: Option<HeldGrant>) -> Result<SessionId> {
        let id = self.admit(params, true)?;
        self.begin_receiving(id, params, grant)
    }

    /// Opens a receiving session that is cancelled from the start, which tells the context side. A draining
    /// rank may do so too.
    ///
    /// # Errors
    /// As for [`open_receive`](Self::open_receive).
    pub fn decline(&mut self, params: &RequestParams) -> Result<SessionId> {
        let id = self.admit(params, false)?;
        self.begin_receiving(id, params, None)?;
        self.abort(id, &error!(Cancelled, "request {} was declined", id.request));
        Ok(id)
    }

    /// Connects ahead of time to the ranks that would send a request with these parameters, which need no id. A
    /// single [`Report`](crate::session::Action::Report) under the returned id says whether that succeeded.
    ///
    /// # Errors
    /// As for [`open_receive`](Self::open_receive).
    pub fn connect(&mut self, params: &RequestParams) -> Result<SessionId> {
        let id = self.admit(&params.clone().with_id(0), true)?;
        let endpoint = endpoint_of(params)?;
        self.warmups.open(id, params.clone());
        if self.directory.look_up(endpoint, &mut self.effects) {
            self.route_warmups(endpoint, &Ok(()));
        }
        Ok(id)
    }

    /// Gives a claim its pages.
    ///
    /// # Errors
    /// If the grant is wrong, or the claim has one already. The claim stays open.
    pub fn grant(&mut self, id: SessionId, grant: HeldGrant) -> Result<()> {
        self.receiving
            .with(id, &mut self.effects, |session, effects| session.grant(grant, effects))
            .unwrap_or(Ok(()))
    }

    /// Ends a session of either kind. With a [`Cancelled`](crate::ErrorKind::Cancelled) error the request
    /// ends on the other side too; with any other the context side keeps it for a retry.
    pub fn abort(&mut self, id: SessionId, error: &Error) {
        self.sending
            .with(id, &mut self.effects, |session, effects| session.close(Err(error.clone()), effects));
        self.receiving.with(id, &mut self.effects, |session, _| session.fail(error));
    }

    /// Closes the connections to the rank that advertises `endpoint`, and gives their number.
    pub fn disconnect(&mut self, endpoint: &str) -> usize {
        let being_made = self.receiving.sessions().flat_map(RxMachine::awaited_links);
        let pairings =
            self.peers.pairings().chain(being_made).filter(|(_, pairing)| pairing.endpoint == endpoint);
        let evicted: BTreeMap<_, _> = pairings
            .map(|(peer, pairing)| (peer, error!(PeerLost, "{} was evicted", pairing.name)))
            .collect();
        for (peer, error) in &evicted {
            self.on_disconnected(*peer, error);
        }
        evicted.len()
    }

    /// Refuses new requests. Those that are open here, or have been claimed from here, go on.
    pub fn drain(&mut self) {
        self.phase = self.phase.max(Phase::Draining);
    }

    /// Refuses new sessions, and fails the open ones.
    pub fn shut_down(&mut self) {
        self.phase = Phase::ShutDown;
        let Some(error) = self.phase.refusal() else { return };
        self.warmups.fail_all(&error, &mut self.effects);
        self.sending.each(&mut self.effects, |session, effects| session.close(Err(error.clone()), effects));
        self.receiving.each(&mut self.effects, |session, _| session.fail(&error));
    }

    /// Checks that one more session may open, and gives it an id. While draining, only new work is refused.
    fn admit(&mut self, params: &RequestParams, is_new_work: bool) -> Result<SessionId> {
        if let Some(refusal) = self.phase.refusal()
            && (is_new_work || self.phase == Phase::ShutDown)
        {
            return Err(refusal);
        }
        params.check()?;
        let slots = self.effects.limits.aux_slots;
        let used = self.sending.opened() + self.receiving.len() + self.warmups.len();
        ensure!(
            used < slots,
            Exhausted,
            "all {slots} aux slots are in use; wait for a request to end, or raise aux_slots"
        );
        Ok(self.next_id(params.key()?))
    }

    fn begin_receiving(
        &mut self,
        id: SessionId,
        params: &RequestParams,
        grant: Option<HeldGrant>,
    ) -> Result<SessionId> {
        let endpoint = endpoint_of(params)?;
        self.receiving.open(id, params, grant, &mut self.effects)?;
        if self.directory.look_up(endpoint, &mut self.effects) {
            self.route(id, Ok(()));
        }
        Ok(id)
    }
}

fn endpoint_of(params: &RequestParams) -> Result<&str> {
    params
        .ctx_info_endpoint
        .as_deref()
        .ok_or_else(|| error!(Invalid, "the request parameters have no ctx_info_endpoint"))
}
