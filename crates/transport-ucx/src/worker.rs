//! A UCP worker with at most one endpoint. No two links share a worker, so a peer can stall only its own, and
//! destroying it ends all that the peer has begun.
//!
//! The context's device must be current during each call.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::slice::from_raw_parts;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

use disagg_core::{ErrorKind, Result, ensure};

use crate::active_message::{ActiveMessage, Targets};
use crate::context::Context;
use crate::memory::{Key, Operation, memory_type};
use crate::requests::{Request, Requests};
use crate::sys::{self, Handle, Status};

/// UCX reads addresses and keys without knowing their length, so each is padded to more than it can take.
const PADDED_BYTES: usize = 64 << 10;
/// Bounds UCX's pool of requests, however short the runs.
const MAX_REQUESTS: usize = 256;
/// The id of our only active message.
const MESSAGE_ID: u32 = 0;

/// How operations are carried out. A trial also shows which lanes UCX picks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Put,
    /// A put that the receiver's worker carries out, and [answers](crate::emulation).
    EmulatedPut,
    Get,
    ActiveMessage,
    TrialPut,
    TrialGet,
}

impl Verb {
    pub fn is_trial(self) -> bool {
        matches!(self, Self::TrialPut | Self::TrialGet)
    }
}

/// A key of the peer's that UCX has unpacked for our endpoint.
struct UnpackedKey {
    /// Held so that no other key can take its address, by which this entry is found.
    packed: Arc<Key>,
    handle: Handle,
}

/// What UCX's callbacks see.
#[derive(Default)]
struct Callbacks {
    failure: AtomicI8,
    targets: Arc<Targets>,
}

pub struct Worker {
    context: Arc<Context>,
    handle: Handle,
    events: RawFd,
    /// Null on a receiver, and once it is closed.
    endpoint: Handle,
    callbacks: Arc<Callbacks>,
    /// By the address of the packed key.
    keys: HashMap<usize, UnpackedKey>,
    has_new_keys: bool,
    message: ActiveMessage,
    pub requests: Requests,
}

// SAFETY: the worker is made for any one thread at a time, and this type is not `Sync`.
unsafe impl Send for Worker {}

impl Worker {
    /// The active messages that it receives may write to `targets`.
    pub fn new(context: &Arc<Context>, targets: Arc<Targets>) -> Result<Self> {
        let api = &context.api;
        let mut handle = null_mut();
        let params = sys::WorkerParams {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
        };
        // SAFETY: the context is kept for as long as the worker.
        let status = unsafe { (api.ucp_worker_create)(context.handle, &params, &mut handle) };
        api.check(status, ErrorKind::Exhausted, "make a worker (see ulimit -n, /dev/shm and the ports)")?;
        let mut worker = Self {
            context: context.clone(),
            handle,
            events: -1,
            endpoint: null_mut(),
            callbacks: Arc::new(Callbacks { targets, ..Default::default() }),
            keys: HashMap::new(),
            has_new_keys: false,
            message: ActiveMessage::default(),
            requests: Requests::new(*api),
        };
        let handler = sys::AmHandlerParam {
            field_mask: sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: MESSAGE_ID,
            flags: 0,
            cb: on_message,
            arg: Arc::as_ptr(&worker.callbacks).cast_mut().cast(),
        };
        // SAFETY: the worker is new, and its context has wake-ups and active messages.
        unsafe {
            api.check((api.ucp_worker_get_efd)(handle, &mut worker.events), ErrorKind::Device, "sleep")?;
            api.check((api.ucp_worker_set_am_recv_handler)(handle, &handler), ErrorKind::Device, "receive")?;
        }
        Ok(worker)
    }

    pub fn targets(&self) -> Arc<Targets> {
        self.callbacks.targets.clone()
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let api = &self.context.api;
        let mut bytes = null_mut();
        let mut len = 0;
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
        let api = &self.context.api;
        let address = padded(address)?;
        let mut endpoint = null_mut();
        let params = sys::EpParams {
            field_mask: sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: on_failure,
            err_argument: Arc::as_ptr(&self.callbacks).cast_mut().cast(),
        };
        // SAFETY: the address is that of an authenticated peer's worker, and is copied.
        let status = unsafe { (api.ucp_ep_create)(self.handle, &params, &mut endpoint) };
        let kind =
            if status == sys::UCS_ERR_UNREACHABLE { ErrorKind::Unavailable } else { ErrorKind::PeerLost };
        api.check(status, kind, "reach the peer (see UCX_TLS and UCX_NET_DEVICES at both ends)")?;
        self.endpoint = endpoint;
        // SAFETY: the endpoint and the stream are open.
        Ok(sys::printed(|stream| unsafe { (api.ucp_ep_print_info)(endpoint, stream) }))
    }

