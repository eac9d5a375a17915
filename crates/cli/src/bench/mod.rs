//! `disagg bench`: one process per rank moves requests through the public API, and every byte is checked.
//!
//! This process [conducts](conductor) the [ranks](rank), which also measure the [limit], and prints the [report].

mod conductor;
mod content;
mod job;
mod limit;
mod prefill;
mod processes;
mod rank;
mod report;

use std::time::Duration;

use clap::{Args, value_parser};
use disagg_transceiver::{Device, Error, ErrorKind, LinkInfo, Result};

pub use rank::{RankArguments, run_rank};

use crate::links::{self, Memory};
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
    #[command(flatten)]
    links: links::Flags,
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
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, verbose: bool) -> Result<()> {
    let job = arguments.job()?;
    check_fits(&job)?;
    let measured = processes::supervise(&job, verbose, &Progress::new(&job))?;
    let report = Report::new(&job, job.shape.bytes()?, &measured);
    if arguments.json { output::print_json(&report) } else { output::print(&report.to_text(&job)) }?;
    measured.verdict()
}

/// Moves one small request between two processes, quietly, and gives the link that it took.
pub fn trial(links: &links::Flags, verbose: bool) -> Result<LinkInfo> {
    let job = Job {
        shape: shape::Shape::small()?,
        links: links.clone(),
        on_gpu: links.on_gpu()?,
        workflow: Workflow::ContextFirst,
        requests: 0,
        concurrency: 1,
        streaming: None,
    };
    let measured = processes::supervise(&job, verbose, &Progress::silent())?;
    measured.verdict()?;
    measured.links.into_iter().next().ok_or_else(|| failed("the ranks made no link"))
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
        if self.cuda_graph && self.links.memory == Memory::Host {
            return Err(invalid("--cuda-graph cannot go with --memory host"));
        }
        if self.cuda_graph {
            Device::gpu_count()?;
        }
        let job = Job {
            shape,
            links: self.links.clone(),
            on_gpu: self.links.on_gpu()?,
            workflow: self.workflow,
            requests: self.requests,
            concurrency: self.concurrency.min(self.requests),
            streaming: self.layer_us.map(|micros| Streaming {
                layer_time: Duration::from_micros(micros),
                graph: self.cuda_graph,
            }),
        };
        job.links.settings().and_then(|_| job.shape.bytes()).map(|_| job)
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
