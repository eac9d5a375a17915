//! Keeps a link's set-up off the runtime's threads.

use disagg_core::{Result, error};

/// Runs `work` on a thread that may block. Opening a device, or mapping, pinning or registering memory, takes long
/// enough to stall other links.
///
/// # Errors
/// That of `work`, or that the transceiver has shut down.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|cause| error!(Shutdown, "making a link was interrupted: {cause}"))?
}
