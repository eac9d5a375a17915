//! The context side's handle.

use std::ops::Deref;
use std::pin::Pin;
use std::time::Duration;

use disagg_core::Result;
use disagg_core::request::{Aux, KvSlice};
use disagg_core::session::SessionState;

use super::Session;

/// Sends one request's cache from this rank. Awaiting a reference to it gives the [outcome](Session::outcome).
///
/// Slices may be given before or after the generation side asks; a late receiver gets them all.
#[derive(Debug)]
#[must_use = "dropping a session cancels it"]
pub struct TxSession(pub(crate) Session);

impl TxSession {
    /// Resolves once every generation rank that needs this one has granted pages.
    ///
    /// # Errors
    /// The session's own, if it fails or is cancelled.
    pub async fn ready(&self) -> Result<()> {
        self.reached(SessionState::Ready).await
    }

    /// Offers a slice, and returns at once. After the session's end it does nothing.
    ///
    /// # Errors
    /// If the slice repeats tokens, follows the last, or names pages that do not exist. The session goes on.
    pub fn send(&self, slice: KvSlice) -> Result<()> {
        let Session { driver, id, .. } = &self.0;
        driver.process.check()?;
        let slice = driver.time_slice(slice)?;
        if slice.has_pages()
            && let Some(hold) = driver.step(|node| node.prepare_slice(*id, &slice))?
        {
            hold.take()?;
        }
        driver.step(|node| node.push_slice(*id, slice))?;
        driver.recount.notify_one();
        Ok(())
    }

    /// Ends the slices and supplies the aux, at once. Await the result for the outcome, now or later.
    ///
    /// Every rank must call it, but only the last pipeline stage's aux is delivered. An aux beyond its limits
    /// fails the session.
    pub fn finish(&self, aux: Aux) -> &Self {
        self.0.driver.step(|node| node.finish(self.0.id, aux));
        self
    }

    /// Has the request wait for its receivers for at least `time` from now, in place of the usual lease. That may be up to
    /// 30 days.
    pub fn keep_for(&self, time: Duration) {
        self.0.driver.step(|node| node.extend_lease(self.0.id, time));
    }

    /// Blocks for the [outcome](Session::outcome).
    ///
    /// # Errors
    /// The session's own, if it fails or is cancelled.
    pub fn wait(&self) -> Result<()> {
        self.0.block_on(self.outcome())
    }
}

impl<'a> IntoFuture for &'a TxSession {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.outcome())
    }
}

impl Deref for TxSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.0
    }
}
