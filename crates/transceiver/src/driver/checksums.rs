//! Computes a slice's checksums on a thread that may block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use disagg_core::session::ChecksumJob;
use disagg_memory::process::no_thread;
use disagg_transport::pipeline::Resources;

use super::Driver;

impl Driver {
    pub(super) async fn checksum(self: Arc<Self>, job: ChecksumJob) {
        let _turn = self.checksum_threads.acquire().await;
        let job = Arc::new(job);
        let driver = self.clone();
        let asked = job.clone();
        let work = move || {
            let Resources { pools, engine, .. } = &driver.resources;
            let sums = engine.checksums(pools, &asked.pages, &asked.halt);
            driver.step(|node| node.on_checksummed(&asked, sums));
        };
        // The pool spares a request the start of a thread, but panics if it has none and cannot start one.
        match catch_unwind(AssertUnwindSafe(|| tokio::task::spawn_blocking(work))) {
            Ok(working) => _ = working.await,
            Err(_) => self.step(|node| node.on_checksummed(&job, Err(no_thread("the system refused")))),
        }
    }
}
