//! How a request ended on a context rank, for those who ask too late.

use crate::request::{Nonce, NonceSource};
use crate::wire::{Claim, TransferId};
use crate::{Error, error};

pub(crate) struct Ending {
    /// `None` for success.
    pub error: Option<Error>,
    /// The attempt under which the engine offered it; `None` if it was cancelled before that.
    pub offered_attempt: Option<u32>,
    /// The highest attempt that was offered or claimed.
    pub last_attempt: u32,
}

impl Ending {
    /// What a late receiver is told.
    pub fn reason(&self) -> Error {
        self.error.clone().unwrap_or_else(already_transferred)
    }

    /// Whether a claim is for a new prefill of the request, which this rank's engine has yet to offer.
    pub fn is_followed_by(&self, transfer: TransferId, claim: &Claim) -> bool {
        let is_answered_by_another_rank = match transfer.nonce {
            Some(Nonce(NonceSource::Answer { attempt, .. })) => {
                attempt > self.offered_attempt.unwrap_or(self.last_attempt)
            }
            _ => false,
        };
        is_answered_by_another_rank || (claim.generation_first && transfer.attempt > self.last_attempt)
    }
}

pub(super) fn already_transferred() -> Error {
    error!(Missing, "the request has been transferred already, and its pages are gone")
}
