//! The handles through which an engine follows one request on one rank.

mod rx;
mod tx;

use std::fmt;
use std::sync::Arc;

use disagg_core::request::{RequestId, RequestParams};
use disagg_core::session::{Direction, SessionId, SessionState, Status};
use disagg_core::{Error, Node, Result, error};

pub use rx::{Received, RxSession};
pub use tx::TxSession;

use crate::driver::{Driver, SharedStatus, Trace};
use crate::interrupt;

/// What [`TxSession`] and [`RxSession`] have in common.
///
/// A session makes progress whether or not anyone waits for it. Its methods' futures run on any executor and are
/// cancel-safe. Dropping it before it has released its pages cancels it, and so does dropping a future that
/// it was turned into by `.await`; the pages stay pinned for as long as anything can reach them.
pub struct Session {
    driver: Arc<Driver>,
    id: SessionId,
    shared: Arc<SharedStatus>,
    params: RequestParams,
}

impl Session {
    pub(crate) fn open(
        driver: &Arc<Driver>,
        direction: Direction,
        params: RequestParams,
        open: impl FnOnce(&mut Node) -> Result<SessionId>,
    ) -> Result<Self> {
        let (id, shared) = driver.open(Some(Trace::begin(direction, &params)), open)?;
        Ok(Self { driver: driver.clone(), id, shared, params })
    }

    /// Its request.
    pub fn id(&self) -> RequestId {
        self.id.request
    }

    /// Its parameters. Those of a sending session name this instance: pass them to the generation side.
    pub fn params(&self) -> &RequestParams {
        &self.params
    }

    /// Where it stands now. It never blocks.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Ends the request on both sides, unless it has ended. The outcome follows at once, the release later.
    pub fn cancel(&self) {
        self.abort(&error!(Cancelled, "request {} was cancelled", self.id()));
    }

    /// Fails the session with `error`. If it is a receiving one, the context side keeps the request for a
    /// lease, so that another attempt can claim it, unless `error` is a cancellation.
    pub fn abort(&self, error: &Error) {
        if !self.shared.is_released() {
            self.driver.step(|node| node.abort(self.id, error));
        }
    }

    /// Resolves once the session has come as far as `state`.
    ///
    /// # Errors
    /// The session's own, if it fails or is cancelled.
    pub async fn reached(&self, state: SessionState) -> Result<()> {
        self.shared.reached(state.min(SessionState::FullyTransferred)).await
    }

    /// Resolves with the outcome. Success means that every wanted byte is in the receiver's pages, visible to
    /// any of its streams, and that it has the aux.
    ///
    /// # Errors
    /// Why it failed or was cancelled. That does **not** free its pages: see [`released`](Self::released).
    pub async fn outcome(&self) -> Result<()> {
        self.reached(SessionState::FullyTransferred).await
    }

    /// Resolves once nothing can reach the session's pages. Only then may an engine reuse plain block ids.
    ///
    /// After a failure this waits for the senders' word, a fence or their exit; on the context side, for the
    /// lease in which a retry may come, which [`cancel`](Self::cancel) cuts short.
    ///
    /// # Errors
    /// If the transceiver shut down first. The pages must then never be reused.
    pub async fn released(&self) -> Result<()> {
        self.shared.released().await
    }

    /// Blocks for [`released`](Self::released).
    ///
    /// # Errors
    /// As for [`released`](Self::released).
    pub fn wait_released(&self) -> Result<()> {
        self.block_on(self.released())
    }

    fn block_on<T>(&self, outcome: impl Future<Output = Result<T>>) -> Result<T> {
        self.driver.poller.help_until(|| self.shared.has_outcome() || interrupt::check().is_err());
        interrupt::wait(outcome)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.shared.is_released() {
            self.cancel();
        }
        // The driver may hold the status a moment longer, and the pages must not wait for that.
        self.shared.forget_pages();
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("request", &self.id()).field("status", &self.status()).finish()
    }
}
