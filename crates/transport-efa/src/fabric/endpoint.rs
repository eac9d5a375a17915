//! An RDM endpoint that talks to one peer, with a completion queue and an address vector of its own.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_memory::Device;
use disagg_transport::native::keeping_signal_handlers;

use super::faults::Faults;
use super::object::Object;
use super::queue::Queue;
use super::{Completion, Domain, Key, Nic, Registration};
use crate::sys::*;

/// The most pieces of one write. No provider takes more.
pub const MAX_PIECES: usize = 4;
/// EFA's names have 32 bytes, and shm's are short strings.
const MAX_NAME_BYTES: usize = 256;
/// Enough for a full queue, of failures too. A peer that goes on writing must not hold up the close.
const MAX_DRAINING_POLLS: usize = 4096;

/// Bytes that are contiguous at both ends.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    /// Which registration, as [`Endpoint::adopt`] numbered it.
    pub from: usize,
    pub offset: u64,
    pub to: Key,
    pub len: u64,
}

/// Dropping it discards its writes, and may block.
pub struct Endpoint {
    pub(super) object: Object<fid_ep>,
    queue: Queue,
    faults: Option<Faults>,
    addresses: Object<fid_av>,
    peer: Option<u64>,
    /// A provider may use a write's context until it ends.
    contexts: Box<[UnsafeCell<fi_context>]>,
    /// All that its writes may read, and what is registered for it alone.
    memory: Vec<Arc<Registration>>,
    /// Where that lies, if any of it is on a GPU.
    device: Device,
    domain: Arc<Domain>,
    /// See [`Endpoint::hold_until_closed`].
    close_guard: Option<Arc<dyn Any + Send + Sync>>,
}

impl Endpoint {
    /// `depth` writes, ours or the peer's, may be in flight or wait in its queue.
    pub fn open(domain: &Arc<Domain>, device: Device, depth: usize) -> Result<Self> {
        let nic = &domain.nic;
        let raw = domain.object.raw();
        let _current = device.enter()?;
        // SAFETY: the domain is open, and the fields' order closes the endpoint before what it is bound to.
        keeping_signal_handlers(|| unsafe {
            let api = nic.api();
            let operations = &*(*raw).ops;
            let mut attributes = fi_av_attr { kind: nic.av_type, count: 2, ..Default::default() };
            let open = |out| (operations.av_open)(raw, &raw mut attributes, out, null_mut());
            let addresses = Object::open(api, "fi_av_open", open)?;
            let queue = Queue::open(domain, depth)?;
            let faults = if nic.is_efa() { Some(Faults::open(domain)?) } else { None };
            let open = |out| (operations.endpoint)(raw, nic.info(), out, null_mut());
            let mut endpoint = Self {
                object: Object::open(api, "fi_endpoint", open)?,
                queue,
                faults,
                addresses,
                peer: None,
                contexts: (0..depth).map(|_| UnsafeCell::default()).collect(),
                memory: Vec::new(),
                device,
                domain: domain.clone(),
                close_guard: None,
            };
            if nic.is_efa() {
                endpoint.keep_to_the_card()?;
            }
            api.check("fi_ep_bind", endpoint.object.bind(&endpoint.addresses, 0))?;
            api.check("fi_ep_bind", endpoint.object.bind(&endpoint.queue.object, FI_TRANSMIT | FI_RECV))?;
            if let Some(faults) = &endpoint.faults {
                api.check("fi_ep_bind", endpoint.object.bind(&faults.object, 0))?;
            }
            api.check("fi_enable", endpoint.object.control(FI_ENABLE, null_mut()))?;
            // EFA posts its receive buffers in the first poll. A peer that sent before that could not close.
            endpoint.poll(|_| Err(error!(Device, "libfabric reports a write on a new endpoint")))?;
            Ok(endpoint)
        })
    }

    /// Stops EFA from copying by `cudaMemcpy`, which waits for the engine's streams. Old versions know neither
    /// option.
    fn keep_to_the_card(&self) -> Result<()> {
        let forbid = |option: c_int| {
            let permitted = std::ptr::from_ref(&false).cast();
            // SAFETY: the endpoint is open, and both options take a `bool`.
            unsafe {
                ((*(*self.object.raw()).ops).setopt)(self.object.fid(), FI_OPT_ENDPOINT, option, permitted, 1)
            }
        };
        forbid(FI_OPT_SHARED_MEMORY_PERMITTED);
        ensure!(
            !self.device.is_gpu() || forbid(FI_OPT_CUDA_API_PERMITTED) != -FI_EOPNOTSUPP,
            Device,
            "the card cannot reach GPU memory; it needs an instance type and a driver with GPUDirect RDMA"
        );
        Ok(())
    }

    /// What the peer needs in order to [`connect`](Self::connect).
    pub fn name(&self) -> Result<Vec<u8>> {
        let mut name = vec![0_u8; MAX_NAME_BYTES];
        let mut len = MAX_NAME_BYTES;
        // SAFETY: the endpoint is open, and the buffer is as long as we say.
        let result = unsafe {
            ((*(*self.object.raw()).cm).getname)(self.object.fid(), name.as_mut_ptr().cast(), &raw mut len)
        };
        self.domain.nic.api().check("fi_getname", result)?;
        name.truncate(len);
        Ok(name)
    }

