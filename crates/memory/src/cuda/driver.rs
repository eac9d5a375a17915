//! The driver's calls, over cudarc's types.
//!
//! cudarc's own functions give the driver's code as a Rust enum, so a code that is newer than the bindings would be
//! undefined behaviour. Here whatever the driver writes is a plain number. Each call is looked up when it is first
//! made, so neither the engine's choice of cudarc's version and linking nor the driver's age matters.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::*;
use disagg_core::{Result, error};

/// A `CUresult`, known or not.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(u32);

impl Status {
    pub const SUCCESS: Self = Self(CUresult::CUDA_SUCCESS as u32);
    pub const NOT_READY: Self = Self(CUresult::CUDA_ERROR_NOT_READY as u32);
    const OUT_OF_MEMORY: Self = Self(CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32);
    /// Ours, for a call that the driver lacks.
    const MISSING: Self = Self(u32::MAX);

    pub fn check(self, call: &str) -> Result<()> {
        match self {
            Self::SUCCESS => Ok(()),
            Self::OUT_OF_MEMORY => Err(error!(Exhausted, "{call} failed: out of memory")),
            Self::MISSING => Err(error!(Unavailable, "the NVIDIA driver has no {call}; upgrade it")),
            _ => Err(error!(Device, "{call} failed: {}", self.name())),
        }
    }

    fn name(self) -> String {
        let mut name = std::ptr::null();
        // SAFETY: the pointer is valid, and the driver leaves a static string or null there.
        unsafe {
            cuGetErrorName(self, &mut name);
            if name.is_null() {
                return format!("CUDA error {}", self.0);
            }
            CStr::from_ptr(name).to_string_lossy().into_owned()
        }
    }
}

/// Makes a driver call and names it in the error. The caller supplies the `unsafe` block and its reason.
macro_rules! cu {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::$call($($argument),*).check(stringify!($call))
    };
}
pub(super) use cu;

pub(super) fn is_installed() -> bool {
    library().is_some()
}

/// It is never unloaded. If the engine has loaded or linked the driver, this is the same copy.
fn library() -> Option<*mut c_void> {
    static HANDLE: OnceLock<Option<usize>> = OnceLock::new();
    let open = |name: &CStr| {
        // SAFETY: the name ends with a zero, and loading the driver runs only its own initialisers.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) };
        if handle.is_null() { None } else { Some(handle.expose_provenance()) }
    };
    let handle = HANDLE.get_or_init(|| [c"libcuda.so.1", c"libcuda.so"].into_iter().find_map(open));
    handle.map(std::ptr::with_exposed_provenance_mut)
}

/// # Safety
/// `name` must end with a zero, and `F` be a pointer to a function of that call's signature.
unsafe fn look_up<F>(name: &str) -> Option<F> {
    // SAFETY: the library stays open, and the rest is the caller's promise. Null becomes `None`.
    unsafe { std::mem::transmute_copy(&libc::dlsym(library()?, name.as_ptr().cast())) }
}

/// A `CUmemLocation`, whose fields cudarc spells differently from version to version.
#[derive(Default)]
#[repr(C)]
pub(super) struct Location {
    pub kind: u32,
    pub id: CUdevice,
}

/// A `CUmemAllocationProp`, which the driver also writes.
#[derive(Default)]
#[repr(C)]
pub(super) struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub windows_metadata: usize,
    pub compression: u8,
    pub rdma_capable: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    pub location: Location,
    pub flags: CUmemAccess_flags,
}

/// A `CUmemcpyAttributes`, which the oldest bindings lack.
#[repr(C)]
pub(super) struct CopyAttributes {
    pub source_order: u32,
    pub source_hint: Location,
    pub target_hint: Location,
    pub flags: u32,
}

const _: () = {
    assert!(size_of::<AllocationProperties>() == size_of::<CUmemAllocationProp>());
    assert!(size_of::<Access>() == size_of::<CUmemAccessDesc>());
};

// The oldest bindings lack these two.
pub(super) const ATTRIBUTE_DMA_BUF_SUPPORTED: u32 = 124;
pub(super) const ATTRIBUTE_MPS_ENABLED: u32 = 133;
pub(super) const RANGE_HANDLE_DMA_BUF: u32 = 1;

macro_rules! calls {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        $(#[$attribute])*
        pub(super) unsafe fn $name($($argument: $kind),*) -> Status {
            static CALL: OnceLock<Option<unsafe extern "C" fn($($kind),*) -> Status>> = OnceLock::new();
            // SAFETY: the signature is that of `cuda.h`, and the caller vouches for the arguments.
            unsafe {
                match CALL.get_or_init(|| look_up(concat!(stringify!($name), "\0"))) {
                    Some(call) => call($($argument),*),
                    None => Status::MISSING,
                }
            }
        }
    )*};
}

