//! A benchmark's result. Scripts depend on the JSON keys.

use std::time::Duration;

use disagg_transceiver::Path;
use serde::Serialize;

use super::conductor::Measured;
use super::job::{Job, Workflow};
use super::values::Content;
use crate::output::{counted, figure, list, percent, size, time};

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
            percent(self.share()),
            self.path.to_string(),
            if self.verified { "yes" } else { "NO" }.into(),
        ]
    }

    /// What was run, and then each figure with its meaning.
    pub fn to_text(&self, job: &Job) -> String {
        let Self { transport, lanes, memory, .. } = self;
        let lanes = if lanes.is_empty() { String::new() } else { format!(" on {lanes}") };
        let encrypted = if self.encrypted { ", encrypted" } else { "" };
        let mut heading = job.shape.heading();
        heading.push([
            "transport".into(),
            format!("{transport}{lanes}{encrypted}, with the caches in {memory} memory"),
        ]);
        if let Some(cap) = job.links.settings().ok().and_then(|settings| settings.max_mbit_per_s) {
            heading.push(["cap".into(), format!("{cap} Mbit/s for each prefill rank, by max_mbit_per_s")]);
        }
        heading.push(run_row(job));
        format!("{}\n\n{}", list(heading), list(self.figures(job.content)))
    }

    fn figures(&self, content: Content) -> Vec<[String; 3]> {
        let row = |name: &str, value: String, meaning: &str| [name.into(), value, meaning.into()];
        let [rate, limit, share, path, verified] = self.cells();
        let rate_means = if self.concurrency == 1 {
            "the size over the median time"
        } else {
            "all requests' bytes over their time"
        };
        let share_means = if self.share() > 1.0 {
            "the rate as a share of the limit, which compression or chance can pass"
        } else {
            "the rate as a share of the limit"
        };
        let mut rows = vec![
            row("size", size(self.bytes), "the KV cache that one request moves"),
            row("median", time(self.p50_ms), "from the decode side's call until all has arrived"),
            row("p99", time(self.p99_ms), "99% of the requests took no longer"),
            row("rate", format!("{rate} GB/s"), rate_means),
            row("limit", format!("{limit} GB/s"), "as many bytes in one plain, contiguous copy on this link"),
            row("share", share, share_means),
            row("path", path, explain(self.path)),
            row("verified", verified, "whether every byte that arrived was right"),
        ];
        if self.transport == "tcp" {
            let meaning = match content {
                Content::Random => "what crossed the link; to see compression, pass --content normal",
                Content::Normal => "what crossed the link, after any compression",
            };
            rows.push(row("sent", size(self.wire_bytes), meaning));
        }
        if let Some(tail) = self.stream_tail_ms {
            let meaning =
                format!("what remains after the last layer: {} of the median", percent(tail / self.p50_ms));
            rows.push(row("streamed", time(tail), &meaning));
        }
        if let Some(error) = self.clock_error_ms {
            rows.push(row(
                "clocks",
                time(error),
                "how far the hosts' clocks, and so these times, may be off",
            ));
        }
        rows
    }
}

pub fn run_row(job: &Job) -> [String; 2] {
    let order = match job.workflow {
        Workflow::ContextFirst => "prefill is called first",
        Workflow::GenerationFirst => "both sides are called at once",
        Workflow::Sync => "prefill is called first, and decode blocks",
    };
    ["run".into(), format!("{}, {} at a time; {order}", counted(job.requests, "request"), job.concurrency)]
}

fn explain(path: Path) -> &'static str {
    match path {
        Path::Mapped => "prefill copies straight into decode's pages",
        Path::Direct => "the transport writes from page to page",
        Path::Staged => "packed into chunks, sent, and unpacked",
        Path::HostStaged => "packed into chunks, which pass through host memory",
        _ => "the pairs of ranks took different paths",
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
