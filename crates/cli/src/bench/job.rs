//! What every process of a benchmark knows, and how they keep in step.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use disagg_transceiver::{Device, LinkInfo, Path, RankGroup, Result, Settings, TcpGroup};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::shape::Shape;
use crate::{failed, links};

/// Filling and checking the largest pools takes minutes. A process that dies is noticed at once regardless.
pub const PATIENCE: Duration = Duration::from_secs(1800);

/// The settings of the benchmark's own groups.
pub fn patient() -> Settings {
    Settings::default().group_timeout(PATIENCE)
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub shape: Shape,
    pub links: links::Flags,
    pub on_gpu: bool,
    pub workflow: Workflow,
    pub requests: u32,
    pub concurrency: u32,
    pub streaming: Option<Streaming>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workflow {
    ContextFirst,
    GenerationFirst,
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

/// What one rank saw of a wave, on the [clock](now) that all processes share.
#[derive(Default, Serialize, Deserialize)]
pub struct Timing {
    /// On a generation rank: each request's receive call and success.
    pub requests: Vec<Range<Duration>>,
    /// On a context rank that streams: when its last layer was computed.
    pub prefill_end: Option<Duration>,
    pub path: Option<Path>,
    /// Its links, after the warm-up.
    pub links: Vec<LinkInfo>,
}

impl Job {
    pub fn device(&self) -> Device {
        if self.on_gpu { Device::Cuda(0) } else { Device::Host }
    }

    pub fn ranks(&self) -> u32 {
        self.shape.context.topology.size() + self.shape.generation.topology.size()
    }

    /// Pools are twice the live size.
    pub fn pool_prompts(&self) -> u32 {
        2 * self.concurrency
    }

    pub fn waves(&self) -> impl Iterator<Item = Wave> + use<> {
        let (count, step) = (u64::from(self.requests), u64::from(self.concurrency));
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

/// The conductor as rank 0, then the context ranks, then the generation ranks.
pub struct World(pub TcpGroup);

impl World {
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        let values = self.0.all_gather(&serde_json::to_vec(value).map_err(failed)?, PATIENCE)?;
        values.iter().map(|value| serde_json::from_slice(value).map_err(failed)).collect()
    }

    /// The values of those who have one.
    pub fn collect<T: Serialize + DeserializeOwned>(&mut self, value: Option<T>) -> Result<Vec<T>> {
        Ok(self.gather(&value)?.into_iter().flatten().collect())
    }

    /// The first value that anyone has.
    pub fn share<T: Serialize + DeserializeOwned>(&mut self, value: Option<T>) -> Result<T> {
        self.collect(value)?.into_iter().next().ok_or_else(|| failed("the ranks are out of step"))
    }

    /// Waits for everyone, and gives a moment by which all will have woken.
    pub fn agree_on_start(&mut self) -> Result<Duration> {
        let lead = Duration::from_micros(500 + 100 * u64::from(self.0.size()));
        Ok(self.gather(&now())?.into_iter().max().unwrap_or_default() + lead)
    }
}

pub fn now() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sleeping alone overshoots by more than a short request takes.
pub fn wait_until(moment: Duration) {
    std::thread::sleep(moment.saturating_sub(now() + Duration::from_micros(200)));
    while now() < moment {
        std::thread::yield_now();
    }
}
