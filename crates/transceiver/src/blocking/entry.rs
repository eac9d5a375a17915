//! One request in a ledger, and this rank's vote on it in a round of agreement.

use std::ops::Deref;

use disagg_core::agreement::Vote;
use disagg_core::{Error, Result};

use super::{Request, RequestState};
use crate::Session;

pub(super) struct Entry<S> {
    /// `None` for a request that failed on another rank before this one heard of it.
    pub request: Option<Request>,
    /// `None` if it could not be opened, and once it has been stopped and has let go of its pages.
    pub session: Option<S>,
    /// A failure that the session does not know of: it could not be opened, or had already completed.
    pub error: Option<Error>,
    pub has_agreed_outcome: bool,
    /// Whether waiting for its outcome can help: it cannot while some rank has more to offer.
    pub awaited: bool,
    /// Whether its session has been told that no retry will come, so that it need not keep its pages.
    pub is_retry_ruled_out: bool,
    /// Whether `cancel_request` has returned false for it since the last status call. The engine may be polling
    /// `cancel_request` for the release, so the next status call does not list that release.
    pub may_be_asked_again: bool,
}

impl<S: Deref<Target = Session>> Entry<S> {
    pub fn new(request: Option<Request>, session: Result<S>) -> Self {
        let error = session.as_ref().err().cloned();
        Self {
            request,
            session: session.ok(),
            error,
            has_agreed_outcome: false,
            awaited: true,
            is_retry_ruled_out: false,
            may_be_asked_again: false,
        }
    }

    pub fn vote(&self) -> Vote {
        let own = self.session.as_ref().map(|session| Vote::from(&session.status()));
        let own = own.unwrap_or(Vote { released: true, ..Vote::default() });
        let state = self.request.as_ref().map(Request::state);
        let under_way = matches!(
            state,
            Some(RequestState::ContextTransInProgress | RequestState::GenerationTransInProgress)
        );
        // A rank with nothing to send can be done before its engine has offered everything.
        let completed = own.completed && (under_way || self.has_agreed_outcome);
        let attempt = self.request.as_ref().map_or(0, |request| request.record().params.attempt);
        let released = own.released && !self.may_be_asked_again;
        let nonce = self.request.as_ref().and_then(|request| request.record().params.nonce);
        Vote {
            attempt,
            nonce,
            under_way,
            completed,
            released,
            error: self.error.clone().or(own.error),
            ..own
        }
    }

    pub fn complete(&self) {
        let (Some(request), Some(session)) = (&self.request, &self.session) else { return };
        let status = session.status();
        let mut record = request.record();
        record.state = RequestState::ContextComplete;
        record.path = status.path;
        if let Some((_, aux)) = status.received {
            record.state = RequestState::GenerationTransComplete;
            record.aux = aux;
        }
    }

    pub fn fail(&mut self, error: &Error) {
        if let Some(request) = &self.request {
            request.fail(error);
        }
        self.error = Some(error.clone());
    }

    /// Ends the request on this rank, without waiting for the others. Returns whether its pages are free.
    pub fn stop(&mut self, error: &Error) -> bool {
        if let Some(session) = &self.session {
            session.abort(error);
        }
        if self.has_agreed_outcome {
            // The outcome stands, but the other ranks must hear that no retry is to be waited for.
            self.error = Some(error.clone());
        } else {
            self.fail(error);
        }
        // A complete session would go on pinning what it received, so drop it once it is released.
        if self.is_released() {
            self.session = None;
        }
        self.session.is_none()
    }

    /// Whether nothing on this rank can reach its pages.
    pub fn is_released(&self) -> bool {
        self.session.as_ref().is_none_or(|session| session.status().released)
    }
}
