//! A UCP worker with at most one endpoint. No two links share a worker, so a peer can stall only its own, and
//! destroying it ends all that the peer has begun.
//!
//! The context's device must be current during each call.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

use disagg_core::{ErrorKind, Result, ensure};

use crate::context::Context;
use crate::memory::{Key, Registration, memory_type};
use crate::sys::{self, Handle, Status};

/// UCX reads addresses and keys without knowing their length, so each is padded to more than it can take.
const PADDED_BYTES: usize = 64 << 10;

/// Bytes that go between our memory and the peer's.
pub struct Operation {
    pub ours: (Arc<Registration>, u64),
    pub theirs: (Arc<Key>, u64),
    pub len: u64,
}

/// A put is the data path. The others only show which lanes UCX picks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Put,
    TrialPut,
    TrialGet,
}

/// Names an operation of one worker that may not have ended.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Request(usize);

pub struct Worker {
    context: Arc<Context>,
    handle: Handle,
    events: RawFd,
    /// Null on a receiver, and once it is closed.
    endpoint: Handle,
    /// Where UCX says that the endpoint has failed.
    failure: Arc<AtomicI8>,
    /// By the address of the packed key, which each entry keeps taken.
    keys: HashMap<usize, (Arc<Key>, Handle)>,
    /// Each with the memory of ours that it uses.
    requests: HashMap<Request, (Handle, Option<Arc<Registration>>)>,
}

// SAFETY: the worker is made for any one thread at a time, and this type is not `Sync`.
unsafe impl Send for Worker {}