    /// Whether [`start`](Self::start) may be called.
    pub fn has_room(&self, verb: Verb) -> bool {
        // There is only one buffer for active messages, so each waits for the one before.
        self.requests.count() < MAX_REQUESTS
            && !(verb == Verb::ActiveMessage && self.requests.use_our_memory())
    }

    /// Starts the first of `operations`, or as many as fit an active message.
    /// Returns `None` if our memory is free again already.
    pub fn start(&mut self, verb: Verb, operations: &mut VecDeque<Operation>) -> Result<Option<Request>> {
        ensure!(self.has_room(verb), Exhausted, "a UCX worker has too many open requests");
        if verb == Verb::ActiveMessage {
            return self.send_message(operations);
        }
        let Some(operation) = operations.pop_front() else { return Ok(None) };
        let Operation { ours, theirs, len } = &operation;
        let bytes = ours.memory.region.slice(ours.offset..ours.offset + len)?;
        let key = self.unpack(&theirs.memory)?;
        let api = &self.context.api;
        let call = if matches!(verb, Verb::Get | Verb::TrialGet) { api.ucp_get_nbx } else { api.ucp_put_nbx };
        // A trial needs a request to describe, even if it could end at once.
        let with_request = if verb.is_trial() { sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL } else { 0 };
        let params = sys::RequestParam {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE | sys::UCP_OP_ATTR_FIELD_MEMH | with_request,
            memory_type: memory_type(&bytes),
            memh: ours.memory.handle,
            ..Default::default()
        };
        // SAFETY: the endpoint is open, since it has a key. The bytes lie in the registration, which is kept
        // with the request.
        unsafe {
            let request =
                call(self.endpoint, bytes.as_ptr(), *len as usize, operation.target(), key, &params);
            self.requests.track(request, Some(ours.memory.clone()))
        }
    }

    fn send_message(&mut self, puts: &mut VecDeque<Operation>) -> Result<Option<Request>> {
        let endpoint = self.endpoint()?;
        let first = puts.front().map(|put| put.ours.memory.clone());
        let data = self.message.pack(puts)?;
        let header = &self.message.header;
        let params = sys::RequestParam {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            flags: sys::UCP_AM_SEND_FLAG_EAGER,
            memory_type: memory_type(&data),
            ..Default::default()
        };
        let send = self.context.api.ucp_am_send_nbx;
        let len = data.len() as usize;
        // SAFETY: the endpoint is open. The bytes are the first put's, which are kept with the request, or the
        // message's own, which is not packed again while that is open.
        unsafe {
            let request =
                send(endpoint, MESSAGE_ID, header.as_ptr(), header.len(), data.as_ptr(), len, &params);
            self.requests.track(request, first)
        }
    }

    /// It ends once all earlier puts are in the peer's memory or, over RDMA, only acknowledged by its card.
    pub fn flush(&mut self) -> Result<Option<Request>> {
        let flush = self.context.api.ucp_ep_flush_nbx;
        let endpoint = self.endpoint()?;
        // SAFETY: the endpoint is open.
        unsafe { self.requests.track(flush(endpoint, &Default::default()), None) }
    }

    /// Closes the endpoint without waiting for the peer. Its operations then end, most with an error.
    pub fn abort(&mut self) {
        let Ok(endpoint) = self.endpoint() else { return };
        let op_attr_mask = sys::UCP_OP_ATTR_FIELD_FLAGS;
        let flags = sys::UCP_EP_CLOSE_FLAG_FORCE;
        let params = sys::RequestParam { op_attr_mask, flags, ..Default::default() };
        self.endpoint = null_mut();
        if self.requests.count() == 0 {
            for (_, key) in self.keys.drain() {
                // SAFETY: no request is open, and the key's endpoint still is.
                unsafe { (self.context.api.ucp_rkey_destroy)(key.handle) };
            }
        }
        // SAFETY: the endpoint is open, in peer-error mode, and is not used again.
        let _ = unsafe { self.requests.track((self.context.api.ucp_ep_close_nbx)(endpoint, &params), None) };
    }

