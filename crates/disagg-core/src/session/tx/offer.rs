//! Which claims may have a request that the context engine has offered.
//!
//! An id alone does not prove that a claim is for this very prompt. A nonce or a hash of the prompt does. A claim
//! with neither is *bare*, and is served only while nothing suggests that two prompts have its id.

use crate::hash::stable_hash;
use crate::request::{Nonce, NonceSource, RequestId, RequestParams};
use crate::wire::{Claim, Greeting, TransferId};
use crate::{Error, Result, ensure, error};

/// What becomes of a source once an attempt has delivered it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterDelivery {
    /// It is released.
    Release,
    /// It stays for a later attempt, since another rank's part of this one may yet fail.
    KeepForRetry,
    /// It stays for any further receiver, also of the same attempt.
    KeepForAll,
}

/// One attention-DP group of one incarnation of an instance, as its nonces name it.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u64);

impl Origin {
    /// That of the rank with this greeting.
    pub fn of(rank: &Greeting) -> Self {
        Self(stable_hash((rank.roster.instance(), rank.cache.holding().dp_rank())))
    }

    /// The nonce with which an offer under `params` is answered.
    pub fn nonce(self, request: RequestId, params: &RequestParams) -> Nonce {
        match params.nonce {
            Some(nonce) if nonce.chosen().is_some() => nonce,
            _ => Nonce(NonceSource::Answer { origin: self.0 ^ request.0, attempt: params.attempt }),
        }
    }

    /// Refuses a nonce that this group can never have given for this id.
    pub(crate) fn check(self, transfer: TransferId) -> Result<()> {
        let request = transfer.request;
        if let Some(Nonce(NonceSource::Answer { origin, .. })) = transfer.nonce {
            ensure!(
                origin == self.0 ^ request.0,
                Missing,
                "it did not give these parameters for request {request}: the context instance has restarted, \
                 or they are another instance's or another request's"
            );
        }
        Ok(())
    }
}

pub(crate) struct Offer {
    params: RequestParams,
    nonce: Nonce,
    pub(super) after_delivery: AfterDelivery,
    /// Whether another prompt has been offered under this id, and refused.
    pub(super) is_contested: bool,
    /// Whether the source checks a claim's prompt itself, once the grant says how long that is.
    pub(super) is_history: bool,
}

impl Offer {
    pub fn new(params: &RequestParams, nonce: Nonce, after_delivery: AfterDelivery) -> Self {
        Self { params: params.clone(), nonce, after_delivery, is_contested: false, is_history: false }
    }

    pub fn attempt(&self) -> u32 {
        self.params.attempt
    }

    /// How many receivers it is for, if for several.
    pub(super) fn receivers(&self) -> Option<usize> {
        self.params.receivers.filter(|_| self.params.is_shared()).map(|count| count as usize)
    }

    pub(super) fn priority_of(&self, claim: &Claim) -> i32 {
        if claim.priority == 0 { self.params.priority } else { claim.priority }
    }

    /// Refuses a transfer that is meant for an earlier or a later offer of this id.
    pub(super) fn check_addressee(&self, transfer: TransferId) -> Result<()> {
        // In generation-first the receiver cannot know our answer. It has the parameters that we were given.
        let has_given_nonce = self.params.is_generation_first() && transfer.nonce == self.params.nonce;
        let nonce_fits = transfer.nonce.is_none_or(|nonce| nonce == self.nonce) || has_given_nonce;
        ensure!(
            nonce_fits && transfer.attempt >= self.attempt(),
            Missing,
            "request {} is now offered under attempt {}, and these parameters are from another offer of it",
            transfer.request,
            self.attempt()
        );
        Ok(())
    }

    pub(super) fn is_bare(&self, transfer: TransferId) -> bool {
        transfer.nonce.is_none() && self.params.prompt_hash.is_none() && !self.is_history
    }

    /// Whether a bare claim that is made with `other` would pass for one of ours.
    pub(super) fn is_mistakable_for(&self, other: &RequestParams) -> bool {
        (&other.tag, &other.prompt_hash) == (&self.params.tag, &self.params.prompt_hash)
    }

    /// Compares what the two sides say of the request. `receiver` is what a refusal calls the other.
    pub(super) fn check_claim(&self, transfer: TransferId, claim: &Claim, receiver: &str) -> Result<()> {
        let show = |text: &Option<String>| text.as_ref().map_or("unset".into(), |text| format!("{text:?}"));
        for (field, ours, theirs) in [
            ("tag", &self.params.tag, &claim.tag),
            (
                "prompt hash",
                if self.is_history { &claim.prompt_hash } else { &self.params.prompt_hash },
                &claim.prompt_hash,
            ),
        ] {
            ensure!(
                ours == theirs,
                Mismatch,
                "the request's {field} is {} on the context side and {} on {receiver}",
                show(ours),
                show(theirs)
            );
        }
        if self.is_contested && self.is_bare(transfer) {
            return Err(ambiguous(transfer.request, "was offered twice"));
        }
        Ok(())
    }
}

/// Tells a bare claim that its id may be two prompts'.
pub fn ambiguous(request: RequestId, evidence: &str) -> Error {
    error!(
        Duplicate,
        "request {request} {evidence}, so two prompts may have its id; give each request an id or a nonce of its own"
    )
}
