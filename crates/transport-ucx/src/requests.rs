//! The operations of one worker that may not have ended, each with the memory of ours that it uses.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::Arc;

use disagg_core::{ErrorKind, Result};

use crate::memory::Registration;
use crate::sys::{self, Api, Handle, Status};

/// Names an operation, until it is known to have ended.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Request(usize);

pub struct Requests {
    api: Api,
    open: HashMap<Request, OpenRequest>,
}

struct OpenRequest {
    handle: Handle,
    /// The memory of ours that it uses. A flush or a close uses none.
    memory: Option<Arc<Registration>>,
}

impl Requests {
    pub fn new(api: Api) -> Self {
        Self { api, open: HashMap::new() }
    }

    /// Records the operation that a call has started. Returns `None` if it has ended already.
    ///
    /// # Safety
    /// `outcome` must be what a call has just returned, on a worker that [frees](Self::free_all) these.
    pub unsafe fn track(
        &mut self,
        outcome: Handle,
        memory: Option<Arc<Registration>>,
    ) -> Result<Option<Request>> {
        // UCX returns null, an error code or a request, all as a pointer.
        let status = outcome.addr() as isize;
        if (sys::UCS_ERR_LAST.into()..=0).contains(&status) {
            self.check(status as Status)?;
            return Ok(None);
        }
        self.open.insert(Request(outcome.addr()), OpenRequest { handle: outcome, memory });
        Ok(Some(Request(outcome.addr())))
    }

    /// Whether it has ended. After that, or an error, it is forgotten.
    pub fn has_ended(&mut self, request: Request) -> Result<bool> {
        let Some(&OpenRequest { handle, .. }) = self.open.get(&request) else { return Ok(true) };
        // SAFETY: a request is freed only as it leaves the table.
        let status = unsafe { (self.api.ucp_request_check_status)(handle) };
        if status == sys::UCS_INPROGRESS {
            return Ok(false);
        }
        // SAFETY: it is not freed yet, and leaves the table now.
        unsafe { (self.api.ucp_request_free)(handle) };
        self.open.remove(&request);
        self.check(status)?;
        Ok(true)
    }

    /// Forgets all that have ended, however they did.
    pub fn reap(&mut self) {
        for request in Vec::from_iter(self.open.keys().copied()) {
            let _ = self.has_ended(request);
        }
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn use_our_memory(&self) -> bool {
        self.open.values().any(|request| request.memory.is_some())
    }

    /// UCX's words for its protocol and lanes.
    pub fn describe(&self, request: Request) -> String {
        let Some(&OpenRequest { handle, .. }) = self.open.get(&request) else { return String::new() };
        let mut text = [0; 1024];
        let mut query = sys::RequestAttr {
            field_mask: sys::UCP_REQUEST_ATTR_FIELD_INFO_STRING
                | sys::UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
            debug_string_size: text.len(),
            debug_string: text.as_mut_ptr(),
        };
        // SAFETY: the request is not freed yet, and the buffer is as long as we say.
        unsafe { (self.api.ucp_request_query)(handle, &mut query) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
    }

    /// Gives them all up, and returns their memory, which must outlive the worker.
    pub fn free_all(&mut self) -> Vec<Arc<Registration>> {
        let mut memory = Vec::new();
        for (_, request) in self.open.drain() {
            // SAFETY: it has just left the table. UCX defers the freeing of one that has not ended.
            unsafe { (self.api.ucp_request_free)(request.handle) };
            memory.extend(request.memory);
        }
        memory
    }

    fn check(&self, status: Status) -> Result<()> {
        self.api.check(status, ErrorKind::PeerLost, "write to the peer")
    }
}
