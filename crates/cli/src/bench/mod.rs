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
mod library_log;
mod limit;
mod listen_address;
mod model;
mod prefill;
mod processes;
mod progress;
mod rank;
mod rank_placement;
mod report;
mod supervisors;
mod sweep;
mod token_listener;
mod values;

use std::time::Duration;

use clap::Args;
use disagg_transceiver::{Device, LinkInfo, Result};

pub use rank::{RankArguments, run_rank};

use crate::flags::{self, count_within};
use crate::links::{self, Memory};
use crate::{conclude, failed, invalid, output, shape};
use job::{Job, Streaming, Workflow};
use progress::Progress;
use report::Report;
use supervisors::Supervisors;
use values::Content;

const RUN: &str = "The run";
const BESIDE: &str = "Beside a running model";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shape: shape::Flags,
    #[command(flatten)]
    links: links::Flags,
    /// How many requests are timed, after one that warms up
    #[arg(long, value_name = "COUNT", default_value = "10", value_parser = count_within(1..=10_000_000), help_heading = RUN)]
    requests: u32,
    /// How many requests run at once
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = count_within(1..=8192), help_heading = RUN)]
    concurrency: u32,
    /// The order in which the two sides are called
    #[arg(long, value_enum, ignore_case = true, default_value = "context-first", help_heading = RUN)]
    workflow: Workflow,
    /// What the cache holds
    #[arg(long, value_enum, ignore_case = true, default_value_t, help_heading = RUN)]
    content: Content,
    /// Compare all transports in one table, and on each also cancel a request and kill a rank
    #[arg(long, conflicts_with = "layer_us", help_heading = RUN)]
    sweep: bool,
    /// Run across hosts, as one of the ranks that torchrun, mpirun or srun has started
    ///
    /// The prefill ranks come first. All meet at this address, which is a free port on rank 0's host.
    #[arg(long, value_name = "HOST:PORT", help_heading = RUN)]
    rendezvous: Option<String>,
    /// Also send each request layer by layer while prefill runs, each layer taking this long
    ///
    /// It is in microseconds, or has a unit as in 2ms. The report says how much time remains after the last layer.
    #[arg(long, value_name = "TIME", value_parser = flags::layer_time, help_heading = BESIDE)]
    layer_us: Option<Duration>,
    /// Replay those layers as one CUDA graph, instead of recording an event after each
    #[arg(long, requires = "layer_us", help_heading = BESIDE)]
    cuda_graph: bool,
    /// Keep each prefill rank's GPU full of a model's kernels, of 1.4 ms each, while the requests move
    #[arg(long, conflicts_with = "layer_us", help_heading = BESIDE)]
    busy: bool,
    /// Print one JSON object
    #[arg(long, help_heading = "Output")]
    json: bool,
}

pub fn run(arguments: &Arguments) -> u8 {
    let supervisors = match &arguments.rendezvous {
        Some(address) => Supervisors::meet(address, &arguments.links),
        None => Ok(Supervisors::alone()),
    };
    match supervisors {
        Ok(mut supervisors) => {
            let result = run_with(&mut supervisors, arguments);
            supervisors.finish(result)
        }
        Err(error) => conclude(Err(error)),
    }
}

fn run_with(supervisors: &mut Supervisors, arguments: &Arguments) -> Result<()> {
    let job = supervisors.agree(arguments.job(supervisors))?;
    check_same(supervisors, &job, arguments.sweep)?;
    let placements = rank_placement::assign(supervisors, &job)?;
    if arguments.sweep {
        return sweep::run(supervisors, &placements, &job, arguments.json);
    }
    let progress = if supervisors.leads() { Progress::new(&job, "requests") } else { Progress::silent() };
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
pub fn trial(links: &links::Flags, variables: Vec<(String, String)>) -> Result<LinkInfo> {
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
    let mut supervisors = Supervisors::alone();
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
            streaming: self.layer_us.map(|layer_time| Streaming { layer_time, graph: self.cuda_graph }),
            is_busy: self.busy,
            fault_test: None,
            variables: Vec::new(),
        };
        // Refuse bad settings and impossible shapes before any rank starts.
        job.links.check(supervisors.launch.is_some().then_some(supervisors.listen_address.bind))?;
        job.shape.bytes()?;
        Ok(job)
    }
}
