//! What a rank tells the `metrics` facade and the log. `docs/monitoring.md` lists the names.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use disagg_core::request::RequestParams;
use disagg_core::session::{Awaited, Direction, Pairing, Path, Status};
use disagg_core::{Census, Error};
use disagg_transport::pipeline::Stage;
use metrics::{Counter, Histogram, SharedString, counter, gauge, histogram};
use parking_lot::Mutex;
use tracing::Span;

/// Warnings may quote a peer, so no more different ones of a kind than this are logged in a minute.
const MAX_WARNINGS: usize = 256;
const MINUTE: Duration = Duration::from_secs(60);

/// One rank's. Its address is the `rank` label, since a process may hold several.
pub(crate) struct Meters {
    rank: SharedString,
    fallbacks: AtomicU64,
    slow_links: Warnings,
    broken_links: Warnings,
    refusals: Warnings,
    stale_secrets: Warnings,
}

/// Logs each reason once.
struct Warnings(Mutex<Logged>);

struct Logged {
    reasons: HashSet<String>,
    /// When they were last forgotten.
    since: Instant,
}

/// One connection's, looked up once since every chunk reports.
pub(super) struct PeerMeters {
    bytes: Vec<(Path, Counter)>,
    producer: Histogram,
    grant: Histogram,
    credit: Histogram,
    gather: Histogram,
    wire: Histogram,
    scatter: Histogram,
}

/// One session's span and clock.
pub(crate) struct Trace {
    span: Span,
    direction: Direction,
    /// Taken when the outcome is counted.
    start: Option<Instant>,
}

impl Trace {
    pub fn begin(direction: Direction, params: &RequestParams) -> Self {
        let id = params.id().ok().map(|id| id.0);
        let attempt = params.attempt;
        let span = tracing::info_span!("request", id, attempt, direction = label(direction));
        Self { span, direction, start: Some(Instant::now()) }
    }
}

impl Meters {
    pub(super) fn new(endpoint: &str) -> Self {
        let meters = Self {
            rank: SharedString::from_shared(endpoint.into()),
            fallbacks: 0.into(),
            slow_links: Warnings::new(),
            broken_links: Warnings::new(),
            refusals: Warnings::new(),
            stale_secrets: Warnings::new(),
        };
        counter!("disagg_expired_leases_total", "rank" => meters.rank.clone()).absolute(0);
        meters.census(Census::default());
        meters
    }

