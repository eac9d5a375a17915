//! How a rank's latest sending sessions ended, for the receivers that ask too late.

use std::collections::{BTreeMap, VecDeque};

use crate::request::RequestKey;
use crate::session::{Ending, SessionId};

/// A claim for a request that has been forgotten waits out a lease instead of failing at once.
const MAX_ENDINGS: usize = 16_384;

#[derive(Default)]
pub(super) struct Endings {
    by_request: BTreeMap<RequestKey, EndedSession>,
    /// Oldest first. It still lists the sessions whose endings were removed or replaced.
    order: VecDeque<SessionId>,
}

struct EndedSession {
    id: SessionId,
    ending: Ending,
}

impl Endings {
    pub fn get(&self, request: RequestKey) -> Option<&Ending> {
        self.by_request.get(&request).map(|ended| &ended.ending)
    }

    pub fn remove(&mut self, request: RequestKey) -> Option<Ending> {
        self.by_request.remove(&request).map(|ended| ended.ending)
    }

    /// Remembers how a session ended, and forgets the oldest ending if there are too many.
    pub fn insert(&mut self, id: SessionId, ending: Ending) {
        self.by_request.insert(id.key(), EndedSession { id, ending });
        self.order.push_back(id);
        if self.order.len() > MAX_ENDINGS
            && let Some(oldest) = self.order.pop_front()
            && self.by_request.get(&oldest.key()).is_some_and(|ended| ended.id == oldest)
        {
            self.by_request.remove(&oldest.key());
        }
    }
}
