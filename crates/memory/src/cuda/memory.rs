//! GPU allocations by virtual memory management, pinned host memory, and plain copies.

use std::any::Any;
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmemAllocationHandleType as HandleType, CUpointer_attribute as Attribute};
use disagg_core::{Result, ensure};

use super::context::{Gpu, OnDrop};
use super::driver::{self, Access, AllocationProperties, Location, cu};
use crate::{Device, Region};

pub(super) const FILE_HANDLE: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A reference to physical GPU memory. Mappings hold references of their own.
pub(super) struct Handle(pub sys::CUmemGenericAllocationHandle);

impl Handle {
    /// The GPU must be current.
    pub fn create(gpu: &Gpu, len: u64, shared_as: HandleType) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: both pointers are valid.
        unsafe { cu!(cuMemCreate(&mut handle, len as usize, &properties(gpu, shared_as)?, 0))? };
        Ok(Self(handle))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and is not used again.
        unsafe { driver::cuMemRelease(self.0) };
    }
}

fn location(gpu: &Gpu) -> Location {
    Location { kind: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, id: gpu.device }
}

fn properties(gpu: &Gpu, shared_as: HandleType) -> Result<AllocationProperties> {
    let rdma = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    Ok(AllocationProperties {
        kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
        handle_types: shared_as.0,
        location: location(gpu),
        rdma_capable: u8::from(gpu.attribute(rdma as u32)? != 0),
        ..AllocationProperties::default()
    })
}

/// What the size of every allocation must be a multiple of.
pub(super) fn granularity(gpu: &Gpu) -> Result<u64> {
    let mut bytes = 0;
    let kind = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
    // SAFETY: both pointers are valid.
    unsafe { cu!(cuMemGetAllocationGranularity(&mut bytes, &properties(gpu, FILE_HANDLE)?, kind as u32))? };
    Ok(bytes.max(1) as u64)
}

pub(crate) fn allocate(ordinal: u32, len: u64) -> Result<Region> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    let size = len.next_multiple_of(granularity(gpu)?);
    map_chunks(gpu, &[size], |size| Handle::create(gpu, size, FILE_HANDLE))?.slice(0..len)
}

pub(crate) fn allocate_plain(ordinal: u32, len: u64) -> Result<Region> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    let mut start = 0;
    // SAFETY: the pointer is valid, and the region owns the allocation.
    unsafe {
        cu!(cuMemAlloc_v2(&mut start, len as usize))?;
        let owner = OnDrop::new(gpu, move || _ = driver::cuMemFree_v2(start));
        Ok(Region::owned_by(Device::Cuda(ordinal), start, len, owner))
    }
}

/// Maps allocations of these sizes side by side. The GPU must be current.
pub(super) fn map_chunks(
    gpu: &'static Gpu,
    sizes: &[u64],
    mut next: impl FnMut(u64) -> Result<Handle>,
) -> Result<Region> {
    let len = sizes.iter().fold(0, |sum: u64, size| sum.saturating_add(*size));
    let mut start = 0;
    // SAFETY: the range is reserved here, each chunk is mapped inside it, and the region owns the guards,
    // which unmap the chunks before they free the range.
    unsafe {
        cu!(cuMemAddressReserve(&mut start, len as usize, 0, 0, 0))?;
        let mut owner =
            (Vec::new(), OnDrop::new(gpu, move || _ = driver::cuMemAddressFree(start, len as usize)));
        let mut at = start;
        for &size in sizes {
            let handle = next(size)?;
            cu!(cuMemMap(at, size as usize, 0, handle.0, 0))?;
            owner.0.push(OnDrop::new(gpu, move || _ = driver::cuMemUnmap(at, size as usize)));
            at += size;
        }
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        cu!(cuMemSetAccess(start, len as usize, &Access { location: location(gpu), flags }, 1))?;
        Ok(Region::owned_by(Device::Cuda(gpu.ordinal), start, len, owner))
    }
}

/// Pins a host region for a GPU. Gives the pin, which keeps the region, and the GPU's address for it.
pub(crate) fn pin(ordinal: u32, region: &Region) -> Result<(impl Any + Send + Sync + use<>, u64)> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    let region = region.clone();
    let mut address = 0;
    let start = region.as_ptr().cast();
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the range is a live host region, which the guard keeps until it has unpinned it.
    unsafe {
        cu!(cuMemHostRegister_v2(start, region.len() as usize, flags))?;
        let pin = OnDrop::new(gpu, move || _ = driver::cuMemHostUnregister(region.as_ptr().cast()));
        cu!(cuMemHostGetDevicePointer_v2(&mut address, start, 0))?;
        Ok((pin, address))
    }
}

pub(crate) fn check_on_device(ordinal: u32, addresses: Range<u64>) -> Result<()> {
    let _current = Gpu::get(ordinal)?.enter()?;
    for address in [addresses.start, addresses.end - 1] {
        let mut kind = 0_u32;
        let mut owner = -1_i32;
        let mut attributes =
            [Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut values = [null_mut(); 2];
        values[0] = (&raw mut kind).cast();
        values[1] = (&raw mut owner).cast();
        // SAFETY: each value has its attribute's type. The address is only looked up.
        unsafe { cu!(cuPointerGetAttributes(2, attributes.as_mut_ptr(), values.as_mut_ptr(), address))? };
        let on_device = kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 && owner == ordinal as i32;
        ensure!(on_device, Invalid, "the address {address:#x} is not memory of GPU {ordinal}");
    }
    Ok(())
}

/// # Safety
/// Both ranges must be valid host or GPU memory.
pub(crate) unsafe fn copy(ordinal: u32, from: u64, to: u64, len: usize) -> Result<()> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    // SAFETY: the caller's promise, which holds until the copy has ended since we wait for it.
    unsafe {
        cu!(cuMemcpyAsync(to, from, len, gpu.service))?;
        cu!(cuStreamSynchronize(gpu.service))
    }
}

pub(crate) fn fill(ordinal: u32, region: &Region, byte: u8) -> Result<()> {
    let gpu = Gpu::get(ordinal)?;
    let _current = gpu.enter()?;
    // SAFETY: the region is live, and stays so since we wait.
    unsafe {
        cu!(cuMemsetD8Async(region.addresses().start, byte, region.len() as usize, gpu.service))?;
        cu!(cuStreamSynchronize(gpu.service))
    }
}
