//! What a test tells a rank to do, and what it sees of the rank afterwards.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use disagg_transceiver::{Aux, Error, LinkInfo, RequestParams, RequestState};
use serde::{Deserialize, Serialize};

use crate::{Burst, Endings};

/// One step of an engine's loop. A rank passes over requests that it does not have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Nothing.
    Look,
    /// Overwrites the whole cache.
    Wipe(u8),
    /// Takes a request to prefill.
    Admit(Job),
    /// Takes a request to decode.
    Expect(Job),
    /// `prepare_context_requests`.
    Prepare,
    /// Allocates and computes a part of a request, then `respond_and_send_async`.
    Prefill(u64, Part),
    /// As `Prefill`, with the slice held back until a file exists, which can be made while the rank is frozen.
    PrefillAfter(u64, Part, PathBuf),
    /// Allocates pages, then `request_and_receive_async`.
    Receive(u64),
    /// Allocates pages, then `request_and_receive_sync`.
    ReceiveSync(u64),
    /// `check_context_transfer_status`.
    ContextStatus(Option<usize>),
    /// `check_gen_transfer_status`.
    GenerationStatus(Option<usize>),
    /// `cancel_request`.
    Cancel(u64),
    /// `evict`.
    Evict(String),
    /// A step of many requests at once.
    Burst(Burst),
    /// `shutdown`.
    Shutdown,
    /// Fails unless the complete requests have their bytes and aux, and no other byte has changed.
    Verify,
    /// Forgets all requests, and lets go of their pages.
    Retire,
    /// Has another thread begin to capture a CUDA graph.
    BeginCapture,
    /// Ends that capture.
    EndCapture,
}

/// A request as a router hands it to one side.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Its parameters, with an id.
    pub params: RequestParams,
    /// The prompt's length.
    pub prompt_tokens: u32,
    /// The prefix that the generation side has.
    pub cached_tokens: u32,
    /// The attention-DP group that takes it.
    pub dp_rank: u32,
}

impl Job {
    /// A whole prompt, for the first group.
    pub fn new(params: RequestParams, prompt_tokens: u32) -> Self {
        Self { params, prompt_tokens, cached_tokens: 0, dp_rank: 0 }
    }
}

/// What one step of prefill computes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// Its tokens.
    pub tokens: Range<u32>,
    /// Its layers.
    pub layers: Range<u32>,
    /// Whether it ends the request.
    pub last: bool,
}

impl Part {
    /// The whole request.
    pub const ALL: Self = Self { tokens: 0..u32::MAX, layers: 0..u32::MAX, last: true };
    /// A beginning that gives every tensor-parallel rank something to send.
    pub const FIRST_LAYER: Self = Self { layers: 0..1, last: false, ..Self::ALL };
    /// What follows it.
    pub const OTHER_LAYERS: Self = Self { layers: 1..u32::MAX, ..Self::ALL };
}

/// What prefill samples for a request.
pub fn aux(id: u64) -> Aux {
    let token = id as u32;
    Aux::first_tokens([token, token + 1])
        .with_draft_tokens([token + 2, token + 3, token + 4])
        .with_usage(token + 5, token + 6)
        .with_user(id.to_le_bytes())
}

/// A rank after a command. The four lists have all that status calls said since the last `Retire`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct View {
    /// `get_disaggregated_params`.
    pub params: RequestParams,
    /// Its requests.
    pub requests: BTreeMap<u64, RequestView>,
    /// Those listed as completed.
    pub completed: Vec<u64>,
    /// Those listed as failed.
    pub failed: Vec<u64>,
    /// Those listed as cancelled.
    pub cancelled: Vec<u64>,
    /// Those whose pages were handed back, by a status or by `cancel_request`.
    pub released: Vec<u64>,
    /// What the last `cancel_request` returned.
    pub cancel_freed: bool,
    /// `check_gen_transfer_complete`.
    pub receives_are_over: bool,
    /// The pages that are not free.
    pub used_pages: usize,
    /// Those of them that are in quarantine.
    pub quarantined_pages: usize,
    /// Sessions of any kind, claims that nobody has offered included.
    pub sessions: usize,
    /// The link to each peer that it shares data with.
    pub links: Vec<LinkInfo>,
    /// How many links were fallbacks.
    pub fallbacks: u64,
    /// The departed senders that hold pages in quarantine.
    pub unfenced: Vec<String>,
    /// What the health check says.
    pub sickness: Option<Error>,
    /// How the last burst ended.
    pub endings: Endings,
    /// The lease and the chunk size in force.
    pub lease_ms_and_chunk_bytes: (u64, u64),
}

/// One request on one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RequestView {
    pub(crate) state: String,
    /// Its parameters.
    pub params: RequestParams,
    /// Why it failed.
    pub error: Option<Error>,
    /// `has_inflight_transfer`.
    pub in_flight: bool,
}

impl View {
    /// Whether the rank has this request, in this state.
    pub fn is(&self, id: u64, state: RequestState) -> bool {
        self.requests.get(&id).is_some_and(|request| request.state == format!("{state:?}"))
    }

    /// Whether all its requests are in this state.
    pub fn all_are(&self, state: RequestState) -> bool {
        self.requests.keys().all(|&id| self.is(id, state))
    }

    /// Whether none of its requests is in flight.
    pub fn all_are_released(&self) -> bool {
        self.requests.values().all(|request| !request.in_flight)
    }

    /// Why a request failed.
    #[track_caller]
    pub fn error(&self, id: u64) -> &Error {
        self.requests[&id].error.as_ref().expect("a failed request")
    }

    /// The completed, failed, cancelled and released requests.
    pub fn listed(&self) -> [&[u64]; 4] {
        [&self.completed, &self.failed, &self.cancelled, &self.released]
    }
}
