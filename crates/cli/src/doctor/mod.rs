//! `disagg doctor`: what works on this host, and how to mend what does not.

mod cards;
mod peer;

use std::sync::Arc;

use clap::Args;
use disagg_transceiver::transport::Transport;
use disagg_transceiver::{Device, LinkInfo, Result};
use serde::Serialize;

use crate::{bench, failed, flags, links, output};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    links: links::Flags,
    /// Instead of this host, check the links to each rank of a prefill instance that runs at this address
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::endpoint, help_heading = "Links")]
    peer: Option<String>,
    /// Print one JSON object
    #[arg(long, help_heading = "Output")]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    gpus: Vec<Gpu>,
    /// Why there is none.
    gpu_problem: Option<String>,
    memory: &'static str,
    transports: Vec<Finding>,
    cards: Vec<cards::Finding>,
    /// Why a cache may not be pinned for the cards.
    locked_memory_problem: Option<String>,
}

#[derive(Serialize)]
struct Gpu {
    pci_address: Option<String>,
    free_bytes: u64,
}

#[derive(Serialize)]
struct Finding {
    name: String,
    works: bool,
    /// Its library and devices.
    found: Option<String>,
    /// What a verified request between two processes went over.
    link: Option<LinkInfo>,
    problem: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    // The libraries are loaded into this very process, and they log to its stdout.
    output::reserve_stdout()?;
    arguments.links.check(None)?;
    if let Some(endpoint) = &arguments.peer {
        return peer::examine(endpoint, &arguments.links, arguments.json);
    }
    let settings = arguments.links.settings()?;
    let on_gpu = arguments.links.on_gpu()?;
    let gpu =
        |device: Device| Ok(Gpu { pci_address: device.pci_address()?, free_bytes: device.free_bytes()? });
    let gpus =
        Device::gpu_count().and_then(|count| (0..count).map(Device::Cuda).map(gpu).collect::<Result<_>>());
    let transports = arguments.links.transports()?;
    let names = Vec::from_iter(transports.iter().map(|transport| transport.name()));
    let examine = |transport: &Arc<dyn Transport>| {
        let found = transport.probe(if on_gpu { Device::Cuda(0) } else { Device::Host });
        let link =
            found.clone().and_then(|_| bench::trial(&arguments.links.only(transport.name()), Vec::new()));
        Finding {
            name: transport.name().into(),
            works: link.is_ok(),
            found: found.ok(),
            problem: link.as_ref().err().map(ToString::to_string),
            link: link.ok(),
        }
    };
    let report = Report {
        gpu_problem: gpus.as_ref().err().map(ToString::to_string),
        gpus: gpus.unwrap_or_default(),
        memory: if on_gpu { "gpu" } else { "host" },
        transports: transports.iter().map(examine).collect(),
        cards: cards::examine(&arguments.links, &names),
        locked_memory_problem: cards::locked_memory_problem(),
    };
    if arguments.json { output::print_json(&report) } else { output::print(&report.to_text()) }?;
    // A rank does not start unless each transport that its settings name loads.
    let works = |finding: &Finding| finding.works;
    if !settings.transports.is_empty() && !report.transports.iter().all(works) {
        return Err(failed("a transport that was asked for does not work"));
    }
    if report.transports.iter().any(works) { Ok(()) } else { Err(failed("no transport works")) }
}

/// As in `direct, on rc_mlx5/mlx5_0:1`.
fn way(LinkInfo { path, lanes, .. }: &LinkInfo) -> String {
    if lanes.is_empty() { path.to_string() } else { format!("{path}, on {lanes}") }
}

/// A verdict, with each note on a line of its own.
fn row<'a>(name: &str, works: bool, notes: impl IntoIterator<Item = &'a Option<String>>) -> String {
    let start = format!("{name:7} {:8}", if works { "works" } else { "no" });
    let notes = Vec::from_iter(notes.into_iter().flatten().map(String::as_str));
    format!("{start}{}", notes.join(&format!("\n{:width$}", "", width = start.len())))
}

impl Report {
    fn to_text(&self) -> String {
        let gpu = |(ordinal, gpu): (usize, &Gpu)| {
            let address = gpu.pci_address.clone().unwrap_or_default();
            let free = output::size(gpu.free_bytes);
            format!("GPU {ordinal} at {address} has {free} free")
        };
        let mut lines: Vec<_> =
            self.gpus.iter().enumerate().map(gpu).chain(self.gpu_problem.clone()).collect();
        lines.push(format!("\nBetween two processes, with {} memory:", self.memory));
        for Finding { name, works, found, link, problem } in &self.transports {
            let fallback =
                link.as_ref().and_then(|link| Some(format!("fallback: {}", link.fallback.as_ref()?)));
            lines.push(row(name, *works, [&link.as_ref().map(way), problem, &fallback, found]));
        }
        if !self.cards.is_empty() {
            lines.push("\nThrough each RDMA card, and back to it:".into());
        }
        for cards::Finding { name, works, link, problem } in &self.cards {
            lines.push(row(name, *works, [&link.as_ref().map(way), problem]));
        }
        lines.extend(self.locked_memory_problem.as_ref().map(|problem| format!("\nwarning: {problem}")));
        lines.join("\n")
    }
}