/// The same, for calls whose arguments are cudarc's own. The compiler compares the two signatures.
macro_rules! calls_as_in_cudarc {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        const _: unsafe fn($($kind),*) -> CUresult = cudarc::driver::sys::$name;
        calls! { $(#[$attribute])* fn $name($($argument: $kind),*); }
    )*};
}

calls! {
    fn cuGetErrorName(status: Status, name: *mut *const c_char);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: CUdevice);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    fn cuStreamGetGreenCtx(stream: CUstream, context: *mut *mut c_void);
    fn cuMemCreate(handle: *mut u64, len: usize, properties: *const AllocationProperties, flags: u64);
    fn cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const AllocationProperties, kind: u32);
    fn cuMemGetAllocationPropertiesFromHandle(properties: *mut AllocationProperties, handle: u64);
    fn cuMemSetAccess(start: u64, len: usize, access: *const Access, count: usize);
    fn cuMemcpyBatchAsync_v2(
        targets: *const u64, sources: *const u64, lengths: *const usize, count: usize,
        attributes: *const CopyAttributes, first_runs: *const usize, attribute_count: usize, stream: CUstream
    );
    fn cuMemGetHandleForAddressRange(handle: *mut c_void, start: u64, len: usize, kind: u32, flags: u64);
}

calls_as_in_cudarc! {
    fn cuInit(flags: u32);
    fn cuDriverGetVersion(version: *mut i32);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    fn cuDeviceGetPCIBusId(text: *mut c_char, len: i32, device: CUdevice);
    fn cuDeviceCanAccessPeer(reachable: *mut i32, device: CUdevice, peer: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);

    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxSynchronize();
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);

    fn cuLinkCreate_v2(count: u32, options: *mut CUjit_option, values: *mut *mut c_void, link: *mut CUlinkState);
    fn cuLinkAddData_v2(
        link: CUlinkState, kind: CUjitInputType, data: *mut c_void, len: usize, name: *const c_char,
        count: u32, options: *mut CUjit_option, values: *mut *mut c_void
    );
    fn cuLinkComplete(link: CUlinkState, image: *mut *mut c_void, len: *mut usize);
    fn cuLinkDestroy(link: CUlinkState);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuModuleUnload(module: CUmodule);
    fn cuLaunchKernel(
        function: CUfunction, blocks_x: u32, blocks_y: u32, blocks_z: u32, threads_x: u32, threads_y: u32,
        threads_z: u32, shared_bytes: u32, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );

    fn cuStreamCreate(stream: *mut CUstream, flags: u32);
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: i32);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuEventCreate(event: *mut CUevent, flags: u32);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventDestroy_v2(event: CUevent);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(start: *mut u64, len: usize);
    fn cuMemFree_v2(start: u64);
    fn cuMemAddressReserve(start: *mut u64, len: usize, alignment: usize, hint: u64, flags: u64);
    fn cuMemAddressFree(start: u64, len: usize);
    fn cuMemMap(start: u64, len: usize, offset: usize, handle: u64, flags: u64);
    fn cuMemUnmap(start: u64, len: usize);
    fn cuMemRetainAllocationHandle(handle: *mut u64, address: *mut c_void);
    fn cuMemRelease(handle: u64);
    fn cuMemGetAddressRange_v2(start: *mut u64, len: *mut usize, address: u64);
    fn cuPointerGetAttributes(count: u32, names: *mut CUpointer_attribute, values: *mut *mut c_void, address: u64);
    fn cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: u32);
    fn cuMemHostGetDevicePointer_v2(address: *mut u64, start: *mut c_void, flags: u32);
    fn cuMemHostUnregister(start: *mut c_void);
    fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: CUstream);
    fn cuMemsetD8Async(start: u64, byte: u8, len: usize, stream: CUstream);

    fn cuMemExportToShareableHandle(file: *mut c_void, handle: u64, kind: CUmemAllocationHandleType, flags: u64);
    fn cuMemImportFromShareableHandle(handle: *mut u64, file: *mut c_void, kind: CUmemAllocationHandleType);
    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, start: u64);
    fn cuIpcOpenMemHandle_v2(start: *mut u64, handle: CUipcMemHandle, flags: u32);
    fn cuIpcCloseMemHandle(start: u64);
    fn cuFlushGPUDirectRDMAWrites(target: CUflushGPUDirectRDMAWritesTarget, scope: CUflushGPUDirectRDMAWritesScope);

    #[cfg(feature = "testing")]
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    #[cfg(feature = "testing")]
    fn cuStreamEndCapture(stream: CUstream, template: *mut CUgraph);
    #[cfg(feature = "testing")]
    fn cuGraphInstantiateWithFlags(graph: *mut CUgraphExec, template: CUgraph, flags: u64);
    #[cfg(feature = "testing")]
    fn cuGraphLaunch(graph: CUgraphExec, stream: CUstream);
    #[cfg(feature = "testing")]
    fn cuGraphDestroy(template: CUgraph);
    #[cfg(feature = "testing")]
    fn cuGraphExecDestroy(graph: CUgraphExec);
}