    pub fn connect(&mut self, name: &[u8]) -> Result<()> {
        ensure!(name.len() <= MAX_NAME_BYTES, Protocol, "the peer's libfabric address is too long");
        // A provider reads as much as its own format takes, or up to a zero.
        let mut padded = [0_u64; MAX_NAME_BYTES / 8 + 1];
        let mut peer = u64::MAX;
        let raw = self.addresses.raw();
        let start = padded.as_mut_ptr().cast::<u8>();
        // SAFETY: the name fits, and the vector is open and takes one address.
        let inserted = unsafe {
            start.copy_from_nonoverlapping(name.as_ptr(), name.len());
            ((*(*raw).ops).insert)(raw, start.cast(), 1, &raw mut peer, 0, null_mut())
        };
        ensure!(inserted == 1, Protocol, "libfabric does not accept the peer's address");
        self.peer = Some(peer);
        Ok(())
    }

    /// Keeps memory registered until the endpoint is closed, and gives it the next number.
    pub fn adopt(&mut self, memory: Arc<Registration>) -> Result<usize> {
        ensure!(Arc::ptr_eq(&memory.domain, &self.domain), Invalid, "the memory belongs to another NIC");
        self.memory.push(memory.clone());
        if self.domain.nic.binds_registrations() {
            memory.bind(self)?;
        }
        Ok(self.memory.len() - 1)
    }

    /// `close_guard` is dropped once the endpoint is closed, and never if the provider refuses that.
    pub fn hold_until_closed(&mut self, close_guard: Arc<dyn Any + Send + Sync>) {
        self.close_guard = Some(close_guard);
    }

    /// Starts a write, unless the provider has no room for it now. Returns whether it did.
    ///
    /// `place` must be below the depth, and is taken until the write is [sent](Completion::Sent). The peer gets
    /// `data` with its completion. A write without `data` counts as sent only once it has been delivered.
    pub fn write(&mut self, pieces: &[Piece], place: usize, data: Option<u32>) -> Result<bool> {
        let invalid = || error!(Invalid, "a write lies outside the endpoint's memory or limits");
        let mut from = [iovec::default(); MAX_PIECES];
        let mut to = [fi_rma_iov::default(); MAX_PIECES];
        let mut descriptors = [null_mut(); MAX_PIECES];
        for (index, piece) in pieces.iter().enumerate() {
            let memory = self.memory.get(piece.from).ok_or_else(invalid)?;
            let is_inside = piece.offset.checked_add(piece.len).is_some_and(|end| end <= memory.len());
            if index >= MAX_PIECES || !is_inside {
                return Err(invalid());
            }
            let len = piece.len as usize;
            let start = memory.region.as_ptr().wrapping_add(piece.offset as usize);
            from[index] = iovec { iov_base: start.cast(), iov_len: len };
            to[index] = fi_rma_iov { addr: piece.to.base, len, key: piece.to.key };
            descriptors[index] = memory.descriptor();
        }
        let message = fi_msg_rma {
            msg_iov: from.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: pieces.len(),
            addr: self.peer.ok_or_else(invalid)?,
            rma_iov: to.as_ptr(),
            rma_iov_count: pieces.len(),
            context: self.contexts.get(place).ok_or_else(invalid)?.get().cast(),
            data: data.unwrap_or(0).into(),
        };
        let raw = self.object.raw();
        let flags = FI_COMPLETION | if data.is_some() { FI_REMOTE_CQ_DATA } else { FI_DELIVERY_COMPLETE };
        // SAFETY: the lists are read during the call. The bytes and the context live as long as the endpoint.
        let result = unsafe { ((*(*raw).rma).writemsg)(raw, &raw const message, flags) } as c_int;
        if result == -FI_EAGAIN {
            return Ok(false);
        }
        self.domain.nic.api().check("fi_writemsg", result)?;
        Ok(true)
    }

    /// Lets the provider work, and says whether any write has ended.
    pub fn poll(&mut self, mut each: impl FnMut(Completion) -> Result<()>) -> Result<bool> {
        let first = self.contexts.as_ptr().addr();
        let worked = self.queue.read(|entry| {
            // Providers differ in how they flag the peer's writes, but not ours.
            each(match entry.flags & FI_WRITE {
                0 => Completion::Arrived(entry.data as u32),
                _ => Completion::Sent(entry.op_context.addr().wrapping_sub(first) / size_of::<fi_context>()),
            })
        })?;
        if !worked && let Some(faults) = &mut self.faults {
            faults.check()?;
        }
        Ok(worked)
    }

    /// RxM crashes if it is closed with a receive completion unread: it posts the buffer to the connection that it has
    /// just freed.
    fn drain(&mut self) {
        for _ in 0..MAX_DRAINING_POLLS {
            if self.poll(|_| Ok(())) == Ok(false) {
                return;
            }
        }
    }

    /// The descriptor that announces work, if the provider has one.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.queue.events()
    }

    /// Whether that descriptor will announce the next work.
    pub fn may_sleep(&self) -> bool {
        self.queue.may_sleep()
    }

    pub fn nic(&self) -> &Nic {
        self.domain.nic()
    }

    /// The GPU whose context must be current in calls that move bytes, or the host.
    pub fn device(&self) -> Device {
        self.device
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _current = self.device.enter();
        if self.domain.nic.is_under_rxm() && self.peer.is_some() {
            self.drain();
        }
        let regions = Vec::from_iter(self.memory.iter().map(|memory| memory.region.clone()));
        // An endpoint does not close while registrations are bound to it. Their memory must outlive both.
        if self.domain.nic.binds_registrations() {
            self.memory.clear();
        }
        let is_closed = self.object.close();
        self.memory.clear();
        if !is_closed {
            tracing::error!("a link's memory stays allocated, since libfabric does not close its endpoint");
            let contexts = std::mem::take(&mut self.contexts);
            std::mem::forget((regions, contexts, self.domain.clone(), self.close_guard.take()));
        }
    }
}
