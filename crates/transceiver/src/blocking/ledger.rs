//! One side's open requests, and what the ranks' agreement does to them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;

use disagg_core::agreement::{Ballot, Subject, Vote};
use disagg_core::request::{Nonce, RequestParams};
use disagg_core::{Error, ErrorKind, Result, ensure, error};

use super::entry::Entry;
use super::news::{Event, News};
use super::{Request, RequestState, TransferStatus};
use crate::Session;

const REMEMBERED_FAILURES: usize = 4096;
/// Requests that share an id are listed only once none of them is open. If they overlapped without end, the news that
/// waits for that would grow without end, so this many is the limit.
const MAX_UNLISTED_NAMESAKES: usize = 64;

pub(super) struct Ledger<S> {
    pub entries: BTreeMap<Subject, Entry<S>>,
    /// What has been agreed, and no status call has listed yet.
    unread: Vec<News>,
    /// The latest failures that have been released, alike on all ranks. A rank that comes to such a request
    /// only now must not open it: its pages have been declared free.
    failures: VecDeque<Failure>,
    /// Whether the group is broken. No round will remove an entry then, so each ends with its own release.
    is_group_broken: bool,
}

/// This rank's own view of the requests whose outcome has not been agreed yet.
pub(super) struct LocalOutcomes {
    /// How many have completed or failed here.
    pub ended: usize,
    /// Whether any of the rest is under way and worth waiting for.
    pub awaits_others: bool,
}

struct Failure {
    subject: Subject,
    attempt: u32,
    nonce: Option<Nonce>,
    error: Error,
    /// Whether its release was listed before this rank's engine had made any call for it.
    is_unclaimed: bool,
}

impl Failure {
    fn is_of(&self, subject: Subject, params: &RequestParams) -> bool {
        // A context instance that has restarted may count from 1 again, but answers with other nonces.
        let is_another_offer = self.nonce.zip(params.nonce).is_some_and(|(failed, given)| failed != given);
        self.subject == subject && params.attempt <= self.attempt && !is_another_offer
    }
}

impl<S> Default for Ledger<S> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            unread: Vec::new(),
            failures: VecDeque::new(),
            is_group_broken: false,
        }
    }
}

impl<S: Deref<Target = Session>> Ledger<S> {
    /// The entry of this very request, rather than of another with its id.
    pub fn entry(&self, request: &Request) -> Option<&Entry<S>> {
        let entry = self.entries.get(&request.subject())?;
        entry.request.as_ref()?.is(request).then_some(entry)
    }

    pub fn is_in_flight(&self, request: &Request) -> bool {
        self.entry(request).is_some_and(|entry| self.holds_pages(entry))
    }

    pub fn has_any_in_flight(&self) -> bool {
        self.entries.values().any(|entry| self.holds_pages(entry))
    }

    /// A request that cannot be opened is entered all the same, so that the other ranks hear of it. A duplicate is
    /// not, since that would be news of the request that it repeats.
    pub fn open(&mut self, request: &Request, open: impl FnOnce() -> Result<S>) -> Result<()> {
        let entered = self.enter(request, open);
        if let Err(error) = &entered {
            request.fail(error);
        }
        entered
    }

    /// Whether a status has listed the release of a request that this rank's engine has not opened: it failed on
    /// another rank first.
    pub fn has_listed_release_of(&self, request: &Request) -> bool {
        let subject = request.subject();
        let params = request.params();
        let is_unread =
            self.unread.iter().any(|news| news.subject == subject && news.event == Event::Released);
        !is_unread
            && self.failures.iter().any(|failure| failure.is_unclaimed && failure.is_of(subject, &params))
    }

    /// Ends a request on this rank. Returns whether its pages are free here.
    pub fn cancel(&mut self, request: &Request, error: &Error) -> bool {
        if self.entry(request).is_none() {
            return true;
        }
        let Some(entry) = self.entries.get_mut(&request.subject()) else { return true };
        let is_free = entry.stop(error);
        entry.may_be_asked_again = !is_free;
        if is_free && self.is_group_broken {
            self.entries.remove(&request.subject());
        }
        is_free
    }

    /// The group is broken, so nothing that is open can be agreed on any more.
    pub fn fail_all(&mut self, error: &Error) {
        self.is_group_broken = true;
        self.entries.retain(|_, entry| !entry.stop(error));
    }

    pub fn ballot(&self) -> Ballot {
        self.entries.iter().map(|(subject, entry)| (*subject, entry.vote())).collect()
    }

    pub fn local_outcomes(&self) -> LocalOutcomes {
        let mut outcomes = LocalOutcomes { ended: 0, awaits_others: false };
        for entry in self.entries.values().filter(|entry| !entry.has_agreed_outcome) {
            let vote = entry.vote();
            if vote.completed || vote.error.is_some() {
                outcomes.ended += 1;
            } else if vote.under_way && entry.awaited {
                outcomes.awaits_others = true;
            }
        }
        outcomes
    }

    pub fn awaits_any(&self) -> bool {
        self.entries.values().any(|entry| entry.awaited && !entry.has_agreed_outcome)
    }

    /// How many outcomes a status would list now.
    pub fn unread_outcomes(&self) -> usize {
        self.unread.iter().filter(|news| news.event != Event::Released && is_due(news, &self.entries)).count()
    }

    pub fn take_status(&mut self) -> TransferStatus {
        for entry in self.entries.values_mut() {
            entry.may_be_asked_again = false;
        }
        self.unread.extract_if(.., |news| is_due(news, &self.entries)).collect()
    }

