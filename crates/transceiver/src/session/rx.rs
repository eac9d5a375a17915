//! The generation side's handle.

use std::ops::Deref;
use std::pin::Pin;

use disagg_core::cache::Pages;
use disagg_core::request::{Aux, Grant};
use disagg_core::{Result, error};

use super::Session;

/// Receives one request's cache on this rank. Awaiting it gives what was [`Received`].
///
/// That consumes the handle, which suits pages that are pinned, and giving up the wait cancels the request. With plain
/// block ids, or under a timeout, call [`received`](Self::received) instead, and after an error wait for
/// [`released`](Session::released).
#[derive(Debug)]
#[must_use = "dropping a session cancels it"]
pub struct RxSession(pub(crate) Session);

/// A complete request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// The granted pages, which now hold the cache. No peer writes to them any more.
    pub pages: Pages,
    /// What came with it.
    pub aux: Aux,
}

impl RxSession {
    /// Gives a [claim](crate::Transceiver::claim) its pages. After the session's end it drops them unused.
    ///
    /// # Errors
    /// If a wanted block has no page of its own, or this is the second grant. The claim stands.
    pub fn grant(&self, grant: impl Into<Grant>) -> Result<()> {
        let grant = self.0.driver.hold_grant(self.id(), grant.into())?;
        self.0.driver.step(|node| node.grant(self.0.id, grant))
    }

    /// Resolves with the pages and the aux.
    ///
    /// # Errors
    /// As for [`outcome`](Session::outcome).
    pub async fn received(&self) -> Result<Received> {
        self.outcome().await?;
        let (pages, aux) =
            self.status().received.ok_or_else(|| error!(Shutdown, "the session ended without its pages"))?;
        Ok(Received { pages, aux })
    }

    /// Blocks for [`received`](Self::received).
    ///
    /// # Errors
    /// As for [`outcome`](Session::outcome).
    pub fn wait(&self) -> Result<Received> {
        self.0.block_on(self.received())
    }
}

impl IntoFuture for RxSession {
    type Output = Result<Received>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Received>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.received().await })
    }
}

impl Deref for RxSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.0
    }
}
