//! What a network card needs in order to reach GPU memory.

use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use disagg_core::{Result, ensure};

use super::context::Gpu;
use super::driver::{self, cu};

pub(crate) fn pci_address(ordinal: u32) -> Result<String> {
    let mut text = [0_u8; 32];
    // SAFETY: the buffer is as long as we say.
    unsafe { cu!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 32, Gpu::get(ordinal)?.device))? };
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
}

/// `addresses` must be aligned to the host's pages.
pub(crate) fn dma_buf(ordinal: u32, addresses: Range<u64>) -> Result<OwnedFd> {
    let gpu = Gpu::get(ordinal)?;
    let supported = gpu.attribute(driver::ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0;
    ensure!(supported, Unavailable, "dma-bufs need Linux 5.12 and NVIDIA's open kernel modules");
    let _current = gpu.enter()?;
    let mut file = -1;
    let len = (addresses.end - addresses.start) as usize;
    let kind = driver::RANGE_HANDLE_DMA_BUF;
    // SAFETY: for this kind the driver writes one new file descriptor, which is then ours.
    unsafe {
        cu!(cuMemGetHandleForAddressRange((&raw mut file).cast(), addresses.start, len, kind, 0))?;
        Ok(OwnedFd::from_raw_fd(file))
    }
}

/// A GPU that neither orders remote writes nor offers the call has them ordered by its next kernel launch.
pub(crate) fn flush_remote_writes(ordinal: u32) -> Result<()> {
    use sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as FROM_HOST;
    use sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as TO_OWNER;
    use sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;

    let gpu = Gpu::get(ordinal)?;
    if gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING as u32)?
        >= TO_OWNER as i32
        || gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS as u32)?
            & FROM_HOST as i32
            == 0
    {
        return Ok(());
    }
    let _current = gpu.enter()?;
    // SAFETY: the call takes no memory.
    unsafe { cu!(cuFlushGPUDirectRDMAWrites(CURRENT, TO_OWNER)) }
}
