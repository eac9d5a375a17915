//! The parameters that a router passes between the two sides.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::history::{History, prompt_hash};
use super::json::Json;
use super::{HistoryOutline, Nonce, NonceSource};
use crate::{Result, ensure, error};

const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_RECEIVERS: u32 = 1024;

/// Names one request on both sides. It comes from the router or the context side, never from an engine's
/// own numbering. A context instance takes it again only with a higher attempt, or with another
/// [nonce](RequestParams::with_nonce).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

impl From<u64> for RequestId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a context rank knows a request by. Requests with one id and different chosen nonces are unrelated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestKey {
    pub id: RequestId,
    pub chosen_nonce: Option<u64>,
}

impl RequestKey {
    pub fn new(id: RequestId, nonce: Option<Nonce>) -> Self {
        Self { id, chosen_nonce: nonce.and_then(Nonce::chosen) }
    }
}

/// Which side the router calls first. In JSON it is 0 or 1; the lower-case names are read too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScheduleStyle {
    /// The generation side is called with the context side's answer.
    #[default]
    ContextFirst,
    /// Both are called at once, and prefill waits for the generation side's pages.
    GenerationFirst,
}

/// All that either side needs to find the other's half of a request.
///
/// Unknown JSON keys are skipped, so the object can share a body with others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Json", into = "Json")]
#[non_exhaustive]
pub struct RequestParams {
    /// The request's id; `None` until the router or the context side has given one.
    pub disagg_request_id: Option<RequestId>,
    /// The id under which the context side holds the request, if that differs, as after a router's retry.
    pub ctx_request_id: Option<RequestId>,
    /// The context side's attention-DP group; `None` if it is not known yet.
    pub ctx_dp_rank: Option<u32>,
    /// The `host:port` that the context instance advertises.
    pub ctx_info_endpoint: Option<String>,
    /// The host of that endpoint, if it is a loopback address. A rank on another host would otherwise dial itself, or
    /// an unrelated rank beside it.
    #[doc(hidden)]
    pub ctx_host: Option<String>,
    /// Which side is called first.
    pub schedule_style: ScheduleStyle,
    /// Counts the tries at receiving this request.
    pub attempt: u32,
    /// Anything else that both sides must share, such as an adapter or a weights epoch. At most 1 KiB.
    pub tag: Option<String>,
    /// Tells this request from others with its id. The context side's answer always has one.
    pub nonce: Option<Nonce>,
    /// What [`with_prompt`](Self::with_prompt) made of the prompt's tokens. Both sides must share it.
    pub prompt_hash: Option<String>,
    /// See [`with_priority`](Self::with_priority). In JSON it is `transfer_priority`.
    pub priority: i32,
    /// See [`for_receivers`](Self::for_receivers). In JSON it is `transfer_receivers`.
    pub receivers: Option<u32>,
    /// In the answer to an offer of which a receiver may take any prefix: what is on offer.
    pub history: Option<HistoryOutline>,
}

impl RequestParams {
    /// Sets the request's id. If these parameters were the context side's answer for another id, they lose
    /// that id, its nonce, its prompt hash and its history.
    #[must_use]
    pub fn with_id(mut self, id: impl Into<RequestId>) -> Self {
        let id = id.into();
        if self.ctx_request_id.is_some_and(|answered| answered != id) {
            self.ctx_request_id = None;
            self.nonce = None;
            self.prompt_hash = None;
            self.history = None;
        }
        Self { disagg_request_id: Some(id), ..self }
    }

    /// Sets the nonce, where otherwise the context side would put one in its answer. Pass a random number.
    ///
    /// This is for a router that calls both sides at once, and for a scheduler that answers before its ranks have
    /// offered the request. Both sides must be given it. Requests with different nonces may share an id.
    #[must_use]
    pub fn with_nonce(self, number: u64) -> Self {
        Self { nonce: Some(Nonce(NonceSource::Chosen(number))), ..self }
    }

    /// Ties the request to a prompt. Each side passes the tokens that it has, and the transfer fails if they differ.
    #[must_use]
    pub fn with_prompt(self, tokens: &[u32]) -> Self {
        Self { prompt_hash: Some(prompt_hash(tokens)), ..self }
    }

