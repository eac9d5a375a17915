//! What the router and a rank say to each other, as one line of JSON each.
//!
//! 1. The router sends a [`Setup`]. Rank 0 answers with the address at which the others join it.
//! 2. Every rank answers with its instance's [`RequestParams`] once it has started.
//! 3. For each [`Prefill`] or [`Decode`], a rank answers with a [`RankReport`]. Before that, unless the
//!    request is generation-first, a context rank answers with the parameters for the generation side.
//!    In a conversation, a generation rank's report offers its cache to the next [`Prefill`].
//! 4. `null` in place of a request stops the rank.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use disagg_transceiver::RequestParams;
use serde::{Deserialize, Serialize};

use crate::{Completion, Sampler};

/// The order in which the two sides are called, and how they wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Workflow {
    /// Prefill ends, and then the generation side asks for the cache.
    ContextFirst,
    /// The generation side asks first, and each layer is sent as prefill stores it.
    GenerationFirst,
    /// As context-first, but the generation side receives in one blocking call.
    Sync,
}

/// What all ranks of both sides have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deployment {
    /// The model's folder, or its id on the hub.
    pub model: String,
    /// The transport's name.
    pub transport: String,
    /// The workflow of every request.
    pub workflow: Workflow,
    /// The tokens that a rank's cache has room for.
    pub capacity_tokens: u32,
    /// How each sample of a prompt is drawn. Each has a generation instance of its own.
    pub samplers: Vec<Sampler>,
    /// A layer whose pages the context side leaves zero, to show that decode depends on them.
    pub withheld_layer: Option<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Side {
    Context,
    Generation,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub deployment: Deployment,
    pub side: Side,
    pub topology: String,
    pub rank: u32,
    /// Where rank 0 listens; `None` for rank 0 itself.
    pub leader: Option<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Prefill {
    pub params: RequestParams,
    pub prompt: Vec<u32>,
    /// The offer of the last turn's cache, by its decoder.
    pub history: Option<RequestParams>,
}

/// It has no prompt to run: the cache can only come through the transceiver.
#[derive(Serialize, Deserialize)]
pub(super) struct Decode {
    pub params: RequestParams,
    pub prompt_tokens: u32,
    pub new_tokens: usize,
    /// Which of the prompt's samples to draw.
    pub sample: usize,
    /// The prompt, if another turn follows. It only names the tokens of the cache that goes back.
    pub hand_back: Option<Vec<u32>>,
}

/// One rank's account of itself after a request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankReport {
    /// What it decoded, if it is the rank that decodes.
    pub completion: Option<Completion>,
    /// The slices of this request that it sent.
    pub slices: usize,
    /// The tokens that its process has run through the model since it started.
    pub tokens_run: usize,
    /// The generation instances that it saw receive this request, where it sent through a session.
    pub receivers: usize,
    /// The offer of its cache to the next turn's prefill.
    pub history: Option<RequestParams>,
    /// The transport to each peer with which it shares data.
    pub transports: Vec<String>,
    /// The pages of its cache that are not free.
    pub pages_in_use: usize,
}

pub(super) fn write_line(mut pipe: impl Write, message: &impl Serialize) -> Result<()> {
    pipe.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    Ok(pipe.flush()?)
}
