//! Bounds the extra workers of a process. Where processors do the copying, a link is faster with several, but each
//! takes a dozen descriptors.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::LinkSetup;

/// Under the common limit of 1,024, one link gets eight workers, and 63 more links fit beside it.
const DESCRIPTORS_PER_EXTRA_WORKER: u64 = 128;
const MAX_EXTRA_WORKERS: u64 = 64;

static EXTRA_WORKERS: LazyLock<Semaphore> = LazyLock::new(|| {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Semaphore::new((descriptors / DESCRIPTORS_PER_EXTRA_WORKER).min(MAX_EXTRA_WORKERS) as usize)
});

/// A link's right to some workers, until it is dropped.
#[derive(Default)]
pub struct WorkerShare(Vec<SemaphorePermit<'static>>);

impl WorkerShare {
    /// One for each stream of the link, or as many as the process can spare.
    pub fn take(setup: &LinkSetup) -> Self {
        let wanted = if setup.is_narrow { 1 } else { setup.ring.streams };
        Self((1..wanted).map_while(|_| EXTRA_WORKERS.try_acquire().ok()).collect())
    }

    /// How many workers the link may have. That is at least one.
    pub fn count(&self) -> usize {
        1 + self.0.len()
    }

    /// Gives back those beyond `count`.
    pub fn keep(&mut self, count: usize) {
        self.0.truncate(count.saturating_sub(1));
    }
}
