//! One side's open requests, and what the ranks' agreement does to them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;

use disagg_core::agreement::{Ballot, Vote};
use disagg_core::request::RequestId;
use disagg_core::{Error, ErrorKind, Result, error};

use super::{Request, RequestState};
use crate::Session;

const REMEMBERED_FAILURES: usize = 4096;

/// What has happened since the last status call. All ranks of an attention-DP group get the same.
///
/// A request is listed once under its outcome, and once, then or later, under `released`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferStatus {
    /// Those that succeeded on every rank.
    pub completed: Vec<RequestId>,
    /// Those that failed on some rank. Unlike in TensorRT-LLM, this does **not** free their pages.
    pub failed: Vec<RequestId>,
    /// Those that either side cancelled.
    pub cancelled: Vec<RequestId>,
    /// Those whose pages nothing can reach on any rank. Only these pages may be reused.
    pub released: Vec<RequestId>,
}

impl TransferStatus {
    pub(super) fn outcomes(&self) -> usize {
        self.completed.len() + self.failed.len() + self.cancelled.len()
    }

    /// Takes out what has been said of `id` since `before`.
    pub(super) fn forget(&mut self, id: RequestId, before: &Self) {
        for (list, kept) in [
            (&mut self.completed, before.completed.len()),
            (&mut self.failed, before.failed.len()),
            (&mut self.cancelled, before.cancelled.len()),
            (&mut self.released, before.released.len()),
        ] {
            list.extract_if(kept.., |listed| *listed == id).for_each(drop);
        }
    }
}

pub(super) struct Entry<S> {
    /// `None` for a request that failed on another rank before this one heard of it.
    pub request: Option<Request>,
    pub session: Option<S>,
    /// A failure that the session does not know of: it could not be opened, or had already completed.
    pub error: Option<Error>,
    pub outcome_is_listed: bool,
    /// Whether waiting for its outcome can help: it cannot while some rank has more to offer.
    pub awaited: bool,
    is_let_go: bool,
}

pub(super) struct Ledger<S> {
    pub entries: BTreeMap<RequestId, Entry<S>>,
    pub unread: TransferStatus,
    /// The latest failures that have been released, alike on all ranks. A rank that comes to such a request
    /// only now must not open it: its pages have been declared free.
    failures: VecDeque<(RequestId, u32, Error)>,
}

impl<S> Default for Ledger<S> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), unread: TransferStatus::default(), failures: VecDeque::new() }
    }
}

impl<S: Deref<Target = Session>> Entry<S> {
    pub fn new(request: Option<Request>, session: Result<S>) -> Self {
        let (session, error) =
            session.map_or_else(|error| (None, Some(error)), |session| (Some(session), None));
        Self { request, session, error, outcome_is_listed: false, awaited: true, is_let_go: false }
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
        let completed = own.completed && (under_way || self.outcome_is_listed);
        let attempt = self.request.as_ref().map_or(0, |request| request.record().params.attempt);
        Vote { attempt, under_way, completed, error: self.error.clone().or(own.error), ..own }
    }

    fn complete(&self) {
        let (Some(request), Some(session)) = (&self.request, &self.session) else { return };
        let (mut record, status) = (request.record(), session.status());
        (record.state, record.path) = (RequestState::ContextComplete, status.path);
        if let Some((_, aux)) = status.received {
            (record.state, record.aux) = (RequestState::GenerationTransComplete, aux);
        }
    }

    fn fail(&mut self, error: &Error) {
        self.request.iter().for_each(|request| request.fail(error));
        self.error = Some(error.clone());
    }
}

impl<S: Deref<Target = Session>> Ledger<S> {
    /// Whether this very request is open, rather than another with its id.
    pub fn tracks(&self, request: &Request) -> bool {
        self.entries
            .get(&request.id())
            .and_then(|entry| entry.request.as_ref())
            .is_some_and(|ours| ours.is(request))
    }

    pub fn session(&self, request: &Request) -> Option<&S> {
        self.entries.get(&request.id())?.session.as_ref()
    }

