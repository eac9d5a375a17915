//! A rank's sending sessions, and a short memory of those that have ended.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{TIMER_STEP, keys};
use crate::request::RequestId;
use crate::session::{Effects, Ending, Pairing, PeerId, SessionId, Source, Time, TxSession};
use crate::wire::{ToReceiver, ToSender, TransferId};
use crate::{Error, Result, ensure, error};

/// A claim for a request that has been forgotten waits out a lease instead of failing at once.
const MAX_ENDINGS: usize = 16_384;
/// Per connection. A receiver has no more of them than it has aux slots, plus those of one round trip.
const MAX_DISMISSED: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Sending {
    sessions: BTreeMap<RequestId, TxSession>,
    opened: usize,
    endings: BTreeMap<RequestId, (SessionId, Ending)>,
    ending_order: VecDeque<SessionId>,
    /// No session's deadline is earlier.
    wake: Option<Time>,
}

impl Sending {
    /// The sessions that the engine has opened, and those that it has not.
    pub fn counts(&self) -> (usize, usize) {
        (self.opened, self.sessions.len() - self.opened)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &TxSession> {
        self.sessions.values()
    }

    pub fn has(&self, request: RequestId) -> bool {
        self.sessions.contains_key(&request)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.wake
    }

    pub fn open(
        &mut self,
        id: SessionId,
        attempt: u32,
        source: Source,
        effects: &mut Effects,
    ) -> Result<SessionId> {
        let session = self.sessions.entry(id.request).or_insert_with(|| TxSession::new(id, effects));
        ensure!(!session.is_opened(), Duplicate, "request {} is already being sent", id.request);
        let id = session.id;
        session.open(source, attempt, effects);
        self.opened += 1;
        // A cancel that came before its session.
        if let Some((_, ending)) = self
            .endings
            .remove(&id.request)
            .filter(|(_, ending)| !ending.was_opened && ending.last_attempt >= attempt)
        {
            session.close(Err(ending.reason()), effects);
        }
        self.with(id, effects, |_, _| ());
        Ok(id)
    }

    /// `id` is for the session, should this message begin one; `refusal` forbids that.
    ///
    /// # Errors
    /// If the receiver broke the protocol.
    pub fn on_message(
        &mut self,
        id: SessionId,
        refusal: Option<Error>,
        (peer, pairing): (PeerId, &Arc<Pairing>),
        transfer: TransferId,
        message: ToSender,
        effects: &mut Effects,
    ) -> Result<()> {
        if let ToSender::Claim(claim) = &message {
            claim
                .check(pairing.cache())
                .map_err(|cause| error!(Protocol, "its claim is out of bounds: {cause}"))?;
        }
        if let Some(dismissed) = effects.dismissed.get_mut(&peer) {
            ensure!(dismissed.len() <= MAX_DISMISSED, Protocol, "it does not withdraw its failed claims");
            match message {
                ToSender::Claim(_) if dismissed.contains(&transfer.serial) => return Ok(()),
                ToSender::Claim(_) | ToSender::Landed => {}
                ToSender::Received | ToSender::Withdraw | ToSender::Abandon(_) => {
                    dismissed.remove(&transfer.serial);
                }
            }
        }
        let (is_claim, is_abandon) =
            (matches!(message, ToSender::Claim(_)), matches!(message, ToSender::Abandon(_)));
        let is_probe = matches!(&message, ToSender::Claim(claim) if claim.probe);
        let admitted = self.admit(id, refusal, transfer, &message, effects);
        let result = admitted.and_then(|()| {
            let deliver = |session: &mut TxSession, effects: &mut Effects| {
                session.on_message(peer, pairing, transfer, message, effects)
            };
            self.with_request(id.request, effects, deliver).unwrap_or(Ok(()))
        });
        let Err(error) = result else { return Ok(()) };
        let is_ours = self.sessions.get(&id.request).is_some_and(TxSession::is_opened)
            || self.endings.get(&id.request).is_some_and(|(_, ending)| ending.was_opened);
        if is_probe && is_ours {
            effects.tell_receiver(peer, transfer, ToReceiver::Offered);
        }
        if is_claim {
            effects.dismiss(peer, transfer, error);
        }
        if is_claim || is_abandon {
            effects.tell_receiver(peer, transfer, ToReceiver::Quiet);
        }
        Ok(())
    }

    fn admit(
        &mut self,
        id: SessionId,
        refusal: Option<Error>,
        transfer: TransferId,
        message: &ToSender,
        effects: &Effects,
    ) -> Result<()> {
        if self.sessions.contains_key(&id.request) {
            return Ok(());
        }
        refusal.map_or(Ok(()), Err)?;
        if let Some((_, ending)) = self.endings.get(&id.request) {
            let prefills_again = matches!(message, ToSender::Claim(claim) if claim.generation_first && transfer.attempt > ending.last_attempt);
            if !prefills_again {
                return Err(ending.reason());
            }
            self.endings.remove(&id.request);
        }
        let most = effects.limits.aux_slots;
        if self.counts().1 >= most {
            return Err(error!(
                Exhausted,
                "{most} requests have been claimed but not offered; raise aux_slots"
            ));
        }
        self.sessions.insert(id.request, TxSession::new(id, effects));
        Ok(())
    }

    pub fn on_time(&mut self, effects: &mut Effects) {
        if self.wake.take_if(|due| *due <= effects.now).is_some() {
            self.each(effects, TxSession::on_time);
            self.wake = self.wake.map(|due| due.max(effects.now + TIMER_STEP));
        }
    }

    pub fn each(&mut self, effects: &mut Effects, mut input: impl FnMut(&mut TxSession, &mut Effects)) {
        for request in keys(&self.sessions) {
            self.with_request(request, effects, &mut input);
        }
    }

    pub fn with<T>(
        &mut self,
        id: SessionId,
        effects: &mut Effects,
        input: impl FnOnce(&mut TxSession, &mut Effects) -> T,
    ) -> Option<T> {
        self.sessions.get(&id.request).filter(|session| session.id == id)?;
        self.with_request(id.request, effects, input)
    }

    /// Gives a session one input, lets it settle, and retires it if that was its last.
    pub fn with_request<T>(
        &mut self,
        request: RequestId,
        effects: &mut Effects,
        input: impl FnOnce(&mut TxSession, &mut Effects) -> T,
    ) -> Option<T> {
        let session = self.sessions.get_mut(&request)?;
        let output = input(session, effects);
        session.settle(effects);
        self.wake = self.wake.into_iter().chain(session.deadline()).min();
        if session.is_over() {
            let session = self.sessions.remove(&request)?;
            self.opened -= usize::from(session.is_opened());
            if let Some(ending) = session.ending() {
                self.remember(session.id, ending);
            }
        }
        Some(output)
    }

    fn remember(&mut self, id: SessionId, ending: Ending) {
        self.endings.insert(id.request, (id, ending));
        self.ending_order.push_back(id);
        if self.ending_order.len() > MAX_ENDINGS
            && let Some(oldest) = self.ending_order.pop_front()
            && self.endings.get(&oldest.request).is_some_and(|(id, _)| *id == oldest)
        {
            self.endings.remove(&oldest.request);
        }
    }
}
