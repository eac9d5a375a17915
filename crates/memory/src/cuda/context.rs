//! The driver, each GPU's primary context, and our kernels in it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use disagg_core::{Error, ErrorKind, Result, ensure};
use parking_lot::Mutex;

use super::barrier::Barrier;
use super::driver::{self, cu};
use super::queued::Rounds;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const COMPRESSION_PTX: &str = concat!(include_str!("compression.ptx"), "\0");
const OLDEST_DRIVER: i32 = 12_000;
const OLDEST_DRIVER_WITH_BATCHES: i32 = 13_000;

pub(crate) fn device_count() -> Result<u32> {
    static COUNT: OnceLock<Result<u32>> = OnceLock::new();
    let count = || {
        let mut version = 0;
        let mut count = 0;
        ensure!(driver::is_installed(), Unavailable, "libcuda.so.1 is not installed");
        // SAFETY: the calls get valid pointers.
        unsafe {
            cu!(cuDriverGetVersion(&mut version))?;
            ensure!(version >= OLDEST_DRIVER, Unavailable, "the NVIDIA driver is older than CUDA 12");
            cu!(cuInit(0))?;
            cu!(cuDeviceGetCount(&mut count))?;
        }
        ensure!(count > 0, Unavailable, "the driver lists none");
        Ok(count as u32)
    };
    COUNT
        .get_or_init(|| count().map_err(|cause| Error::new(ErrorKind::Unavailable, cause).context("no GPU")))
        .clone()
}

pub(crate) fn enter(ordinal: u32) -> Result<Current> {
    Gpu::get(ordinal)?.enter()
}

pub(crate) fn free_bytes(ordinal: u32) -> Result<u64> {
    let _current = Gpu::get(ordinal)?.enter()?;
    let mut free = 0;
    let mut total = 0;
    // SAFETY: both pointers are valid.
    unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
    Ok(free as u64)
}

/// The ordinal's UUID, and its handle.
pub(super) fn identify(ordinal: u32) -> Result<([u8; 16], sys::CUdevice)> {
    let mut device = 0;
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: both pointers are valid.
    unsafe {
        cu!(cuDeviceGet(&mut device, ordinal as i32))?;
        cu!(cuDeviceGetUuid_v2(&mut uuid, device))?;
    }
    Ok((uuid.bytes.map(|byte| byte as u8), device))
}

/// One GPU. It is set up on first use and kept for the life of the process, like the runtime's own.
pub(super) struct Gpu {
    pub ordinal: u32,
    pub device: sys::CUdevice,
    pub uuid: [u8; 16],
    /// Whether the driver takes a list of copies in one call.
    pub copies_in_batches: bool,
    context: sys::CUcontext,
    pub fetch_table: Kernel,
    pub copy_bands: Kernel,
    pub copy_few_bands: Kernel,
    pub compress_chunks: Kernel,
    pub expand_chunks: Kernel,
    pub pass_gate: Kernel,
    pub sum_cells: Kernel,
    pub bump: Kernel,
    #[cfg(feature = "testing")]
    pub keep_busy: Kernel,
    /// For the blocking reads and writes of a region.
    pub service: sys::CUstream,
    pub barrier: Barrier,
    pub rounds: Rounds,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Sync for Gpu {}

#[derive(Clone, Copy)]
pub(super) struct Kernel(sys::CUfunction);

impl Gpu {
    pub fn get(ordinal: u32) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<u32, &Gpu>> = Mutex::new(BTreeMap::new());
        let count = device_count()?;
        ensure!(ordinal < count, Unavailable, "there is no GPU {ordinal}; this process sees {count}");
        let mut gpus = GPUS.lock();
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(gpus.entry(ordinal).or_insert(gpu))
    }

