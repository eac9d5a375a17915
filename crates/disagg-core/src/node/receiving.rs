//! A rank's receiving sessions.

use std::collections::BTreeMap;

use super::keys;
use crate::request::RequestParams;
use crate::session::{Effects, HeldGrant, RxMachine, Serial, SessionId};
use crate::wire::TransferId;
use crate::{Result, ensure};

/// A request may have several: one that is open, and earlier attempts whose pages are in quarantine.
#[derive(Default)]
pub(super) struct Receiving(BTreeMap<SessionId, RxMachine>);

impl Receiving {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn sessions(&self) -> impl Iterator<Item = &RxMachine> {
        self.0.values()
    }

    pub fn open(
        &mut self,
        id: SessionId,
        params: &RequestParams,
        grant: Option<HeldGrant>,
        effects: &mut Effects,
    ) -> Result<()> {
        let mut earlier = self.0.range(SessionId { serial: Serial(0), ..id }..id);
        let is_duplicate = |session: &RxMachine| {
            !session.status().state.is_final() && session.params.may_be_same_request(params)
        };
        ensure!(
            !earlier.any(|(_, session)| is_duplicate(session)),
            Duplicate,
            "request {} is already being received",
            id.request
        );
        let mut session = RxMachine::new(id, params.clone(), effects.now);
        if let Some(grant) = grant {
            session.grant(grant, effects)?;
        }
        self.0.insert(id, session);
        Ok(())
    }

    /// The sessions that wait to learn the ranks at `endpoint`.
    pub fn unrouted(&self, endpoint: &str) -> Vec<SessionId> {
        let waits = |session: &&RxMachine| {
            !session.is_routed() && session.params.ctx_info_endpoint.as_deref() == Some(endpoint)
        };
        self.0.values().filter(waits).map(|session| session.id).collect()
    }

    pub fn each(&mut self, effects: &mut Effects, mut input: impl FnMut(&mut RxMachine, &mut Effects)) {
        for id in keys(&self.0) {
            self.with(id, effects, &mut input);
        }
    }

    /// [`with`](Self::with), for the session that `transfer` names. It gives `None` if that has ended.
    pub fn with_transfer<T>(
        &mut self,
        transfer: TransferId,
        effects: &mut Effects,
        input: impl FnOnce(&mut RxMachine, &mut Effects) -> T,
    ) -> Option<T> {
        let id = SessionId::new(transfer.key(), transfer.serial);
        if self.0.get(&id)?.transfer() != transfer {
            return None;
        }
        self.with(id, effects, input)
    }

    /// Gives a session one input, lets it settle, and retires it if that was its last.
    pub fn with<T>(
        &mut self,
        id: SessionId,
        effects: &mut Effects,
        input: impl FnOnce(&mut RxMachine, &mut Effects) -> T,
    ) -> Option<T> {
        let session = self.0.get_mut(&id)?;
        let output = input(session, effects);
        session.settle(effects);
        if session.is_over() {
            self.0.remove(&id);
        }
        Some(output)
    }
}
