//! What every process of a benchmark knows.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use disagg_transceiver::{LinkInfo, Path, Result};
use serde::{Deserialize, Serialize};

use super::values::Content;
use crate::links;
use crate::shape::Shape;

/// Filling and checking the largest pools takes minutes. A process that dies is noticed at once regardless.
pub const PATIENCE: Duration = Duration::from_secs(1800);

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub shape: Shape,
    pub links: links::Flags,
    pub on_gpu: bool,
    pub workflow: Workflow,
    pub content: Content,
    pub requests: u32,
    pub concurrency: u32,
    pub streaming: Option<Streaming>,
    /// Whether a model keeps the context ranks' GPUs busy.
    pub is_busy: bool,
    /// The fault to cause after the requests.
    pub fault_test: Option<PlannedFault>,
    /// What the ranks' processes get in their environment.
    pub variables: Vec<(String, String)>,
}

/// A fault test, and the pair of ranks that it is run on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PlannedFault {
    pub test: FaultTest,
    pub pair: Pair,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum FaultTest {
    Cancel,
    Kill,
}

/// A context rank and a generation rank, numbered together: the context ranks come first.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub sender: u32,
    pub receiver: u32,
}

/// What a process does in a step that concerns one pair.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Sender,
    Receiver,
    Onlooker,
}

impl Pair {
    pub fn part(self, rank: u32) -> Part {
        match rank {
            _ if rank == self.sender => Part::Sender,
            _ if rank == self.receiver => Part::Receiver,
            _ => Part::Onlooker,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workflow {
    /// Prefill has ended when the decode side asks for the cache
    #[value(alias = "context_first")]
    ContextFirst,
    /// Both are called at once, and prefill waits for the decode side's pages
    #[value(alias = "generation_first")]
    GenerationFirst,
    /// As context-first, but the decode side blocks until each request has arrived
    Sync,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Streaming {
    pub layer_time: Duration,
    pub graph: bool,
}

/// Requests that run at once.
pub struct Wave {
    pub requests: Range<u64>,
    pub kind: WaveKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum WaveKind {
    WarmUp,
    Timed,
    Streamed,
}

/// What one rank saw of a wave, on the [clock](super::clock) that all processes share.
#[derive(Default, Serialize, Deserialize)]
pub struct Timing {
    /// On a generation rank: each request's receive call and success.
    pub requests: Vec<Range<Duration>>,
    /// On a context rank that streams: when its last layer was computed.
    pub prefill_end: Option<Duration>,
    pub path: Option<Path>,
    /// What it has put on its links.
    pub wire_bytes: u64,
    /// Its peak size over its idle one, in bytes.
    pub growth: Option<u64>,
    /// Its links, after the warm-up. That to context rank 0 comes first.
    pub links: Vec<LinkInfo>,
}

impl Job {
    /// The pairs of ranks between which bytes move.
    pub fn pairs(&self) -> Result<Vec<Pair>> {
        let first = self.shape.context.topology.size();
        let pairs = self.shape.traffic()?.into_iter();
        Ok(pairs.map(|pair| Pair { sender: pair.context, receiver: first + pair.generation }).collect())
    }

    /// The limit is measured between these.
    pub fn first_ranks(&self) -> Pair {
        Pair { sender: 0, receiver: self.shape.context.topology.size() }
    }

    pub fn ranks(&self) -> u32 {
        self.shape.context.topology.size() + self.shape.generation.topology.size()
    }

    /// How many prompts a pool has room for: twice as many as are open at once.
    pub fn pool_prompts(&self) -> u32 {
        2 * self.concurrency
    }

    pub fn waves(&self) -> impl Iterator<Item = Wave> + use<> {
        let count = u64::from(self.requests);
        let step = u64::from(self.concurrency);
        let waves = move |ids: Range<u64>, kind| {
            ids.clone()
                .step_by(step as usize)
                .map(move |first| Wave { requests: first..ids.end.min(first + step), kind })
        };
        let streamed = if self.streaming.is_some() { count } else { 0 };
        waves(0..1, WaveKind::WarmUp)
            .chain(waves(1..1 + count, WaveKind::Timed))
            .chain(waves(1 + count..1 + count + streamed, WaveKind::Streamed))
    }
}
