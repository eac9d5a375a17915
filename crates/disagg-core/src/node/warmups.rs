//! Connections that are made ahead of the first request. Each reports like a session that moves nothing.

use std::collections::{BTreeMap, BTreeSet};

use crate::request::RequestParams;
use crate::session::{Action, Effects, PeerId, RxLeg, SessionId, SessionState, Status};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Warmups(BTreeMap<SessionId, Warmup>);

struct Warmup {
    params: RequestParams,
    /// The connections that are not up yet; `None` until the instance's ranks are known.
    pending: Option<BTreeSet<PeerId>>,
}

impl Warmups {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn open(&mut self, id: SessionId, params: RequestParams) {
        self.0.insert(id, Warmup { params, pending: None });
    }

    /// Tells each warm-up that waits for the instance at `endpoint` which connections it needs.
    pub fn route(
        &mut self,
        endpoint: &str,
        effects: &mut Effects,
        mut senders: impl FnMut(&RequestParams, &mut Effects) -> Result<Vec<(PeerId, RxLeg)>>,
    ) {
        self.settle(effects, |Warmup { params, pending }, effects| {
            if pending.is_none() && params.ctx_info_endpoint.as_deref() == Some(endpoint) {
                let unpaired = senders(params, effects)?.into_iter().filter(|(_, leg)| leg.pairing.is_none());
                *pending = Some(unpaired.map(|(peer, _)| peer).collect());
            }
            Ok(())
        });
    }

    /// A connection is up, or has failed.
    pub fn on_peer(&mut self, peer: PeerId, failure: Option<&Error>, effects: &mut Effects) {
        self.settle(effects, |warmup, _| {
            let was_pending = warmup.pending.as_mut().is_some_and(|pending| pending.remove(&peer));
            match failure {
                Some(error) if was_pending => Err(error.clone()),
                _ => Ok(()),
            }
        });
    }

    pub fn fail_all(&mut self, error: &Error, effects: &mut Effects) {
        self.settle(effects, |_, _| Err(error.clone()));
    }

    /// Gives each warm-up an input. Those that fail, or have all their connections, report and are removed.
    fn settle(
        &mut self,
        effects: &mut Effects,
        mut input: impl FnMut(&mut Warmup, &mut Effects) -> Result<()>,
    ) {
        self.0.retain(|&id, warmup| {
            let error = input(warmup, effects).err();
            let is_over = error.is_some() || warmup.pending.as_ref().is_some_and(BTreeSet::is_empty);
            if is_over {
                let state =
                    if error.is_some() { SessionState::Error } else { SessionState::FullyTransferred };
                effects.act(Action::Report(id, Status { state, error, released: true, ..Status::default() }));
            }
            !is_over
        });
    }
}