    /// Destroys the keys that the peer has replaced, unless some request is open.
    pub fn forget_replaced_keys(&mut self) {
        if !self.has_new_keys || self.requests.count() > 0 {
            return;
        }
        self.has_new_keys = false;
        for (_, key) in self.keys.extract_if(|_, key| Arc::strong_count(&key.packed) == 1) {
            // SAFETY: no request is open, and nobody has the key any more.
            unsafe { (self.context.api.ucp_rkey_destroy)(key.handle) };
        }
    }

    /// Polls UCX, and returns whether it found work.
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is ours alone.
        unsafe { (self.context.api.ucp_worker_progress)(self.handle) != 0 }
    }

    pub fn check_peer(&self) -> Result<()> {
        let status = self.callbacks.failure.load(Ordering::Acquire);
        self.context.api.check(status, ErrorKind::PeerLost, "reach the peer")
    }

    /// Whether it may sleep until [`events`](Self::events) becomes readable.
    pub fn arm(&mut self) -> bool {
        let mut events = libc::pollfd { fd: self.events, events: libc::POLLIN, revents: 0 };
        // SAFETY: the worker is ours alone, and the list has one entry.
        unsafe {
            (self.context.api.ucp_worker_arm)(self.handle) == sys::UCS_OK
                && libc::poll(&mut events, 1, 0) == 0
        }
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: UCX keeps it open until the worker is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.events) }
    }

    fn endpoint(&self) -> Result<Handle> {
        ensure!(!self.endpoint.is_null(), PeerLost, "the UCX endpoint is closed");
        Ok(self.endpoint)
    }

    /// A pool may have thousands of keys, so each is unpacked only when it is first used.
    fn unpack(&mut self, key: &Arc<Key>) -> Result<Handle> {
        let api = &self.context.api;
        let endpoint = self.endpoint()?;
        let id = Arc::as_ptr(key).addr();
        if let Some(unpacked) = self.keys.get(&id) {
            return Ok(unpacked.handle);
        }
        let packed = padded(&key.packed)?;
        let mut handle = null_mut();
        // SAFETY: the endpoint is open, and the key is that of an authenticated peer.
        let status = unsafe { (api.ucp_ep_rkey_unpack)(endpoint, packed.as_ptr(), &mut handle) };
        api.check(status, ErrorKind::PeerLost, "use the peer's memory key")?;
        self.keys.insert(id, UnpackedKey { packed: key.clone(), handle });
        self.has_new_keys = true;
        Ok(handle)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _current = self.context.device.enter();
        self.abort();
        let api = &self.context.api;
        let _memory = self.requests.free_all();
        // SAFETY: the worker makes no progress meanwhile and is not used again. Keys are left only if requests
        // were open at the abort. `ucp.h` wants a key destroyed after its requests and before its endpoint, but
        // only closing that ends them. We rely on `ucp_rkey_destroy` touching the worker and not the endpoint.
        unsafe {
            for key in self.keys.values() {
                (api.ucp_rkey_destroy)(key.handle);
            }
            (api.ucp_worker_destroy)(self.handle);
        }
    }
}

unsafe extern "C" fn on_failure(callbacks: *mut c_void, _: Handle, status: Status) {
    // SAFETY: they are the worker's, and outlive it.
    unsafe { &*callbacks.cast::<Callbacks>() }.failure.store(status, Ordering::Release);
}

unsafe extern "C" fn on_message(
    callbacks: *mut c_void,
    header: *const u8,
    header_len: usize,
    data: *const u8,
    len: usize,
    facts: *const sys::AmRecvParam,
) -> Status {
    // SAFETY: the callbacks are the worker's. The rest is valid for the call, and the data is there unless it
    // awaits a rendezvous. Neither pointer is null if its length is not zero.
    unsafe {
        let Callbacks { failure, targets } = &*callbacks.cast();
        let is_here = header_len > 0 && len > 0 && (*facts).recv_attr & sys::UCP_AM_RECV_ATTR_FLAG_RNDV == 0;
        if !is_here || targets.unpack(from_raw_parts(header, header_len), from_raw_parts(data, len)).is_err()
        {
            failure.store(sys::UCS_ERR_INVALID_PARAM, Ordering::Release);
        }
    }
    sys::UCS_OK
}

fn padded(bytes: &[u8]) -> Result<Vec<u8>> {
    let len = bytes.len();
    ensure!((1..=PADDED_BYTES).contains(&len), Protocol, "the peer sent a UCX address or key of {len} bytes");
    let mut padded = vec![0; PADDED_BYTES];
    padded[..len].copy_from_slice(bytes);
    Ok(padded)
}