    fn open(ordinal: u32) -> Result<Self> {
        let (uuid, device) = identify(ordinal)?;
        let mut context = null_mut();
        let mut module = null_mut();
        let mut compression = null_mut();
        let mut service = null_mut();
        let mut version = 0;
        // SAFETY: every pointer is valid, the PTX ends with a zero, and nothing made here is ever destroyed.
        unsafe {
            cu!(cuDriverGetVersion(&mut version))?;
            cu!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            let _current = Current::new(context)?;
            cu!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            cu!(cuModuleLoadData(&mut compression, COMPRESSION_PTX.as_ptr().cast()))?;
            cu!(cuStreamCreate(&mut service, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let kernel_in = |module, name: &CStr| {
                let mut function = null_mut();
                cu!(cuModuleGetFunction(&mut function, module, name.as_ptr())).map(|()| Kernel(function))
            };
            let kernel = |name| kernel_in(module, name);
            let keep_busy = kernel(c"keep_busy")?;
            // The thread that frees memory after queued work must stop before the driver's own exit handlers run.
            crate::process::precede_exit_handlers();
            Ok(Self {
                ordinal,
                device,
                uuid,
                copies_in_batches: version >= OLDEST_DRIVER_WITH_BATCHES,
                context,
                fetch_table: kernel(c"fetch_table")?,
                copy_bands: kernel(c"copy_bands")?,
                copy_few_bands: kernel(c"copy_few_bands")?,
                compress_chunks: kernel_in(compression, c"compress_chunks")?,
                expand_chunks: kernel_in(compression, c"expand_chunks")?,
                pass_gate: kernel(c"pass_gate")?,
                sum_cells: kernel(c"sum_cells")?,
                bump: kernel(c"bump")?,
                #[cfg(feature = "testing")]
                keep_busy,
                service,
                barrier: Barrier::find(service, keep_busy),
                rounds: Rounds::default(),
            })
        }
    }

    pub fn attribute(&self, attribute: u32) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is valid.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value)
    }

    /// Fails if the calling thread works on this GPU in a context whose streams the barrier cannot see.
    pub fn check_no_other_context(&self) -> Result<()> {
        let mut current = null_mut();
        let mut device = 0;
        let mut green = null_mut();
        // SAFETY: every pointer is valid. The null stream stands for the current context.
        unsafe {
            cu!(cuCtxGetCurrent(&mut current))?;
            if current.is_null() || current == self.context {
                return Ok(());
            }
            cu!(cuCtxGetDevice(&mut device))?;
            // A driver without this call has no green contexts.
            driver::cuStreamGetGreenCtx(null_mut(), &mut green);
        }
        let is_seen = device != self.device || !green.is_null();
        ensure!(is_seen, Invalid, "this thread's CUDA context is not GPU {}'s primary one", self.ordinal);
        Ok(())
    }

    /// Makes this GPU the thread's current one until the guard is dropped.
    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the context is retained for good.
        unsafe { Current::new(self.context) }
    }
}

impl Kernel {
    /// # Safety
    /// The GPU must be current, and `arguments` be the kernel's, with addresses that stay valid while it runs.
    pub unsafe fn launch<const N: usize>(
        self,
        stream: sys::CUstream,
        blocks: u32,
        threads: u32,
        mut arguments: [u64; N],
    ) -> Result<()> {
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast::<c_void>());
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(stream, blocks, threads, &mut pointers) }
    }

    /// The same, for arguments of any type.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), with a pointer to each argument.
    pub unsafe fn launch_with(
        self,
        stream: sys::CUstream,
        blocks: u32,
        threads: u32,
        pointers: &mut [*mut c_void],
    ) -> Result<()> {
        // SAFETY: the caller's promise; the driver copies the arguments before it returns.
        unsafe {
            cu!(cuLaunchKernel(
                self.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                pointers.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}

/// Leaves the calling thread, which may be the engine's, as it was found.
pub(crate) struct Current {
    capture_mode: u32,
    same_thread: PhantomData<*const ()>,
}

impl Current {
    /// # Safety
    /// `context` must be live.
    unsafe fn new(context: sys::CUcontext) -> Result<Self> {
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the caller's promise, and the pointer is valid.
        unsafe {
            cu!(cuCtxPushCurrent_v2(context))?;
            driver::cuThreadExchangeStreamCaptureMode(&mut capture_mode);
        }
        Ok(Self { capture_mode, same_thread: PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it undoes `new`, on the same thread.
        unsafe {
            driver::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            driver::cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

/// Runs a driver call with its GPU current when dropped: the owner of whatever the call frees.
pub(super) struct OnDrop {
    gpu: &'static Gpu,
    free: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl OnDrop {
    pub fn new(gpu: &'static Gpu, free: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { gpu, free: Some(Box::new(free)) }
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some(free) = self.free.take()
            && let Ok(_current) = self.gpu.enter()
        {
            free();
        }
    }
}