    /// A request that cannot be opened is entered all the same, so that the other ranks hear of it.
    pub fn open(&mut self, request: &Request, open: impl FnOnce() -> Result<S>) -> Result<()> {
        let (id, attempt) = (request.id(), request.record().params.attempt);
        let failure = self.failures.iter().find(|(failed, up_to, _)| *failed == id && attempt <= *up_to);
        let duplicate =
            || Err(error!(Duplicate, "request {id} is open, or its release has not been listed yet"));
        let result = match (self.entries.get(&id), failure) {
            (Some(Entry { request: None, error: Some(error), .. }), _) => Err(error.clone()),
            (Some(_), _) => duplicate(),
            (None, Some((.., error))) => {
                Err(error.clone().context(format_args!("attempt {attempt} has already ended")))
            }
            // That release would be read as this request's.
            (None, None) if self.unread.released.contains(&id) => duplicate(),
            (None, None) => {
                let entry = self.entries.entry(id).or_insert(Entry::new(Some(request.clone()), open()));
                entry.error.clone().map_or(Ok(()), Err)
            }
        };
        result.inspect_err(|error| request.fail(error))
    }

    /// Returns whether this rank's pages are free.
    pub fn cancel(&mut self, request: &Request, error: &Error) -> bool {
        let is_ours = self.tracks(request);
        let Some(entry) = self.entries.get_mut(&request.id()).filter(|_| is_ours) else { return true };
        entry.session.iter().for_each(|session| session.abort(error));
        if entry.outcome_is_listed {
            // The outcome stands, but the other ranks must hear that no retry is to be waited for.
            entry.error = Some(error.clone());
        } else {
            entry.fail(error);
        }
        entry.vote().released
    }

    pub fn ballot(&self) -> Ballot {
        self.entries.iter().map(|(id, entry)| (*id, entry.vote())).collect()
    }

    /// How many outcomes this rank has that are not listed yet, and whether it awaits no others.
    pub fn local_outcomes(&self) -> (usize, bool) {
        let open = self.entries.values().filter(|entry| !entry.outcome_is_listed);
        open.fold((0, true), |(ended, all), entry| match entry.vote() {
            Vote { completed: true, .. } | Vote { error: Some(_), .. } => (ended + 1, all),
            vote => (ended, all && !(vote.under_way && entry.awaited)),
        })
    }

    pub fn awaits_any(&self) -> bool {
        self.entries.values().any(|entry| entry.awaited && !entry.outcome_is_listed)
    }

    /// `stops` says whether an agreed error ends this rank's session too.
    /// Returns whether that let go of pages, which only another round can list.
    pub fn apply(&mut self, agreed: Ballot, stops: impl Fn(&Error) -> bool) -> bool {
        let mut let_go = false;
        for (id, vote) in agreed {
            let entry = match &vote.error {
                Some(error) => {
                    Some(self.entries.entry(id).or_insert_with(|| Entry::new(None, Err(error.clone()))))
                }
                None => self.entries.get_mut(&id),
            };
            let Some(entry) = entry else { continue };
            entry.awaited = vote.under_way;
            // A request that fails before its last slice takes no more, so a retry would find nothing whole.
            let is_unfinished = !entry.outcome_is_listed && !vote.under_way;
            if let (Some(error), Some(session)) =
                (vote.error.as_ref().filter(|error| stops(error) || is_unfinished), &entry.session)
            {
                session.abort(error);
            }
            // Every rank has delivered one attempt, so none need keep its pages for another.
            if vote.delivered.is_some() && !vote.released && !std::mem::replace(&mut entry.is_let_go, true) {
                entry.session.iter().for_each(|session| session.cancel());
                let_go = true;
            }
            if !entry.outcome_is_listed {
                let list = match &vote.error {
                    Some(error) => {
                        entry.fail(error);
                        if error.kind() == ErrorKind::Cancelled {
                            &mut self.unread.cancelled
                        } else {
                            &mut self.unread.failed
                        }
                    }
                    None if vote.completed => {
                        entry.complete();
                        &mut self.unread.completed
                    }
                    None => {
                        let held = entry
                            .request
                            .iter()
                            .filter(|request| request.state() == RequestState::ContextWaitScheduler);
                        held.filter(|_| vote.ready)
                            .for_each(|request| request.record().state = RequestState::ContextInit);
                        continue;
                    }
                };
                list.push(id);
                entry.outcome_is_listed = true;
            }
            if vote.released {
                self.entries.remove(&id);
                self.unread.released.push(id);
                self.failures.extend(vote.error.map(|error| (id, vote.attempt, error)));
                self.failures.drain(..self.failures.len().saturating_sub(REMEMBERED_FAILURES));
            }
        }
        let_go
    }
}
