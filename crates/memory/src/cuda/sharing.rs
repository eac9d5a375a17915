//! Exporting GPU memory to another process, and importing it there.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::without_provenance_mut;

use cudarc::driver::sys;
use disagg_core::{Error, ErrorKind, Result, ensure, error};

use super::context::{Gpu, OnDrop, device_count, identify};
use super::driver::{self, AllocationProperties, cu};
use super::memory::{FILE_HANDLE, Handle, map_chunks};
use crate::share::{CudaBacking, Files};
use crate::{Device, Region};

/// Gives the backing, the region's offset in it, and the files.
pub(crate) fn export(ordinal: u32, region: &Region) -> Result<(CudaBacking, u64, Files)> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    let addresses = region.addresses();
    let (first, size) = allocation_at(addresses.start)?;
    let offset = addresses.start - first;
    if retain(first).is_err() {
        ensure!(
            addresses.end <= first + size,
            Unavailable,
            "the GPU memory spans several cudaMalloc allocations"
        );
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is valid, and the address starts a live allocation.
        unsafe { cu!(cuIpcGetMemHandle(&mut handle, first)) }
            .map_err(|cause| Error::new(ErrorKind::Unavailable, cause))?;
        let backing =
            CudaBacking::Ipc { gpu: gpu.uuid, handle: handle.reserved.map(|byte| byte as u8).into() };
        return Ok((backing, offset, Box::new(std::iter::empty())));
    }
    let mut chunks = Vec::new();
    let mut at = first;
    while at < addresses.end {
        let (start, size) = allocation_at(at)?;
        ensure!(start == at && size > 0, Unavailable, "the GPU memory is not made of whole VMM allocations");
        ensure!(
            is_shareable(&retain(at)?)?,
            Unavailable,
            "the GPU memory was made by cuMemCreate without a POSIX file handle"
        );
        chunks.push((at, size));
        at += size;
    }
    let backing = CudaBacking::Vmm { gpu: gpu.uuid, chunks: chunks.iter().map(|chunk| chunk.1).collect() };
    Ok((backing, offset, Box::new(chunks.into_iter().map(move |(start, _)| file_of(gpu, start)))))
}

/// A driver before 12.3 does not know the attribute, and cannot tell.
pub(crate) fn is_under_mps(ordinal: u32) -> Result<bool> {
    Ok(Gpu::get(ordinal)?.attribute(driver::ATTRIBUTE_MPS_ENABLED).is_ok_and(|enabled| enabled != 0))
}

/// Maps the whole backing.
pub(crate) fn import(
    ordinal: u32,
    backing: &CudaBacking,
    next_file: &mut dyn FnMut() -> Result<OwnedFd>,
) -> Result<Region> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    let (CudaBacking::Ipc { gpu: owner, .. } | CudaBacking::Vmm { gpu: owner, .. }) = backing;
    check_reachable(gpu, owner)?;
    let region = map_backing(gpu, backing, next_file)?;
    Ok(if *owner == gpu.uuid { region } else { region.on_another_gpu() })
}

/// The GPU must be current.
fn map_backing(
    gpu: &'static Gpu,
    backing: &CudaBacking,
    next_file: &mut dyn FnMut() -> Result<OwnedFd>,
) -> Result<Region> {
    match backing {
        CudaBacking::Vmm { chunks, .. } => map_chunks(gpu, chunks, |_| {
            let file = next_file()?;
            let mut handle = 0;
            let as_pointer = without_provenance_mut(file.as_raw_fd() as usize);
            // SAFETY: the pointer is valid and the file open. The driver refuses a file that is not its own.
            unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, as_pointer, FILE_HANDLE))? };
            Ok(Handle(handle))
        }),
        CudaBacking::Ipc { handle, .. } => {
            let bytes = <[u8; 64]>::try_from(&handle[..])
                .map_err(|_| error!(Protocol, "a CUDA IPC handle is not 64 bytes"))?;
            let handle = sys::CUipcMemHandle { reserved: bytes.map(|byte| byte as _) };
            let mut start = 0;
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: the driver checks the handle, and counts its openings, so each region closes its own.
            // The size is the driver's word, not the peer's.
            unsafe {
                cu!(cuIpcOpenMemHandle_v2(&mut start, handle, flags))?;
                let owner = OnDrop::new(gpu, move || _ = driver::cuIpcCloseMemHandle(start));
                let (base, size) = allocation_at(start)?;
                Ok(Region::owned_by(Device::Cuda(gpu.ordinal), start, base + size - start, owner))
            }
        }
    }
}

/// A GPU that this process cannot see may still be reachable, so only the mapping itself can tell.
fn check_reachable(gpu: &Gpu, owner: &[u8; 16]) -> Result<()> {
    if gpu.uuid == *owner {
        return Ok(());
    }
    for ordinal in 0..device_count()? {
        let (uuid, device) = identify(ordinal)?;
        let mut reachable = 0;
        if uuid == *owner {
            // SAFETY: the pointer is valid.
            unsafe { cu!(cuDeviceCanAccessPeer(&mut reachable, gpu.device, device))? };
            ensure!(reachable != 0, Unavailable, "GPU {} has no peer access to GPU {ordinal}", gpu.ordinal);
        }
    }
    Ok(())
}

/// Where the allocation or the chunk that holds `address` ends, which is beyond it.
pub(crate) fn allocation_end(ordinal: u32, address: u64) -> Result<u64> {
    let _current = Gpu::get(ordinal)?.enter()?;
    allocation_at(address).map(|(start, size)| start.saturating_add(size).max(address + 1))
}

/// The start and size of the `cudaMalloc` allocation, or of the one VMM chunk, that holds `address`.
fn allocation_at(address: u64) -> Result<(u64, u64)> {
    let mut start = 0;
    let mut size = 0;
    // SAFETY: both pointers are valid. The address is only looked up.
    unsafe { cu!(cuMemGetAddressRange_v2(&mut start, &mut size, address))? };
    Ok((start, size as u64))
}

/// Fails unless `address` is VMM memory.
fn retain(address: u64) -> Result<Handle> {
    let mut handle = 0;
    // SAFETY: the pointer is valid. The address is only looked up.
    unsafe { cu!(cuMemRetainAllocationHandle(&mut handle, without_provenance_mut(address as usize)))? };
    Ok(Handle(handle))
}

fn is_shareable(handle: &Handle) -> Result<bool> {
    let mut properties = AllocationProperties::default();
    // SAFETY: the pointer is valid, and the handle is live.
    unsafe { cu!(cuMemGetAllocationPropertiesFromHandle(&mut properties, handle.0))? };
    Ok(properties.handle_types & FILE_HANDLE.0 != 0)
}

fn file_of(gpu: &Gpu, chunk: u64) -> Result<OwnedFd> {
    let _current = gpu.enter()?;
    let mut file = -1;
    let handle = retain(chunk)?;
    // SAFETY: for this handle type the driver writes one new file descriptor, which is then ours.
    unsafe {
        cu!(cuMemExportToShareableHandle((&raw mut file).cast::<c_void>(), handle.0, FILE_HANDLE, 0))?;
        Ok(OwnedFd::from_raw_fd(file))
    }
}
