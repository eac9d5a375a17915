//! Shows how far a run has come: as a bar on a terminal, and elsewhere only in the log.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::job::Job;

#[derive(Clone)]
pub struct Progress(Option<ProgressBar>);

impl Progress {
    /// `title` says which of several runs this is.
    pub fn new(job: &Job, title: &str) -> Self {
        let requests = 1 + u64::from(job.requests) * if job.streaming.is_some() { 2 } else { 1 };
        let style = ProgressStyle::with_template("{spinner} {bar:30} {pos}/{len} {prefix}: {msg}");
        let bar =
            ProgressBar::new(requests).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self(Some(bar.with_prefix(title.to_owned()).with_finish(ProgressFinish::AndClear)))
    }

    pub fn silent() -> Self {
        Self(None)
    }

    pub fn phase(&self, phase: &str) {
        let Some(bar) = &self.0 else { return };
        if bar.is_hidden() && bar.message() != phase {
            tracing::info!("{}: {phase}", bar.prefix());
        }
        bar.set_message(phase.to_owned());
    }

    pub fn count(&self, requests: u64) {
        if let Some(bar) = &self.0 {
            bar.inc(requests);
        }
    }
}
