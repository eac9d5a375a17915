//! The threads that a transceiver owns.

use std::time::Duration;

use disagg_core::error;

/// A tokio runtime that may be dropped anywhere, also inside the engine's own.
pub(crate) struct Runtime(tokio::runtime::Handle, Option<tokio::runtime::Runtime>);

impl Runtime {
    pub fn new(name: &str, threads: u32) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads as usize)
            .thread_name(name)
            .thread_keep_alive(Duration::from_secs(1))
            .enable_all()
            .build()?;
        Ok(Self(runtime.handle().clone(), Some(runtime)))
    }

    pub fn handle(&self) -> tokio::runtime::Handle {
        self.0.clone()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

pub(crate) fn no_thread(cause: std::io::Error) -> disagg_core::Error {
    error!(Device, "cannot start a thread: {cause}")
}
