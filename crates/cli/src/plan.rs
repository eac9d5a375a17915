//! `disagg plan`: who sends what to whom.

use std::collections::BTreeMap;

use clap::Args;
use disagg_transceiver::Result;
use serde::Serialize;

use crate::{flags, output, shape};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shape: shape::Flags,
    /// The rate of each rank's link, in GB/s or with a unit, as in 400Gbit/s
    #[arg(long, value_name = "RATE", default_value = "50", value_parser = flags::gb_per_s, help_heading = "Links")]
    link_gb_per_s: f64,
    /// Print one JSON object
    #[arg(long, help_heading = "Output")]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    bytes: u64,
    bytes_per_token: u64,
    link_gb_per_s: f64,
    /// The time of the rank that sends or receives the most.
    time_ms: f64,
    pairs: Vec<Pair>,
}

#[derive(Serialize)]
struct Pair {
    ctx: u32,
    #[serde(rename = "gen")]
    generation: u32,
    bytes: u64,
    fragments: u64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let shape = arguments.shape.resolve()?;
    let rate = arguments.link_gb_per_s;
    let pairs = shape.traffic()?.into_iter();
    let pairs: Vec<_> = pairs
        .map(|pair| Pair {
            ctx: pair.context,
            generation: pair.generation,
            bytes: pair.bytes,
            fragments: pair.fragments,
        })
        .collect();
    let mut load = BTreeMap::<_, u64>::new();
    for pair in &pairs {
        *load.entry(("ctx", pair.ctx)).or_default() += pair.bytes;
        *load.entry(("gen", pair.generation)).or_default() += pair.bytes;
    }
    let report = Report {
        bytes: pairs.iter().map(|pair| pair.bytes).sum(),
        bytes_per_token: shape.model.bytes_per_token(),
        link_gb_per_s: rate,
        time_ms: load.into_values().max().unwrap_or(0) as f64 / rate / 1e6,
        pairs,
    };
    if arguments.json {
        return output::print_json(&report);
    }
    let row = |pair: &Pair| {
        let mean = pair.bytes / pair.fragments.max(1);
        [
            pair.ctx.to_string(),
            pair.generation.to_string(),
            output::size(pair.bytes),
            pair.fragments.to_string(),
            output::size(mean),
        ]
    };
    output::print(&format!(
        "{}\n\n{}\n\nA fragment is a run of bytes that is contiguous on both sides.\n\
         One request moves {} in all; the model caches {} a token.\n\
         That takes at least {} if each rank has a link of {} GB/s.",
        output::list(shape.heading()),
        output::table(
            ["prefill rank", "decode rank", "size", "fragments", "mean fragment"],
            report.pairs.iter().map(row)
        ),
        output::size(report.bytes),
        output::size(report.bytes_per_token),
        output::time(report.time_ms),
        output::figure(rate),
    ))
}
