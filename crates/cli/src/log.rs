//! The log of the command and of the Python package. `DISAGG_LOG` says how much of it is written.

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

/// Python starts the log on import, before the command has read `--verbose`.
static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

/// Writes each event to `writer` as one line: its time, its level, and the rest. Only the first call counts.
pub fn start(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let asked = std::env::var("DISAGG_LOG").unwrap_or_default();
    let level = parse_level(&asked);
    let (filter, handle) = reload::Layer::new(level.unwrap_or(LevelFilter::WARN));
    // Reporting a failed write would panic on a closed pipe.
    let lines = fmt::layer().with_writer(writer).with_ansi(false).log_internal_errors(false);
    if Registry::default().with(filter).with(lines).try_init().is_ok() {
        LEVEL.get_or_init(|| handle);
    }
    if level.is_none() {
        tracing::warn!("DISAGG_LOG is {asked:?}, and is ignored; use off, error, warn, info, debug or trace");
    }
}

pub(crate) fn be_verbose() {
    if let Some(level) = LEVEL.get() {
        let _ = level.modify(|level| *level = LevelFilter::DEBUG.max(*level));
    }
}

pub(crate) fn is_verbose() -> bool {
    LevelFilter::current() >= LevelFilter::DEBUG
}

/// Drops what `work` logs on this thread.
pub(crate) fn silently<T>(work: impl FnOnce() -> T) -> T {
    tracing::subscriber::with_default(Registry::default().with(LevelFilter::OFF), work)
}

fn parse_level(text: &str) -> Option<LevelFilter> {
    match text.trim().to_ascii_lowercase().as_str() {
        "" | "warning" => Some(LevelFilter::WARN),
        name => name.parse().ok(),
    }
}
