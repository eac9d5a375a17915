//! Drives a library that does nothing unless it is polled, without keeping an idle rank awake.

use std::future::pending;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use disagg_core::{Result, error};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

/// When a library wants its next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// At once: this one found work.
    Again,
    /// As soon as other threads have had their turn: this one found none, but nothing will announce it.
    Spin,
    /// When its descriptor is readable, when it is [woken](Progress::wake), or after this long.
    Sleep(Option<Duration>),
    /// Never. The step is dropped, with all that it owns.
    Stop,
}

/// A handle on a task that steps a library. The task runs until a step says [`Next::Stop`], or its runtime ends.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Notify>);

impl Progress {
    /// Starts the task on the current runtime. `events` is the descriptor that the library makes readable.
    ///
    /// # Errors
    /// If the descriptor cannot be watched.
    pub fn start(
        &self,
        events: Option<BorrowedFd>,
        mut step: impl FnMut() -> Next + Send + 'static,
    ) -> Result<()> {
        let watch = |events: BorrowedFd| {
            // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
            Ok(unsafe { AsyncFd::register_with_interest(events.try_clone_to_owned()?, Interest::READABLE) }?)
        };
        let events: std::io::Result<_> = events.map(watch).transpose();
        let events = events.map_err(|cause| error!(Device, "cannot watch a library's events: {cause}"))?;
        let woken = self.0.clone();
        tokio::spawn(async move {
            loop {
                match step() {
                    Next::Again => tokio::task::yield_now().await,
                    Next::Spin => {
                        std::thread::yield_now();
                        tokio::task::yield_now().await;
                    }
                    Next::Sleep(limit) => sleep(&woken, events.as_ref(), limit).await,
                    Next::Stop => return,
                }
            }
        });
        Ok(())
    }

    /// Has it step soon. A wake-up that comes during a step is not lost.
    pub fn wake(&self) {
        self.0.notify_one();
    }
}

async fn sleep(woken: &Notify, events: Option<&AsyncFd<OwnedFd>>, limit: Option<Duration>) {
    let readable = async {
        match events {
            Some(events) => _ = events.readable().await.map(|mut ready| ready.clear_ready()),
            None => pending().await,
        }
    };
    tokio::select! {
        () = woken.notified() => {}
        () = readable => {}
        () = async { tokio::time::sleep(limit.unwrap_or_default()).await }, if limit.is_some() => {}
    }
}