    pub(super) fn peer(&self, pairing: &Pairing) -> PeerMeters {
        let rank = &self.rank;
        let peer = &pairing.endpoint;
        let direction = label(pairing.direction);
        let bytes = pairing.link.iter().flat_map(|link| {
            link.direct.into_iter().chain([link.staged]).map(|path| {
                let bytes = counter!("disagg_bytes_total", "rank" => rank.clone(), "peer" => peer.clone(),
                    "direction" => direction, "transport" => link.transport.clone(), "path" => path.to_string());
                (path, bytes)
            })
        });
        // Each stage belongs to one end of a link, and the other end has no series for it.
        let stage = |stage: &'static str, end: Direction| {
            if end == pairing.direction {
                histogram!("disagg_stage_seconds", "rank" => rank.clone(), "peer" => peer.clone(), "stage" => stage)
            } else {
                Histogram::noop()
            }
        };
        PeerMeters {
            bytes: bytes.collect(),
            producer: stage("producer", Direction::Send),
            grant: stage("grant", Direction::Send),
            credit: stage("credit", Direction::Send),
            gather: stage("gather", Direction::Send),
            wire: stage("wire", Direction::Send),
            scatter: stage("scatter", Direction::Receive),
        }
    }

    pub(super) fn report(&self, trace: &mut Trace, status: &Status) {
        let Status { state, released, bytes, error, .. } = status;
        tracing::debug!(parent: &trace.span, ?state, released, bytes, error = error.as_ref().map(tracing::field::display));
        if !state.is_final() {
            return;
        }
        let Some(start) = trace.start.take() else { return };
        let rank = ("rank", self.rank.clone());
        let direction = ("direction", label(trace.direction).into());
        match error {
            None => histogram!("disagg_request_seconds", &[rank, direction]).record(start.elapsed()),
            Some(error) => counter!("disagg_failures_total", &[rank, direction, cause(error)]).increment(1),
        }
    }

    pub(super) fn census(&self, census: Census) {
        for (name, count) in [
            ("disagg_open_sessions", census.sending + census.receiving),
            ("disagg_pinned_pages", census.pinned_pages),
            ("disagg_quarantined_pages", census.quarantined_pages),
        ] {
            gauge!(name, "rank" => self.rank.clone()).set(count as f64);
        }
    }

    pub(super) fn wire_bytes(&self) -> Counter {
        counter!("disagg_wire_bytes_total", "rank" => self.rank.clone())
    }

    pub(super) fn lease_expired(&self) {
        counter!("disagg_expired_leases_total", "rank" => self.rank.clone()).increment(1);
    }

    pub(super) fn fallback(&self, peer: &str, transport: &str, reason: &str) {
        self.fallbacks.fetch_add(1, Ordering::Relaxed);
        counter!("disagg_fallbacks_total", "rank" => self.rank.clone(), "transport" => transport.to_owned())
            .increment(1);
        self.slow_links.once(format_args!("the link to {peer} is a fallback"), reason);
    }

    pub(super) fn broken_link(&self, peer: &str, transport: &str, reason: &Error) {
        counter!("disagg_broken_links_total", "rank" => self.rank.clone(), "transport" => transport.to_owned())
            .increment(1);
        self.broken_links
            .once(format_args!("the {transport} link to {peer} has broken"), &reason.to_string());
    }

    pub(super) fn stale_secrets(&self, error: &Error) {
        self.stale_secrets
            .once(format_args!("the secrets that were last read stay in force"), &error.to_string());
    }

    pub fn fallbacks(&self) -> u64 {
        self.fallbacks.load(Ordering::Relaxed)
    }

    pub(super) fn turned_away(&self, from: impl std::fmt::Display, error: &Error) {
        counter!("disagg_refused_connections_total", &[("rank", self.rank.clone()), cause(error)])
            .increment(1);
        self.refusals.once(format_args!("closed a connection from {from}"), &error.to_string());
    }
}

impl Warnings {
    fn new() -> Self {
        Self(Mutex::new(Logged { reasons: HashSet::new(), since: Instant::now() }))
    }

    /// Reasons that differ only in their numbers are one.
    fn once(&self, what: std::fmt::Arguments, reason: &str) {
        let Logged { reasons, since } = &mut *self.0.lock();
        if reasons.len() == MAX_WARNINGS && since.elapsed() > MINUTE {
            reasons.clear();
            *since = Instant::now();
        }
        if reasons.len() < MAX_WARNINGS && reasons.insert(reason.replace(char::is_numeric, "")) {
            tracing::warn!("{what}: {reason}");
        }
    }
}

impl PeerMeters {
    pub fn moved(&self, bytes: u64, path: Path) {
        if let Some((_, counter)) = self.bytes.iter().find(|(own, _)| *own == path) {
            counter.increment(bytes);
        }
    }

    pub fn waited(&self, awaited: Awaited, time: Duration) {
        match awaited {
            Awaited::Producer => self.producer.record(time),
            Awaited::Grant => self.grant.record(time),
            _ => {}
        }
    }

    pub fn spent(&self, stage: Stage, time: Duration) {
        match stage {
            Stage::Credit => self.credit.record(time),
            Stage::Gather => self.gather.record(time),
            Stage::Wire => self.wire.record(time),
            Stage::Scatter => self.scatter.record(time),
        }
    }
}

fn label(direction: Direction) -> &'static str {
    if direction == Direction::Send { "send" } else { "receive" }
}

fn cause(error: &Error) -> (&'static str, SharedString) {
    ("cause", error.kind().to_string().into())
}
