//! Who has asked a sending session for its request, and what came of that.

use std::sync::Arc;

use serde::Serialize;

use super::leg::Attempt;
use crate::planner::Wanted;
use crate::session::{DpGroup, Pairing};

/// One generation instance, or one attention-DP group of it, as a context rank sees its latest attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receiver {
    /// The address that its instance advertises.
    pub endpoint: Arc<str>,
    /// Its attention-DP group there.
    pub dp_rank: u32,
    /// How far it has come.
    pub state: ReceiverState,
    /// The length of the prompt that it wants, or 0 until it has granted pages.
    pub prompt_tokens: u32,
    /// The prefix of that which all of its ranks have already.
    pub cached_tokens: u32,
    group: DpGroup,
    attempt: u32,
}

/// How far a [`Receiver`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReceiverState {
    /// It has claimed the request.
    Receiving,
    /// It has all that it wanted of this rank.
    Received,
    /// It has cancelled or declined the request.
    Declined,
    /// Its attempt has failed. It may try again.
    Failed,
}

#[derive(Default)]
pub(super) struct Receivers {
    /// Each report shares it.
    pub list: Arc<Vec<Receiver>>,
    /// Counts the changes to it.
    pub version: u64,
}

impl Receivers {
    /// Notes a rank's first message, or its grant.
    pub fn on_claim(&mut self, attempt: Attempt, pairing: &Pairing, wanted: Option<Wanted>) {
        let fresh = Receiver {
            endpoint: pairing.instance_endpoint.clone(),
            dp_rank: attempt.group.dp_rank.0,
            state: ReceiverState::Receiving,
            prompt_tokens: 0,
            cached_tokens: 0,
            group: attempt.group,
            attempt: attempt.number,
        };
        let known = self.find(attempt.group).filter(|known| known.attempt >= attempt.number);
        let mut receiver = known.cloned().unwrap_or(fresh);
        if receiver.attempt > attempt.number {
            return;
        }
        if let Some(Wanted { prompt_tokens, cached_tokens }) = wanted {
            let is_first_grant = receiver.prompt_tokens == 0;
            receiver.cached_tokens =
                if is_first_grant { cached_tokens } else { receiver.cached_tokens.min(cached_tokens) };
            receiver.prompt_tokens = prompt_tokens;
        }
        self.store(receiver);
    }

    /// Only an attempt's first end counts, except that a receiver may give up after a failure.
    pub fn on_end(&mut self, attempt: Attempt, state: ReceiverState) {
        let Some(known) = self.find(attempt.group).filter(|known| known.attempt == attempt.number) else {
            return;
        };
        let gives_up = (known.state, state) == (ReceiverState::Failed, ReceiverState::Declined);
        if known.state == ReceiverState::Receiving || gives_up {
            self.store(Receiver { state, ..known.clone() });
        }
    }

    /// Forgets a receiver that has only been asking which attention-DP group has the request.
    pub fn on_withdrawal(&mut self, attempt: Attempt) {
        if self.find(attempt.group).is_some_and(|known| known.state == ReceiverState::Receiving) {
            Arc::make_mut(&mut self.list).retain(|known| known.group != attempt.group);
            self.version += 1;
        }
    }

    /// How many are in one of these states.
    pub fn count(&self, states: &[ReceiverState]) -> usize {
        self.list.iter().filter(|known| states.contains(&known.state)).count()
    }

    /// The sum of their attempts. Two context ranks have the same only once both have heard of every retry.
    pub fn retries(&self) -> u32 {
        self.list.iter().fold(0, |sum, known| sum.wrapping_add(known.attempt))
    }

    /// What receivers said of an earlier prefill does not count for this one.
    pub fn forget_before(&mut self, attempt: u32) {
        if self.list.iter().any(|known| known.attempt < attempt) {
            Arc::make_mut(&mut self.list).retain(|known| known.attempt >= attempt);
            self.version += 1;
        }
    }

    fn find(&self, group: DpGroup) -> Option<&Receiver> {
        self.list.iter().find(|known| known.group == group)
    }

    fn store(&mut self, receiver: Receiver) {
        if self.find(receiver.group) == Some(&receiver) {
            return;
        }
        let list = Arc::make_mut(&mut self.list);
        match list.iter_mut().find(|known| known.group == receiver.group) {
            Some(known) => *known = receiver,
            None => list.push(receiver),
        }
        self.version += 1;
    }
}
