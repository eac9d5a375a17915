//! `disagg bench`: one process per rank moves requests through the public API, and every byte is checked.
//!
//! The [supervisors] start the [ranks](rank), which also measure the link's [limit] and run the
//! [fault tests](fault_test). The first supervisor also runs the [conductor], a thread that takes part in every step
//! of the ranks and collects their timings. It then prints the [report], or that of a [sweep].

mod all_ranks;
mod clock;
mod conductor;
mod content;
mod fault_test;
mod group;
mod growth;
mod job;
mod launcher;
mod limit;
mod listen_address;
mod model;
mod prefill;
mod processes;
mod rank;
mod rank_placement;
mod report;
mod supervisors;
mod sweep;
mod token_listener;
mod values;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, value_parser};
use disagg_transceiver::{Device, LinkInfo, Result};

pub use rank::{RankArguments, run_rank};

use crate::links::{self, Memory};
use crate::{conclude, failed, invalid, output, shape};
use conductor::Progress;
use job::{Job, Streaming, Workflow};
use report::Report;
use supervisors::Supervisors;
use values::Content;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shape: shape::Flags,
    #[command(flatten)]
    links: links::Flags,
    /// Which side is called first, and whether the generation side blocks
    #[arg(long, value_enum, default_value = "context-first")]
    workflow: Workflow,
    /// What the cache holds
    #[arg(long, value_enum, default_value_t)]
    content: Content,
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
    let supervisors = match &arguments.rendezvous {
        Some(address) => Supervisors::meet(address, &arguments.links, verbose),
        None => Ok(Supervisors::alone(verbose)),
    };
    match supervisors {
        Ok(mut supervisors) => {
            let result = run_with(&mut supervisors, arguments);
            supervisors.finish(result)
        }
        Err(error) => conclude(Err(error)).into(),
    }
}

fn run_with(supervisors: &mut Supervisors, arguments: &Arguments) -> Result<()> {
    let job = supervisors.agree(arguments.job(supervisors))?;
    check_same(supervisors, &job, arguments.sweep)?;
    let placements = rank_placement::assign(supervisors, &job)?;
    if arguments.sweep {
        return sweep::run(supervisors, &placements, &job, arguments.json);
    }
    let progress = if supervisors.leads() { Progress::new(&job) } else { Progress::silent() };
    let measured = processes::supervise(supervisors, &placements, &job, &progress)?;
    drop(progress);
    if supervisors.leads() {
        let report = Report::new(&job, job.shape.bytes()?, &measured);
        if arguments.json { output::print_json(&report) } else { output::print(&report.to_text(&job)) }?;
    }
    measured.verdict()
}

/// Settings may differ from host to host, but not the steps.
fn check_same(supervisors: &mut Supervisors, job: &Job, sweep: bool) -> Result<()> {
    let Job { shape, links, on_gpu, workflow, content, requests, concurrency, streaming, is_busy, .. } = job;
    let steps = (
        shape,
        &links.transport,
        on_gpu,
        workflow,
        content,
        requests,
        concurrency,
        streaming,
        is_busy,
        sweep,
    );
    let ours = serde_json::to_string(&steps).map_err(failed)?;
    let is_same = supervisors.group.share(supervisors.leads().then(|| ours.clone()))? == ours;
    let verdict = if is_same {
        Ok(())
    } else {
        Err(invalid("it has other flags than rank 0, or only one of them has a GPU"))
    };
    supervisors.agree(verdict)
}

/// Moves one small request between two processes, quietly, and gives the link that it took. They get `variables`.
pub fn trial(links: &links::Flags, variables: Vec<(String, String)>, verbose: bool) -> Result<LinkInfo> {
    let job = Job {
        shape: shape::Shape::small()?,
        links: links.clone(),
        on_gpu: links.on_gpu()?,
        workflow: Workflow::ContextFirst,
        content: Content::Random,
        requests: 0,
        concurrency: 1,
        streaming: None,
        is_busy: false,
        fault_test: None,
        variables,
    };
    let mut supervisors = Supervisors::alone(verbose);
    let placements = rank_placement::assign(&mut supervisors, &job)?;
    let measured = processes::supervise(&mut supervisors, &placements, &job, &Progress::silent())?;
    measured.verdict()?;
    measured.links.into_iter().next().ok_or_else(|| failed("the ranks made no link"))
}

impl Arguments {
    fn job(&self, supervisors: &Supervisors) -> Result<Job> {
        let shape = self.shape.resolve()?;
        rank_placement::check_count(
            supervisors,
            [&shape.context, &shape.generation].map(|side| side.topology.size()),
        )?;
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
            content: self.content,
            requests: self.requests,
            concurrency: self.concurrency.min(self.requests),
            streaming: self.layer_us.map(|micros| Streaming {
                layer_time: Duration::from_micros(micros),
                graph: self.cuda_graph,
            }),
            is_busy: self.busy,
            fault_test: None,
            variables: Vec::new(),
        };
        // Refuse bad settings and impossible shapes before any rank starts.
        job.links.settings()?;
        job.shape.bytes()?;
        Ok(job)
    }
}
