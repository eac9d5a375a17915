//! Streams and events: how an engine says that its kernels have written, or are done with, some pages.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use disagg_core::Result;
use disagg_core::request::Signal;
use parking_lot::Mutex;

use super::context::{Gpu, OnDrop};
use super::driver::{self, Status, cu};
use crate::{Device, ProgressWord, Region};

/// A stream of a GPU's primary context.
pub struct CudaStream {
    pub(super) gpu: &'static Gpu,
    handle: usize,
    _owner: Option<OnDrop>,
    /// What queued or captured work may still touch, by its addresses. It is dropped after the owner.
    kept: Mutex<BTreeMap<(u64, u64), Region>>,
}

impl CudaStream {
    /// A new non-blocking stream. Dropping it waits for its work.
    ///
    /// # Errors
    /// If the GPU is not there.
    pub fn new(ordinal: u32) -> Result<Self> {
        Self::with_priority(ordinal, 0)
    }

    /// The blocks of a stream with a lower number start first.
    pub(super) fn with_priority(ordinal: u32, priority: i32) -> Result<Self> {
        let gpu = Gpu::get(ordinal)?;
        let _current = gpu.enter()?;
        let mut stream = null_mut();
        // SAFETY: the pointer is valid.
        unsafe {
            cu!(cuStreamCreateWithPriority(
                &mut stream,
                sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
                priority
            ))?
        };
        let handle = stream.expose_provenance();
        // SAFETY: the guard runs once, when nothing else has the stream.
        let owner = OnDrop::new(gpu, move || unsafe {
            driver::cuStreamSynchronize(pointer(handle));
            driver::cuStreamDestroy_v2(pointer(handle));
        });
        Ok(Self { gpu, handle, _owner: Some(owner), kept: Mutex::default() })
    }

    /// The engine's own stream: a `CUstream` or `cudaStream_t`. It is not destroyed on drop.
    ///
    /// # Safety
    /// `stream` must belong to that GPU's primary context and outlive the result. The result, or each word
    /// that it [bumps](Self::bump), must outlive the kernels and graphs that do the bumping.
    ///
    /// # Errors
    /// If the GPU is not there.
    pub unsafe fn from_raw(ordinal: u32, stream: *mut c_void) -> Result<Self> {
        Ok(Self {
            gpu: Gpu::get(ordinal)?,
            handle: stream.expose_provenance(),
            _owner: None,
            kept: Mutex::default(),
        })
    }

    /// The `CUstream`, for launching kernels on it.
    pub fn as_raw(&self) -> *mut c_void {
        pointer(self.handle)
    }

    /// An event that fires when the work queued so far has ended. It cannot be used inside a graph capture.
    ///
    /// # Errors
    /// If the device fails.
    pub fn record(&self) -> Result<CudaEvent> {
        let event = CudaEvent::new(self.gpu)?;
        let _current = self.gpu.enter()?;
        event.record_on(self).map(|()| event)
    }

    /// Queues a bump of `word` after the work queued so far. A graph may capture it.
    ///
    /// # Errors
    /// If the word was made for another device, or the device fails.
    pub fn bump(&self, word: &ProgressWord) -> Result<()> {
        let _current = self.gpu.enter()?;
        let address = word.address(Device::Cuda(self.gpu.ordinal))?;
        self.keep(&word.0);
        // SAFETY: the kernel takes one address, of a word that this stream now keeps alive.
        unsafe { self.gpu.bump.launch(self.raw(), 1, 1, [address]) }
    }

    pub(super) fn keep(&self, region: &Region) {
        self.kept.lock().entry((region.addresses().start, region.len())).or_insert_with(|| region.clone());
    }

    pub(super) fn raw(&self) -> sys::CUstream {
        pointer(self.handle)
    }
}

/// A point in a stream. As a [`Signal`] it holds back a slice or a grant until the stream gets there.
#[derive(Clone)]
pub struct CudaEvent {
    gpu: &'static Gpu,
    handle: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl CudaEvent {
    /// The engine's own event, a `CUevent` or `cudaEvent_t`, which has been recorded. It is not destroyed on drop.
    ///
    /// # Safety
    /// `event` must belong to that GPU's primary context, and live as long as `owner`.
    ///
    /// # Errors
    /// If the GPU is not there.
    pub unsafe fn from_raw(ordinal: u32, event: *mut c_void, owner: impl Any + Send + Sync) -> Result<Self> {
        Ok(Self { gpu: Gpu::get(ordinal)?, handle: event.expose_provenance(), _owner: Arc::new(owner) })
    }

    pub(super) fn new(gpu: &'static Gpu) -> Result<Self> {
        let _current = gpu.enter()?;
        let mut event = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { cu!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        let handle = event.expose_provenance();
        // SAFETY: the guard runs once, when no clone is left. An event may be destroyed before it fires.
        let owner = OnDrop::new(gpu, move || _ = unsafe { driver::cuEventDestroy_v2(pointer(handle)) });
        Ok(Self { gpu, handle, _owner: Arc::new(owner) })
    }

    /// The GPU must be current.
    pub(super) fn record_on(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu!(cuEventRecord(pointer(self.handle), stream.raw())) }
    }

    /// Has `stream` wait for it. The GPU must be current.
    pub(super) fn hold_back(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu!(cuStreamWaitEvent(stream.raw(), pointer(self.handle), 0)) }
    }

    /// Whether `gpu`, which must be current, has yet to reach it. An event that a graph has captured fails this test,
    /// and must: waiting for it would draw our stream into the capture.
    pub(super) fn is_pending_on(&self, gpu: &Gpu) -> bool {
        self.gpu.ordinal == gpu.ordinal && self.has_fired() == Ok(false)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.handle == other.handle
    }

    /// The GPU must be current.
    pub(super) fn has_fired(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        match unsafe { driver::cuEventQuery(pointer(self.handle)) } {
            Status::NOT_READY => Ok(false),
            status => status.check("cuEventQuery").map(|()| true),
        }
    }
}

impl Signal for CudaEvent {
    fn fired(&self) -> Result<bool> {
        let _current = self.gpu.enter()?;
        self.has_fired()
    }

    fn stream_event(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

fn pointer<T>(handle: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(handle)
}

impl std::fmt::Debug for CudaStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CudaStream").field("handle", &self.handle).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for CudaEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CudaEvent").field("handle", &self.handle).finish_non_exhaustive()
    }
}
