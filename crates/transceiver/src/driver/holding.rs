//! Readies an engine's pages for the node, before its lock is taken.

use std::sync::Arc;

use disagg_core::Result;
use disagg_core::cache::Pages;
use disagg_core::request::{Grant, KvSlice, RequestId, Signal};
use disagg_core::session::{HeldGrant, HeldSource};

use super::Driver;

impl Driver {
    /// Checks and holds a request's pages. That takes time for each page, so it is done outside the node's lock.
    pub fn hold_source(&self, request: RequestId, pages: &Pages) -> Result<HeldSource> {
        self.process.check()?;
        Ok(HeldSource::new(request, pages.clone(), &self.occupancy))
    }

    /// Like [`hold_source`](Self::hold_source), for a grant.
    pub fn hold_grant(&self, request: RequestId, grant: Grant) -> Result<HeldGrant> {
        self.process.check()?;
        Ok(HeldGrant::new(request, self.time_grant(grant)?, &self.occupancy))
    }

    /// Puts a slice that says nothing of its time after the work that the cache's device has queued.
    pub fn time_slice(&self, slice: KvSlice) -> Result<KvSlice> {
        if slice.needs_signal()
            && let Some(signal) = self.queued_work("slice")?
        {
            return Ok(slice.after(signal));
        }
        Ok(slice)
    }

    /// Like [`time_slice`](Self::time_slice), for a grant.
    fn time_grant(&self, grant: Grant) -> Result<Grant> {
        if grant.needs_signal()
            && let Some(signal) = self.queued_work("grant")?
        {
            return Ok(grant.after(signal));
        }
        Ok(grant)
    }

    fn queued_work(&self, subject: &str) -> Result<Option<Arc<dyn Signal>>> {
        self.resources.engine.device().queued_work().map_err(|error| {
            error.context(format_args!(
                "give the {subject} an event as `after`, or mark it `ready` if no queued kernel uses its pages"
            ))
        })
    }
}
