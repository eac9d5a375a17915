//! `disagg bench`: one process per rank moves requests through the public API, and every byte is checked.
//!
//! The [crew] of supervisors starts the [ranks](rank), which also measure the [limit] and go through the
//! [drills](drill). Its leader [conducts](conductor) them, and prints the [report], or that of a [sweep].

mod clock;
mod conductor;
mod content;
mod crew;
mod drill;
mod group;
mod growth;
mod job;
mod launcher;
mod limit;
mod model;
mod prefill;
mod processes;
mod rank;
mod report;
mod seat;
mod site;
mod sweep;
mod world;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, value_parser};
use disagg_transceiver::{Device, LinkInfo, Result};

pub use rank::{RankArguments, run_rank};

use crate::links::{self, Memory};
use crate::{conclude, failed, invalid, output, shape};
use conductor::Progress;
use crew::Crew;
use job::{Job, Streaming, Workflow};
use report::Report;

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
    /// Keep each context rank's GPU full of a model's kernels, of 1.4 ms each, while the requests move
    #[arg(long, conflicts_with = "layer_us")]
    busy: bool,
    /// Be one of the ranks that torchrun, mpirun or srun has started, context ranks first. They meet at this
    /// address of rank 0's
    #[arg(long, value_name = "HOST:PORT")]
    rendezvous: Option<String>,
    /// Compare all transports in one table, with a cancel and a killed rank on each
    #[arg(long, conflicts_with = "layer_us")]
    sweep: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, verbose: bool) -> ExitCode {
    let crew = match &arguments.rendezvous {
        Some(address) => Crew::meet(address, &arguments.links, verbose),
        None => Ok(Crew::alone(verbose)),
    };
    match crew {
        Ok(mut crew) => {
            let result = run_with(&mut crew, arguments);
            crew.disband(result)
        }
        Err(error) => conclude(Err(error)).into(),
    }
}

fn run_with(crew: &mut Crew, arguments: &Arguments) -> Result<()> {
    let job = crew.agree(arguments.job(crew))?;
    check_same(crew, &job, arguments.sweep)?;
    let seats = seat::assign(crew, &job)?;
    if arguments.sweep {
        return sweep::run(crew, &seats, &job, arguments.json);
    }
    let progress = if crew.leads() { Progress::new(&job) } else { Progress::silent() };
    let measured = processes::supervise(crew, &seats, &job, &progress)?;
    drop(progress);
    if crew.leads() {
        let report = Report::new(&job, job.shape.bytes()?, &measured);
        if arguments.json { output::print_json(&report) } else { output::print(&report.to_text(&job)) }?;
    }
    measured.verdict()
}

/// Settings may differ from host to host, but not the steps.
fn check_same(crew: &mut Crew, job: &Job, sweep: bool) -> Result<()> {
    let Job { shape, links, on_gpu, workflow, requests, concurrency, streaming, is_busy, .. } = job;
    let steps = (shape, &links.transport, on_gpu, workflow, requests, concurrency, streaming, is_busy, sweep);
    let ours = serde_json::to_string(&steps).map_err(failed)?;
    let is_same = crew.group.share(crew.leads().then(|| ours.clone()))? == ours;
    crew.agree(
        is_same
            .then_some(())
            .ok_or_else(|| invalid("it has other flags than rank 0, or only one of them has a GPU")),
    )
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
        is_busy: false,
        drill: None,
    };
    let mut crew = Crew::alone(verbose);
    let seats = seat::assign(&mut crew, &job)?;
    let measured = processes::supervise(&mut crew, &seats, &job, &Progress::silent())?;
    measured.verdict()?;
    measured.links.into_iter().next().ok_or_else(|| failed("the ranks made no link"))
}

impl Arguments {
    fn job(&self, crew: &Crew) -> Result<Job> {
        let shape = self.shape.resolve()?;
        seat::check_count(crew, [&shape.context, &shape.generation].map(|side| side.topology.size()))?;
        if self.layer_us.is_some() && self.concurrency > 1 {
            return Err(invalid(
                "--layer-us streams one request at a time, so it cannot go with --concurrency",
            ));
        }
        for (flag, is_given) in [("--cuda-graph", self.cuda_graph), ("--busy", self.busy)] {
            if is_given && self.links.memory == Memory::Host {
                return Err(invalid(format!("{flag} cannot go with --memory host")));
            }
            if is_given {
                Device::gpu_count()?;
            }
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
            is_busy: self.busy,
            drill: None,
        };
        job.links.settings().and_then(|_| job.shape.bytes()).map(|_| job)
    }
}
