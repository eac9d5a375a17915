//! `disagg doctor`: what works on this host, and how to mend what does not.

use std::sync::Arc;

use clap::Args;
use disagg_transceiver::transport::{self, Transport};
use disagg_transceiver::{Device, LinkInfo, Result};
use serde::Serialize;

use crate::{bench, failed, links, output};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    links: links::Flags,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    gpus: Vec<Gpu>,
    /// Why there is none.
    gpu_problem: Option<String>,
    memory: &'static str,
    transports: Vec<Finding>,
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

pub fn run(arguments: &Arguments, verbose: bool) -> Result<()> {
    let settings = arguments.links.settings()?;
    let on_gpu = arguments.links.on_gpu()?;
    let gpu =
        |device: Device| Ok(Gpu { pci_address: device.pci_address()?, free_bytes: device.free_bytes()? });
    let gpus =
        Device::gpu_count().and_then(|count| (0..count).map(Device::Cuda).map(gpu).collect::<Result<_>>());
    let mut transports = transport::built_in(&settings);
    transports.retain(|transport| ["auto", transport.name()].contains(&arguments.links.transport.as_str()));
    let examine = |transport: &Arc<dyn Transport>| {
        let found = transport.probe(if on_gpu { Device::Cuda(0) } else { Device::Host });
        let link = found.clone().and_then(|_| bench::trial(&arguments.links.only(transport.name()), verbose));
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
    };
    if arguments.json { output::print_json(&report) } else { output::print(&report.to_text()) }?;
    let any_works = report.transports.iter().any(|finding| finding.works);
    if any_works { Ok(()) } else { Err(failed("no transport that was asked for works")) }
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
            let way = link.as_ref().map(|LinkInfo { path, lanes, .. }| {
                if lanes.is_empty() { path.to_string() } else { format!("{path}, on {lanes}") }
            });
            let fallback =
                link.as_ref().and_then(|link| Some(format!("fallback: {}", link.fallback.as_ref()?)));
            let notes: Vec<_> =
                [&way, problem, &fallback, found].into_iter().flatten().map(String::as_str).collect();
            let verdict = if *works { "works" } else { "no" };
            lines.push(format!("{name:8}{verdict:8}{}", notes.join(&format!("\n{:16}", ""))));
        }
        lines.join("\n")
    }
}