    /// Describes a history of these tokens, as the answer to its offer will. It is for a scheduler that answers before
    /// its ranks have offered.
    #[must_use]
    pub fn with_history(self, tokens: &[u32]) -> Self {
        Self { history: Some(History::new(tokens).outline()), ..self }
    }

    /// Offers the request to this many generation instances, or attention-DP groups, as for several samples or a hedge.
    ///
    /// Both sides must be given it. One receiver's cancel, refusal or failure then leaves the others alone. The sending
    /// session ends once that many have received or declined the request, or with its lease, and succeeds if any has
    /// received it. There may be up to 1,024.
    #[must_use]
    pub fn for_receivers(self, count: u32) -> Self {
        Self { receivers: Some(count), ..self }
    }

    /// Has the request's bytes move before those of requests with a lower number. The default is 0.
    ///
    /// Either side may set it, and the generation side's counts unless it is 0. A request that higher ones keep
    /// waiting for the whole transfer timeout fails.
    #[must_use]
    pub fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Sets the tag.
    #[must_use]
    pub fn with_tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Marks the request as generation-first.
    #[must_use]
    pub fn generation_first(self) -> Self {
        Self { schedule_style: ScheduleStyle::GenerationFirst, ..self }
    }

    /// The same request, for another try.
    #[must_use]
    pub fn next_attempt(self) -> Self {
        Self { attempt: self.attempt.saturating_add(1), ..self }
    }

    /// The id that both sides use.
    ///
    /// # Errors
    /// If there is none.
    pub fn id(&self) -> Result<RequestId> {
        let id = self.ctx_request_id.or(self.disagg_request_id);
        id.ok_or_else(|| error!(Invalid, "the request parameters have no disagg_request_id"))
    }

    /// Reads parameters from an untrusted body of at most 1 MiB.
    ///
    /// # Errors
    /// Names the key that is wrong, or the version that is too new.
    pub fn from_json(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_JSON_BYTES, Invalid, "request parameters have at most 1 MiB");
        ensure!(text.trim_start().starts_with('{'), Invalid, "request parameters must be a JSON object");
        serde_json::from_str(text).map_err(|cause| error!(Invalid, "bad request parameters: {cause}"))
    }

    /// Writes the parameters as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub(crate) fn key(&self) -> Result<RequestKey> {
        Ok(RequestKey::new(self.id()?, self.nonce))
    }

    pub(crate) fn is_generation_first(&self) -> bool {
        self.schedule_style == ScheduleStyle::GenerationFirst
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.receivers.is_some_and(|count| count > 1)
    }

    /// Whether both may name one request, given that they have one id.
    pub(crate) fn may_be_same_request(&self, other: &Self) -> bool {
        fn differ<T: PartialEq>(ours: Option<T>, theirs: Option<T>) -> bool {
            ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs)
        }
        self.ctx_info_endpoint == other.ctx_info_endpoint
            && !differ(self.ctx_dp_rank, other.ctx_dp_rank)
            && !differ(self.nonce, other.nonce)
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_tag(self.tag.as_deref())?;
        check_tag(self.prompt_hash.as_deref())?;
        let receivers = self.receivers.unwrap_or(1);
        ensure!(
            (1..=MAX_RECEIVERS).contains(&receivers),
            Invalid,
            "a request has 1 to {MAX_RECEIVERS} receivers, not {receivers}"
        );
        ensure!(
            self.ctx_host.as_ref().is_none_or(|host| host.len() <= MAX_TEXT_BYTES),
            Invalid,
            "ctx_host has at most 1 KiB"
        );
        if let Some(endpoint) = &self.ctx_info_endpoint {
            check_endpoint(endpoint)?;
        }
        Ok(())
    }
}

pub(crate) fn check_tag(tag: Option<&str>) -> Result<()> {
    ensure!(
        tag.is_none_or(|tag| tag.len() <= MAX_TEXT_BYTES),
        Invalid,
        "a tag or a prompt hash has at most 1 KiB"
    );
    Ok(())
}

pub(crate) fn check_endpoint(endpoint: &str) -> Result<()> {
    let plain = endpoint.len() <= MAX_TEXT_BYTES && endpoint.bytes().all(|byte| byte.is_ascii_graphic());
    let has_port =
        endpoint.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    ensure!(plain && has_port, Invalid, "the endpoint {endpoint:?} is not host:port");
    Ok(())
}
