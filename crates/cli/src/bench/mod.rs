//! `disagg bench`: one process per rank moves requests through the public API, and every byte is checked.
//!
//! This process [conducts](conductor) the [ranks](rank), measures the [limit], and prints the [report].

mod conductor;
mod content;
mod job;
mod limit;
mod prefill;
mod processes;
mod rank;
mod report;

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use disagg_transceiver::{Device, Error, ErrorKind, Result, Settings};

pub use rank::{RankArguments, run_rank};

use crate::{failed, invalid, output, shape};
use conductor::Progress;
use job::{Job, Streaming, Workflow};
use report::Report;

const MAX_RANKS: u32 = 256;
/// Roughly what a rank takes besides its pools: rings, and on a GPU a CUDA context.
const HOST_RANK_BYTES: u64 = 32 << 20;
const GPU_RANK_BYTES: u64 = 640 << 20;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shape: shape::Flags,
    /// auto, local or tcp; a named one never falls back
    #[arg(long, default_value = "auto", value_parser = ["auto", "local", "tcp", "ucx", "nccl", "efa"], hide_possible_values = true)]
    transport: String,
    /// Where the caches are; auto takes the GPU if there is one
    #[arg(long, value_enum, default_value = "auto")]
    memory: Memory,
    /// Which side is called first, and whether the generation side blocks
    #[arg(long, value_enum, default_value = "context-first")]
    workflow: Workflow,
    /// Timed requests, after one warm-up
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=10_000_000))]
    requests: u32,
    /// How many requests run at once
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=8192))]
    concurrency: u32,
    /// Then stream as many requests layer by layer, each layer computing for this many microseconds, and
    /// report the time left after the last layer
    #[arg(long, value_parser = value_parser!(u64).range(1..=1_000_000))]
    layer_us: Option<u64>,
    /// Replay the streamed layers as one CUDA graph, instead of recording an event after each
    #[arg(long, requires = "layer_us")]
    cuda_graph: bool,
    /// A TOML file of transceiver settings
    #[arg(long)]
    settings: Option<std::path::PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Memory {
    Auto,
    Host,
    Gpu,
}

pub fn run(arguments: &Arguments, verbose: bool) -> Result<()> {
    let job = arguments.job()?;
    let bytes = job.shape.traffic()?.iter().map(|pair| pair.bytes).sum();
    check_fits(&job)?;
    let progress = Progress::new(&job);
    let measured = processes::supervise(&job, verbose, &progress)?;
    progress.phase("measuring the link's limit");
    let limit = limit::measure(&measured.transport, job.device(), bytes)?;
    drop(progress);

    let report = Report::new(&job, bytes, &measured, limit);
    if arguments.json { output::print_json(&report) } else { output::print(&report.to_text(&job)) }?;
    measured.wrong.map_or(Ok(()), |wrong| Err(failed(format!("verification failed: {wrong}"))))
}

impl Arguments {
    fn job(&self) -> Result<Job> {
        let shape = self.shape.resolve()?;
        let ranks = shape.context.topology.size() + shape.generation.topology.size();
        if ranks > MAX_RANKS {
            return Err(invalid(format!(
                "{ranks} ranks are more than the {MAX_RANKS} processes that one host should run"
            )));
        }
        if self.layer_us.is_some() && self.concurrency > 1 {
            return Err(invalid(
                "--layer-us streams one request at a time, so it cannot go with --concurrency",
            ));
        }
        if self.cuda_graph && self.memory == Memory::Host {
            return Err(invalid("--cuda-graph cannot go with --memory host"));
        }
        let on_gpu = match self.memory {
            Memory::Host => false,
            Memory::Auto if !self.cuda_graph => Device::gpu_count().is_ok(),
            _ => Device::gpu_count()? > 0,
        };
        let job = Job {
            shape,
            settings_file: self.settings.clone(),
            transport: self.transport.clone(),
            on_gpu,
            workflow: self.workflow,
            requests: self.requests,
            concurrency: self.concurrency.min(self.requests),
            streaming: self.layer_us.map(|micros| Streaming {
                layer_time: Duration::from_micros(micros),
                graph: self.cuda_graph,
            }),
        };
        job.settings().map(|_: Settings| job)
    }
}

/// Each rank checks its own pools, but they start together and would all see the same memory free.
fn check_fits(job: &Job) -> Result<()> {
    let ranks = job.shape.describe(job.pool_prompts())?.concat();
    let pools = ranks
        .iter()
        .flat_map(|rank| rank.region_bytes())
        .fold(0, |sum: u64, bytes| sum.saturating_add(*bytes));
    let needed =
        pools.saturating_add(ranks.len() as u64 * if job.on_gpu { GPU_RANK_BYTES } else { HOST_RANK_BYTES });
    let (device, free) = (job.device(), job.device().free_bytes()?);
    if needed > free {
        let [needed, free] = [needed, free].map(output::size);
        let message = format!(
            "the ranks' pools need {needed}, but {device} has {free} free; lower --tokens or --concurrency"
        );
        return Err(Error::new(ErrorKind::Exhausted, message));
    }
    Ok(())
}
