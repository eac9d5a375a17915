//! An open libfabric object of any class.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use disagg_core::Result;

use super::Api;
use crate::sys::fid;

/// It is closed when dropped. `T` starts with a [`fid`].
pub(super) struct Object<T>(*mut T);

// SAFETY: every domain is opened with `FI_THREAD_SAFE`, so any thread may call. That does not make it safe to
// close one of a domain's endpoints and go on using another: see `Nic::lets_senders_share_a_domain`.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    /// If `open` succeeds, it must have stored an open object.
    pub unsafe fn open(api: &Api, call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut raw = null_mut();
        api.check(call, open(&raw mut raw))?;
        Ok(Self(raw))
    }

    /// It is null after [`close`](Self::close).
    pub fn raw(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    /// # Safety
    /// Both must be open, and `other` must stay so for as long as this one needs it.
    pub unsafe fn bind<U>(&self, other: &Object<U>, flags: u64) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) }
    }

    /// # Safety
    /// It must be open, and `argument` what the command takes.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }
    }

    /// Closes it, and returns whether the provider agreed. The provider is asked only once, since one that refuses may
    /// have freed the object.
    pub fn close(&mut self) -> bool {
        let fid = std::mem::replace(&mut self.0, null_mut()).cast::<fid>();
        // SAFETY: it is open, and already forgotten.
        fid.is_null() || unsafe { ((*(*fid).ops).close)(fid) } == 0
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}
