//! A benchmark's result. Scripts depend on the JSON keys.

use std::time::Duration;

use clap::ValueEnum;
use disagg_transceiver::Path;
use serde::Serialize;

use super::conductor::Measured;
use super::job::{Job, Workflow};
use crate::output::{figure, size, table, time};

#[derive(Serialize)]
pub struct Report {
    bytes: u64,
    /// What a request has put on the links, in both directions, with its control messages.
    wire_bytes: u64,
    /// Whether the data of every link was encrypted.
    encrypted: bool,
    p50_ms: f64,
    p99_ms: f64,
    gb_per_s: f64,
    limit_gb_per_s: f64,
    verified: bool,
    transport: String,
    pub lanes: String,
    memory: &'static str,
    path: Path,
    workflow: Workflow,
    requests: u32,
    concurrency: u32,
    /// The most that a rank's resident memory has grown over its idle, connected size.
    growth_bytes: Option<u64>,
    /// The median time that a streamed request has left after its last layer.
    #[serde(skip_serializing_if = "Option::is_none")]
    stream_tail_ms: Option<f64>,
    /// Between hosts: how far a rank's clock may have been from rank 0's.
    #[serde(skip_serializing_if = "Option::is_none")]
    clock_error_ms: Option<f64>,
}

impl Report {
    pub fn new(job: &Job, bytes: u64, measured: &Measured) -> Self {
        let p50_ms = percentile(&measured.latencies, 50);
        let ms_per_request = if job.concurrency == 1 {
            p50_ms
        } else {
            measured.wall_time.as_secs_f64() * 1e3 / f64::from(job.requests)
        };
        Self {
            bytes,
            wire_bytes: measured.wire_bytes / u64::from(job.requests.max(1)),
            encrypted: !measured.links.is_empty() && measured.links.iter().all(|link| link.encrypted),
            p50_ms,
            p99_ms: percentile(&measured.latencies, 99),
            gb_per_s: bytes as f64 / ms_per_request / 1e6,
            limit_gb_per_s: measured.limit_gb_per_s,
            verified: measured.wrong.is_none(),
            transport: measured.describe(|link| &link.transport),
            lanes: measured.describe(|link| &link.lanes),
            memory: if job.on_gpu { "gpu" } else { "host" },
            path: measured.path.unwrap_or(Path::Staged),
            workflow: job.workflow,
            requests: job.requests,
            concurrency: job.concurrency,
            growth_bytes: measured.growth,
            stream_tail_ms: job.streaming.map(|_| percentile(&measured.tails, 50)),
            clock_error_ms: measured.clock_error.map(|error| error.as_secs_f64() * 1e3),
        }
    }

    pub fn share(&self) -> f64 {
        self.gb_per_s / self.limit_gb_per_s
    }

    /// GB/s, limit, share, path and verified.
    pub fn cells(&self) -> [String; 5] {
        [
            figure(self.gb_per_s),
            figure(self.limit_gb_per_s),
            format!("{:.0}%", 100.0 * self.share()),
            self.path.to_string(),
            if self.verified { "yes" } else { "NO" }.into(),
        ]
    }

    pub fn to_text(&self, job: &Job) -> String {
        let Self { transport, lanes, memory, requests, concurrency, .. } = self;
        let lanes = if lanes.is_empty() { String::new() } else { format!(" on {lanes}") };
        let encrypted = if self.encrypted { ", encrypted" } else { "" };
        let workflow =
            self.workflow.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        let run = format!(
            "run          {transport}{lanes}{encrypted}, {memory} memory, {workflow}, {requests} requests, {concurrency} at a time"
        );
        let [rate, limit, share, path, verified] = self.cells();
        let row =
            [size(self.bytes), time(self.p50_ms), time(self.p99_ms), rate, limit, share, path, verified];
        let results = table(["size", "p50", "p99", "GB/s", "limit", "share", "path", "verified"], [row]);
        let streamed = self.stream_tail_ms.map_or(String::new(), |tail| {
            format!(
                "\n\nStreamed, {} remains after the last layer: {:.1}% of the p50 above.",
                time(tail),
                100.0 * tail / self.p50_ms
            )
        });
        let clocks = self
            .clock_error_ms
            .map_or(String::new(), |error| format!("\nclocks       matched to within {}", time(error)));
        format!("{}\n{run}{clocks}\n\n{results}{streamed}", job.shape.heading())
    }
}

/// By nearest rank, in milliseconds.
fn percentile(times: &[Duration], percent: usize) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_unstable();
    sorted
        .get((times.len() * percent).div_ceil(100).saturating_sub(1))
        .map_or(0.0, |time| time.as_secs_f64() * 1e3)
}
