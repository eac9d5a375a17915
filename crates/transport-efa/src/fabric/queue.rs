//! A completion queue. Reading it is also what makes a provider progress.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use disagg_core::{Error, Result, error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Domain;
use super::api::text;
use super::object::Object;
use crate::sys::*;

/// The most entries that one read takes.
const BATCH: usize = 64;

/// The end of a write.
pub enum Completion {
    /// One of ours no longer reads its source. This is the place that it was given.
    Sent(usize),
    /// One of the peer's is in our memory. This is its completion data.
    Arrived(u32),
}

pub(super) struct Queue {
    pub object: Object<fid_cq>,
    /// The provider's, and open for as long as the queue.
    wait_object: Option<c_int>,
    domain: Arc<Domain>,
}

impl Queue {
    pub fn open(domain: &Arc<Domain>, size: usize) -> Result<Self> {
        let open = |wait_obj| {
            let mut attributes =
                fi_cq_attr { size, format: FI_CQ_FORMAT_DATA, wait_obj, ..Default::default() };
            let raw = domain.object.raw();
            // SAFETY: the domain is open, and the queue keeps it so.
            unsafe {
                let open = |out| ((*(*raw).ops).cq_open)(raw, &raw mut attributes, out, null_mut());
                Object::open(domain.nic.api(), "fi_cq_open", open)
            }
        };
        // Prefer a queue with a descriptor to sleep on. Not every provider has one that works.
        if domain.nic.has_wait_object()
            && let Ok(object) = open(FI_WAIT_FD)
        {
            let mut file: c_int = -1;
            // SAFETY: the wait object of such a queue is an `int`.
            let result = unsafe { object.control(FI_GETWAIT, (&raw mut file).cast()) };
            if result == 0 && file >= 0 {
                return Ok(Self { object, wait_object: Some(file), domain: domain.clone() });
            }
        }
        Ok(Self { object: open(FI_WAIT_NONE)?, wait_object: None, domain: domain.clone() })
    }

    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open for as long as the queue.
        self.wait_object.map(|file| unsafe { BorrowedFd::borrow_raw(file) })
    }

    /// Whether the wait object will announce the next work.
    pub fn may_sleep(&self) -> bool {
        let Some(events) = self.events() else { return false };
        let fabric = self.domain.fabric.raw();
        let mut queue = self.object.fid();
        // SAFETY: both are open, and the list has one entry.
        let is_armed = unsafe { ((*(*fabric).ops).trywait)(fabric, &raw mut queue, 1) } == 0;
        // The runtime hears only of changes, and so not of a descriptor that has stayed readable.
        is_armed && poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    /// Passes on one batch of entries, and says whether it had any.
    pub fn read(&mut self, each: impl FnMut(&fi_cq_data_entry) -> Result<()>) -> Result<bool> {
        let raw = self.object.raw();
        let mut entries = [fi_cq_data_entry::default(); BATCH];
        // SAFETY: the queue is open, and has this format.
        let count = unsafe { ((*(*raw).ops).read)(raw, entries.as_mut_ptr(), BATCH) } as c_int;
        match -count {
            FI_EAGAIN => Ok(false),
            FI_EAVAIL => Err(self.failure()),
            _ => {
                let count = self.domain.nic.api().check("fi_cq_read", count)? as usize;
                entries.iter().take(count).try_for_each(each)?;
                Ok(count > 0)
            }
        }
    }

    fn failure(&mut self) -> Error {
        let raw = self.object.raw();
        let mut entry = fi_cq_err_entry::default();
        let mut buffer = [0; 512];
        // SAFETY: the queue is open. The entry's data stays valid until its next read, and the buffer keeps its
        // last zero.
        let detail = unsafe {
            let operations = &*(*raw).ops;
            if (operations.readerr)(raw, &raw mut entry, 0) != 1 {
                return error!(Device, "libfabric reports an error, but not which");
            }
            let room = buffer.len() - 1;
            text((operations.strerror)(raw, entry.prov_errno, entry.err_data, buffer.as_mut_ptr(), room))
        };
        error!(PeerLost, "{}: {detail}", self.domain.nic.api().error("a write", entry.err))
    }
}
