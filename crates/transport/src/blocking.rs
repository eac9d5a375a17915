//! Keeps what may block off the runtime's threads: a link's set-up, and its end.
//!
//! Each job has a thread of its own, which the transceiver joins at shutdown. tokio's pool would panic if it could
//! not start one, or queue the job behind one that is stuck.

use disagg_core::{Result, error};
use disagg_memory::{Region, process};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// Runs `work` on a thread that may block. Opening a device, or mapping, pinning or registering memory, takes long
/// enough to stall other links.
///
/// # Errors
/// If `work` fails or panics, or no thread can be started.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, result) = oneshot::channel();
    beside_runtime("disagg-link", move || _ = done.send(work()))?;
    result.await.map_err(|_| error!(Device, "the thread that was making a link panicked"))?
}

/// Drops `value` on a thread that may block, or here if none can be started. Closing an endpoint, or unmapping
/// memory, can wait for a device.
pub fn drop_aside(value: impl Send + 'static) {
    let _ = beside_runtime("disagg-free", || drop(value));
}

/// The same memory, which will be [dropped aside](drop_aside): a GPU's driver may make its freeing wait for kernels.
///
/// # Errors
/// If the GPU has failed.
#[allow(unsafe_code)]
pub fn freed_aside(region: Region) -> Result<Region> {
    struct Owner(Option<Region>);
    impl Drop for Owner {
        fn drop(&mut self) {
            drop_aside(self.0.take());
        }
    }
    if !region.device().is_gpu() {
        return Ok(region);
    }
    // SAFETY: the owner keeps this very memory, and no Rust reference to a region's bytes is ever made.
    unsafe { Region::from_raw(region.device(), region.as_ptr(), region.len(), Owner(Some(region))) }
}

/// Runs `work` on a new thread, from which it can reach the caller's runtime, if there is one.
fn beside_runtime(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let runtime = Handle::try_current().ok();
    process::spawn(name, move || {
        let _runtime = runtime.as_ref().map(Handle::enter);
        work();
    })
}
