//! One download, which ends with the whole file or with an error, and never hangs.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use disagg_core::{Error, Result, error};
use hf_hub::api::tokio::{ApiBuilder, ApiError, Progress};

use crate::Hub;

pub(crate) fn download(hub: &Hub, model: &str, name: &str) -> Result<PathBuf> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| error!(Unavailable, "{cause}"))?;
    let count = Arc::new(Count::default());
    let result = runtime.block_on(async {
        tokio::select! {
            path = fetch(hub, model, name, Counter(count.clone())) => path.map_err(explain),
            () = stall(hub, &count) => Err(error!(Unavailable, "the hub was silent for {:?}", hub.patience)),
        }
    });
    // A name lookup that hangs must not keep the caller.
    runtime.shutdown_background();
    let path = result?;

    // HTTP does not notice a cut in a body that came with no length.
    let [received, expected] = [&count.received, &count.expected].map(|bytes| bytes.load(Relaxed));
    if received != expected {
        let _ = fs::canonicalize(&path).and_then(fs::remove_file);
        let _ = fs::remove_file(&path);
        return Err(error!(Unavailable, "{received} bytes came, of {expected}"));
    }
    Ok(path)
}

async fn fetch(hub: &Hub, model: &str, name: &str, counter: Counter) -> Result<PathBuf, ApiError> {
    let builder = ApiBuilder::from_cache(hub.cache.clone());
    let api = builder.with_endpoint(hub.endpoint.clone()).with_token(hub.token.clone()).build()?;
    api.model(model.into()).download_with_progress(name, counter).await
}

/// Returns once no byte has come for as long as the hub may stay silent.
async fn stall(hub: &Hub, count: &Count) {
    loop {
        let before = count.received.load(Relaxed);
        tokio::time::sleep(hub.patience).await;
        if count.received.load(Relaxed) == before {
            return;
        }
    }
}

fn explain(cause: ApiError) -> Error {
    if let ApiError::RequestError(request) = &cause
        && let Some(status @ (401 | 403 | 404)) = request.status().map(u16::from)
    {
        return error!(
            Invalid,
            "status {status}; check the name, and set HF_TOKEN if it is gated or private"
        );
    }
    // Only the innermost error says what went wrong, such as a refused connection.
    let chain = std::iter::successors(Some(&cause as &dyn std::error::Error), |outer| outer.source());
    match chain.skip(2).last() {
        Some(root) => error!(Unavailable, "{cause}: {root}"),
        None => error!(Unavailable, "{cause}"),
    }
}

#[derive(Default)]
struct Count {
    expected: AtomicUsize,
    received: AtomicUsize,
}

#[derive(Clone)]
struct Counter(Arc<Count>);

impl Progress for Counter {
    async fn init(&mut self, size: usize, _name: &str) {
        self.0.expected.store(size, Relaxed);
    }

    async fn update(&mut self, size: usize) {
        self.0.received.fetch_add(size, Relaxed);
    }

    async fn finish(&mut self) {}
}
