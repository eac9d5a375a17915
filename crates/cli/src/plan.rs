//! `disagg plan`: who sends what to whom.

use std::collections::BTreeMap;

use clap::Args;
use disagg_transceiver::Result;
use serde::Serialize;

use crate::{invalid, output, shape};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    shape: shape::Flags,
    /// The rate of each rank's link, in 10^9 bytes a second; 50 is 400 Gbit/s
    #[arg(long, default_value_t = 50.0)]
    link_gb_per_s: f64,
    /// Print one JSON object
    #[arg(long)]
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
    if !(rate.is_normal() && rate > 0.0) {
        return Err(invalid(format!("--link-gb-per-s must be above 0, not {rate}")));
    }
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
        "{}\n\n{}\n\n{} in all; the model caches {} a token.\n{} if each rank has a link of {rate} GB/s.",
        shape.heading(),
        output::table(["ctx", "gen", "size", "fragments", "mean fragment"], report.pairs.iter().map(row)),
        output::size(report.bytes),
        output::size(report.bytes_per_token),
        output::time(report.time_ms),
    ))
}
