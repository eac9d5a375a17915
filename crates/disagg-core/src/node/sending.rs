//! A rank's sending sessions. One begins when the engine offers a request or a receiver claims it, whichever is first.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::endings::Endings;
use super::spent::SpentIds;
use super::{TIMER_STEP, keys};
use crate::request::RequestKey;
use crate::session::{Effects, Offer, Origin, Pairing, PeerId, SessionId, Source, Time, TxMachine};
use crate::wire::{ToReceiver, ToSender, TransferId};
use crate::{Error, Result, ensure, error};

/// The most failed transfers of one connection whose receiver has yet to send its last message. An honest receiver has
/// no more of them than it has aux slots, plus those of one round trip.
const MAX_DISMISSED: usize = 1 << 20;

/// A message from a generation rank, with the connection that it came on.
pub(super) struct Incoming<'a> {
    pub peer: PeerId,
    pub pairing: &'a Arc<Pairing>,
    pub transfer: TransferId,
    pub message: ToSender,
}

pub(super) struct Sending {
    pub origin: Origin,
    sessions: BTreeMap<RequestKey, TxMachine>,
    opened: usize,
    endings: Endings,
    spent: SpentIds,
    /// No session's deadline is earlier.
    wake: Option<Time>,
}

impl Sending {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            sessions: BTreeMap::new(),
            opened: 0,
            endings: Endings::default(),
            spent: SpentIds::default(),
            wake: None,
        }
    }

    /// The sessions that the engine has opened.
    pub fn opened(&self) -> usize {
        self.opened
    }

    /// The sessions that only a claim has begun.
    pub fn only_claimed(&self) -> usize {
        self.sessions.len() - self.opened
    }

    pub fn get(&self, id: SessionId) -> Option<&TxMachine> {
        self.sessions.get(&id.key()).filter(|session| session.id == id)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &TxMachine> {
        self.sessions.values()
    }

    pub fn has(&self, request: RequestKey) -> bool {
        self.sessions.contains_key(&request)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.wake
    }

    /// Refuses a request that is open, or has been offered under this attempt or a later one.
    pub fn check_unused(&self, request: RequestKey, attempt: u32) -> Result<()> {
        let is_open = self.sessions.get(&request).is_some_and(TxMachine::is_opened);
        ensure!(!is_open, Duplicate, "request {} is already being sent", request.id);
        self.spent.check(request, attempt)
    }

    /// The request must be [unused](Self::check_unused). Its session gets `id`, unless a claim has begun the
    /// session already. Either way, this gives the session's id.
    pub fn open(&mut self, id: SessionId, offer: Offer, source: Source, effects: &mut Effects) -> SessionId {
        let attempt = offer.attempt();
        let session = self.sessions.entry(id.key()).or_insert_with(|| TxMachine::new(id, effects));
        let id = session.id;
        session.open(offer, source, effects);
        self.opened += 1;
        self.spent.spend(id.key(), attempt);
        // A receiver may have cancelled this attempt before the engine offered it.
        if let Some(ending) = self.endings.remove(id.key())
            && ending.offered_attempt.is_none()
            && ending.last_attempt >= attempt
        {
            session.close(Err(ending.reason()), effects);
        }
        // No input is left to give, but the session must settle.
        self.with(id, effects, |_, _| ());
        id
    }

    /// Gives a receiver's message to its session. If there is none, the message may begin one under `id`, unless the
    /// node takes no new work and so passes a `refusal`.
    ///
    /// # Errors
    /// If the receiver broke the protocol.
    pub fn on_message(
        &mut self,
        id: SessionId,
        refusal: Option<Error>,
        incoming: Incoming,
        effects: &mut Effects,
    ) -> Result<()> {
        let Incoming { peer, pairing, transfer, message } = incoming;
        if let ToSender::Claim(claim) = &message {
            claim
                .check(pairing.cache())
                .map_err(|cause| error!(Protocol, "its claim is out of bounds: {cause}"))?;
        }
        // A transfer that was told of its failure is never served again, even if its grant was on the way.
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
        let is_claim = matches!(message, ToSender::Claim(_));
        let is_abandon = matches!(message, ToSender::Abandon(_));
        let is_probe = matches!(&message, ToSender::Claim(claim) if claim.probe);
        let has_only_an_id = transfer.nonce.is_none()
            && matches!(&message, ToSender::Claim(claim) if claim.prompt_hash.is_none());
        // Two attention-DP groups may have had this id. The receiver compares their histories to find out.
        if is_probe && has_only_an_id {
            effects.tell_receiver(peer, transfer, ToReceiver::History(self.spent.attempt(id.key())));
        }
        let admitted = self.admit(id, refusal, transfer, &message, effects);
        let result = admitted.and_then(|()| {
            let deliver = |session: &mut TxMachine, effects: &mut Effects| {
                session.on_message(peer, pairing, transfer, message, effects)
            };
            self.with_request(id.key(), effects, deliver).unwrap_or(Ok(()))
        });
        let Err(error) = result else { return Ok(()) };

        // The message was refused. That fails its transfer, but not the connection.
        let was_offered = self.sessions.get(&id.key()).is_some_and(TxMachine::is_opened)
            || self.endings.get(id.key()).is_some_and(|ending| ending.offered_attempt.is_some());
        if is_probe && was_offered && self.origin.check(transfer).is_ok() {
            let attempt = self.spent.attempt(id.key()).unwrap_or(0);
            effects.tell_receiver(peer, transfer, ToReceiver::Offered(attempt));
        }
        if is_claim {
            effects.dismiss(peer, transfer, error);
        }
        if is_claim || is_abandon {
            effects.tell_receiver(peer, transfer, ToReceiver::Quiet);
        }
        Ok(())
    }

    /// Makes sure that the request has a session, or says why the message cannot have one.
    fn admit(
        &mut self,
        id: SessionId,
        refusal: Option<Error>,
        transfer: TransferId,
        message: &ToSender,
        effects: &Effects,
    ) -> Result<()> {
        self.origin.check(transfer)?;
        if self.sessions.contains_key(&id.key()) {
            return Ok(());
        }
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        if let Some(ending) = self.endings.get(id.key()) {
            let is_for_new_prefill =
                matches!(message, ToSender::Claim(claim) if ending.is_followed_by(transfer, claim));
            if !is_for_new_prefill {
                return Err(ending.reason());
            }
            self.endings.remove(id.key());
        }
        let most = effects.limits.aux_slots;
        if self.only_claimed() >= most {
            return Err(error!(
                Exhausted,
                "{most} requests have been claimed but not offered; raise aux_slots"
            ));
        }
        self.sessions.insert(id.key(), TxMachine::new(id, effects));
        Ok(())
    }

    pub fn on_time(&mut self, effects: &mut Effects) {
        if self.wake.is_some_and(|due| due <= effects.now) {
            // Each session that settles brings it forward to its own deadline again.
            self.wake = None;
            self.each(effects, TxMachine::on_time);
            self.wake = self.wake.map(|due| due.max(effects.now + TIMER_STEP));
        }
    }

    pub fn each(&mut self, effects: &mut Effects, mut input: impl FnMut(&mut TxMachine, &mut Effects)) {
        for request in keys(&self.sessions) {
            self.with_request(request, effects, &mut input);
        }
    }

    pub fn with<T>(
        &mut self,
        id: SessionId,
        effects: &mut Effects,
        input: impl FnOnce(&mut TxMachine, &mut Effects) -> T,
    ) -> Option<T> {
        self.get(id)?;
        self.with_request(id.key(), effects, input)
    }

    /// Gives a session one input, lets it settle, and retires it if that was its last.
    pub fn with_request<T>(
        &mut self,
        request: RequestKey,
        effects: &mut Effects,
        input: impl FnOnce(&mut TxMachine, &mut Effects) -> T,
    ) -> Option<T> {
        let session = self.sessions.get_mut(&request)?;
        let output = input(session, effects);
        session.settle(effects);
        self.wake = self.wake.into_iter().chain(session.deadline()).min();
        if session.is_over() {
            let session = self.sessions.remove(&request)?;
            self.opened -= usize::from(session.is_opened());
            if let Some(ending) = session.ending() {
                self.endings.insert(session.id, ending);
            }
        }
        Some(output)
    }
}