impl Worker {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (api, mut handle) = (&context.api, null_mut());
        let params = sys::WorkerParams {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
        };
        // SAFETY: the context is kept for as long as the worker.
        let status = unsafe { (api.ucp_worker_create)(context.handle, &params, &mut handle) };
        api.check(status, ErrorKind::Exhausted, "make a worker (see ulimit -n, /dev/shm and the ports)")?;
        let (failure, keys, requests) = Default::default();
        let mut worker =
            Self { context: context.clone(), handle, events: -1, endpoint: null_mut(), failure, keys, requests };
        // SAFETY: the worker is new, and its context has wake-ups.
        let status = unsafe { (api.ucp_worker_get_efd)(handle, &mut worker.events) };
        api.check(status, ErrorKind::Device, "wait for events").map(|()| worker)
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let (api, mut bytes, mut len) = (&self.context.api, null_mut(), 0);
        // SAFETY: the call yields `len` bytes, which are copied and released.
        unsafe {
            let status = (api.ucp_worker_get_address)(self.handle, &mut bytes, &mut len);
            api.check(status, ErrorKind::Device, "give its address")?;
            let address = std::slice::from_raw_parts(bytes, len).to_vec();
            (api.ucp_worker_release_address)(self.handle, bytes);
            Ok(address)
        }
    }

    /// Returns UCX's description of the endpoint.
    pub fn connect(&mut self, address: &[u8]) -> Result<String> {
        unsafe extern "C" fn note(failure: *mut c_void, _: Handle, status: Status) {
            // SAFETY: it is the worker's `failure`, which outlives the endpoint.
            unsafe { &*failure.cast::<AtomicI8>() }.store(status, Ordering::Release);
        }
        let (api, address, mut endpoint) = (&self.context.api, padded(address)?, null_mut());
        let params = sys::EpParams {
            field_mask: sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: note,
            err_argument: Arc::as_ptr(&self.failure).cast_mut().cast(),
        };
        // SAFETY: the address is that of an authenticated peer's worker, and is copied.
        let status = unsafe { (api.ucp_ep_create)(self.handle, &params, &mut endpoint) };
        let kind = if status == sys::UCS_ERR_UNREACHABLE { ErrorKind::Unavailable } else { ErrorKind::PeerLost };
        api.check(status, kind, "reach the peer (see UCX_TLS and UCX_NET_DEVICES at both ends)")?;
        self.endpoint = endpoint;
        // SAFETY: the endpoint and the stream are open.
        Ok(sys::printed(|stream| unsafe { (api.ucp_ep_print_info)(endpoint, stream) }))
    }

    /// `None` if our memory is free again already.
    pub fn start(&mut self, verb: Verb, operation: &Operation) -> Result<Option<Request>> {
        let Operation { ours: (ours, offset), theirs: (theirs, target), len } = operation;
        let (bytes, key) = (ours.region.slice(*offset..offset + len)?, self.unpack(theirs)?);
        let api = &self.context.api;
        let call = if verb == Verb::TrialGet { api.ucp_get_nbx } else { api.ucp_put_nbx };
        let with_request = if verb == Verb::Put { 0 } else { sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL };
        let params = sys::RequestParam {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE | sys::UCP_OP_ATTR_FIELD_MEMH | with_request,
            memory_type: memory_type(&bytes),
            memh: ours.handle,
            ..Default::default()
        };
        let target = theirs.address.wrapping_add(*target);
        // SAFETY: the endpoint is open, since it has a key. The bytes lie in the registration, which is kept
        // with the request.
        let request = unsafe { call(self.endpoint, bytes.as_ptr(), *len as usize, target, key, &params) };
        self.track(request, Some(ours.clone()))
    }

    /// It ends once all earlier puts are visible at the peer.
    pub fn flush(&mut self) -> Result<Option<Request>> {
        // SAFETY: the endpoint is open.
        let request = unsafe { (self.context.api.ucp_ep_flush_nbx)(self.endpoint()?, &Default::default()) };
        self.track(request, None)
    }

    /// Closes the endpoint without waiting for the peer. Its operations then end, most with an error.
    pub fn abort(&mut self) {
        let Ok(endpoint) = self.endpoint() else { return };
        let (op_attr_mask, flags) = (sys::UCP_OP_ATTR_FIELD_FLAGS, sys::UCP_EP_CLOSE_FLAG_FORCE);
        let params = sys::RequestParam { op_attr_mask, flags, ..Default::default() };
        self.endpoint = null_mut();
        // SAFETY: the endpoint is open, in peer-error mode, and is not used again.
        let request = unsafe { (self.context.api.ucp_ep_close_nbx)(endpoint, &params) };
        let _ = self.track(request, None);
    }

    /// Whether it has ended. After that, or an error, it is forgotten.
    pub fn has_ended(&mut self, request: Request) -> Result<bool> {
        let (api, Some(&(handle, _))) = (&self.context.api, self.requests.get(&request)) else { return Ok(true) };
        // SAFETY: the request is freed only here, as it leaves the table.
        let status = unsafe {
            let status = (api.ucp_request_check_status)(handle);
            if status == sys::UCS_INPROGRESS {
                return Ok(false);
            }
            (api.ucp_request_free)(handle);
            status
        };
        self.requests.remove(&request);
        api.check(status, ErrorKind::PeerLost, "write to the peer").map(|()| true)
    }

    /// Forgets all requests that have ended, however they did.
    pub fn reap(&mut self) {
        Vec::from_iter(self.requests.keys().copied()).into_iter().for_each(|request| _ = self.has_ended(request));
    }

    pub fn open_requests(&self) -> usize {
        self.requests.len()
    }

    pub fn uses_our_memory(&self) -> bool {
        self.requests.values().any(|(_, memory)| memory.is_some())
    }

    /// UCX's words for the protocol and the lanes of a request.
    pub fn describe(&self, request: Request) -> String {
        let (mut text, Some(&(handle, _))) = ([0; 1024], self.requests.get(&request)) else { return String::new() };
        let mut query = sys::RequestAttr {
            field_mask: sys::UCP_REQUEST_ATTR_FIELD_INFO_STRING | sys::UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
            debug_string_size: text.len(),
            debug_string: text.as_mut_ptr(),
        };
        // SAFETY: the request is not freed yet, and the buffer is as long as we say.
        unsafe { (self.context.api.ucp_request_query)(handle, &mut query) };
        std::ffi::CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
    }

    /// Whether it found work.
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is ours alone.
        unsafe { (self.context.api.ucp_worker_progress)(self.handle) != 0 }
    }

    pub fn check_peer(&self) -> Result<()> {
        self.context.api.check(self.failure.load(Ordering::Acquire), ErrorKind::PeerLost, "reach the peer")
    }

    /// Whether it may sleep until [`events`](Self::events) becomes readable.
    pub fn arm(&mut self) -> bool {
        let mut events = libc::pollfd { fd: self.events, events: libc::POLLIN, revents: 0 };
        // SAFETY: the worker is ours alone, and the list has one entry.
        unsafe { (self.context.api.ucp_worker_arm)(self.handle) == sys::UCS_OK && libc::poll(&mut events, 1, 0) == 0 }
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: UCX keeps it open until the worker is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.events) }
    }

    fn endpoint(&self) -> Result<Handle> {
        ensure!(!self.endpoint.is_null(), PeerLost, "the UCX endpoint is closed");
        Ok(self.endpoint)
    }

    /// A pool may have thousands of keys, so each waits for its first use.
    fn unpack(&mut self, key: &Arc<Key>) -> Result<Handle> {
        let (api, endpoint, id) = (&self.context.api, self.endpoint()?, Arc::as_ptr(key).addr());
        if let Some(&(_, handle)) = self.keys.get(&id) {
            return Ok(handle);
        }
        let (packed, mut handle) = (padded(&key.packed)?, null_mut());
        // SAFETY: the endpoint is open, and the key is that of an authenticated peer.
        let status = unsafe { (api.ucp_ep_rkey_unpack)(endpoint, packed.as_ptr(), &mut handle) };
        api.check(status, ErrorKind::PeerLost, "use the peer's memory key")?;
        self.keys.insert(id, (key.clone(), handle));
        Ok(handle)
    }

    fn track(&mut self, request: Handle, memory: Option<Arc<Registration>>) -> Result<Option<Request>> {
        if let status @ -100..=0 = request.addr() as isize {
            const { assert!(sys::UCS_ERR_LAST == -100) };
            return self.context.api.check(status as Status, ErrorKind::PeerLost, "write to the peer").map(|()| None);
        }
        self.requests.insert(Request(request.addr()), (request, memory));
        Ok(Some(Request(request.addr())))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _current = self.context.device.enter();
        self.abort();
        let api = &self.context.api;
        // SAFETY: all of these are this worker's, which makes no progress meanwhile. The registrations that its
        // requests use go only afterwards.
        unsafe {
            self.requests.values().for_each(|&(request, _)| (api.ucp_request_free)(request));
            self.keys.values().for_each(|&(_, key)| (api.ucp_rkey_destroy)(key));
            (api.ucp_worker_destroy)(self.handle);
        }
    }
}

fn padded(bytes: &[u8]) -> Result<Vec<u8>> {
    let len = bytes.len();
    ensure!((1..=PADDED_BYTES).contains(&len), Protocol, "the peer sent a UCX address or key of {len} bytes");
    let mut padded = vec![0; PADDED_BYTES];
    padded[..len].copy_from_slice(bytes);
    Ok(padded)
}