    /// Keeps what has been agreed of a request so far out of the next status.
    pub fn forget_news(&mut self, request: &Request) {
        self.unread.retain(|news| news.subject != request.subject());
    }

    /// Applies one round's result to the entries. `stops` says whether an agreed error ends this rank's session too.
    ///
    /// Returns whether that let go of pages, which only another round can list.
    pub fn apply(&mut self, agreed: Ballot, stops: impl Fn(&Error) -> bool) -> bool {
        let mut let_go = false;
        for (subject, vote) in agreed {
            if let Some(error) = &vote.error {
                self.entries.entry(subject).or_insert_with(|| Entry::new(None, Err(error.clone())));
            }
            let Some(entry) = self.entries.get_mut(&subject) else { continue };
            entry.awaited = vote.under_way;
            // A request that fails before its last slice takes no more, so a retry would find nothing whole.
            let is_unfinished = !entry.has_agreed_outcome && !vote.under_way;
            if let (Some(error), Some(session)) = (&vote.error, &entry.session)
                && (stops(error) || is_unfinished)
            {
                session.abort(error);
            }
            // Every rank has delivered one attempt, so none need keep its pages for another.
            if vote.delivered.is_some() && !vote.released && !entry.is_retry_ruled_out {
                entry.is_retry_ruled_out = true;
                if let Some(session) = &entry.session {
                    session.cancel();
                }
                let_go = true;
            }
            if !entry.has_agreed_outcome {
                let Some(event) = take_outcome(entry, &vote) else { continue };
                self.unread.push(News { subject, event, request: None });
            }
            if vote.released {
                self.release(subject, vote);
            }
        }
        let_go
    }

    fn enter(&mut self, request: &Request, open: impl FnOnce() -> Result<S>) -> Result<()> {
        let subject = request.subject();
        let params = request.params();
        let attempt = params.attempt;
        let duplicate = || {
            error!(
                Duplicate,
                "request {} is open, or its end has not been listed yet; make a status call first",
                subject.id
            )
        };
        if let Some(entry) = self.entries.get_mut(&subject) {
            // An entry without a request stands for a failure on another rank, which this request takes over.
            let (None, Some(error)) = (&entry.request, &entry.error) else { return Err(duplicate()) };
            entry.request = Some(request.clone());
            return Err(error.clone());
        }
        if let Some(failure) = self.failures.iter_mut().find(|failure| failure.is_of(subject, &params)) {
            failure.is_unclaimed = false;
            let is_anonymous = |news: &&mut News| news.subject == subject && news.request.is_none();
            for news in self.unread.iter_mut().filter(is_anonymous) {
                news.request = Some(request.clone());
            }
            return Err(failure.error.clone().context(format_args!("attempt {attempt} has already ended")));
        }
        // The engine would mistake an earlier request's release, which is still to be listed, for this one's.
        if self.unread.iter().any(|news| news.subject == subject && news.event == Event::Released) {
            return Err(duplicate());
        }
        let unlisted =
            self.unread.iter().filter(|news| news.subject.id == subject.id && news.event == Event::Released);
        ensure!(
            unlisted.count() < MAX_UNLISTED_NAMESAKES,
            Duplicate,
            "{MAX_UNLISTED_NAMESAKES} requests with the id {} wait to be listed until none with it is open",
            subject.id
        );
        let entry = Entry::new(Some(request.clone()), open());
        let error = entry.error.clone();
        if error.as_ref().is_none_or(|error| error.kind() != ErrorKind::Duplicate) {
            self.entries.insert(subject, entry);
        }
        match error {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn release(&mut self, subject: Subject, vote: Vote) {
        let request = self.entries.remove(&subject).and_then(|entry| entry.request);
        if let Some(error) = vote.error {
            if self.failures.len() == REMEMBERED_FAILURES {
                self.failures.pop_front();
            }
            self.failures.push_back(Failure {
                subject,
                attempt: vote.attempt,
                nonce: vote.nonce,
                error,
                is_unclaimed: request.is_none(),
            });
        }
        self.unread.push(News { subject, event: Event::Released, request });
    }

    fn holds_pages(&self, entry: &Entry<S>) -> bool {
        !self.is_group_broken || !entry.is_released()
    }
}

/// Moves a request to the state that the ranks have agreed on, and gives its outcome if that is one.
fn take_outcome<S: Deref<Target = Session>>(entry: &mut Entry<S>, vote: &Vote) -> Option<Event> {
    let event = match &vote.error {
        Some(error) => {
            entry.fail(error);
            if error.kind() == ErrorKind::Cancelled { Event::Cancelled } else { Event::Failed }
        }
        None if vote.completed => {
            entry.complete();
            Event::Completed
        }
        None => {
            let mut record = entry.request.as_ref()?.record();
            if vote.ready && record.state == RequestState::ContextWaitScheduler {
                record.state = RequestState::ContextInit;
            }
            return None;
        }
    };
    entry.has_agreed_outcome = true;
    Some(event)
}

/// A status lists bare ids, so news waits while it could be taken for news of another request with its id.
fn is_due<S>(news: &News, entries: &BTreeMap<Subject, Entry<S>>) -> bool {
    let mut namesakes = entries.range(news.subject.namesakes());
    namesakes.all(|(_, entry)| news.event != Event::Released && entry.has_agreed_outcome)
}
