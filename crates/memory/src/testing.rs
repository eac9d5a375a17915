//! Stand-ins for what an engine does by itself, so that tests and benchmarks need no `unsafe`.

use disagg_core::Result;

#[cfg(feature = "cuda")]
pub use crate::cuda::testing::CudaGraph;
use crate::{Device, Region};

/// The ways in which engines allocate a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allocator {
    /// The process's heap, which no peer can map.
    Heap,
    /// A memfd.
    Memfd,
    /// `cudaMalloc`.
    CudaMalloc,
    /// Many small VMM chunks with file handles, side by side.
    VmmChunks,
    /// VMM without a shareable handle, which no peer can map.
    VmmPrivate,
}

impl Allocator {
    /// Where it allocates.
    #[doc(hidden)]
    pub fn device(self) -> Device {
        if matches!(self, Self::Heap | Self::Memfd) { Device::Host } else { Device::Cuda(0) }
    }

    /// `len` bytes that start `offset` bytes into a larger allocation, registered as foreign memory.
    ///
    /// # Errors
    /// If the device is not there, or is full.
    #[doc(hidden)]
    pub fn allocate(self, offset: u64, len: u64) -> Result<Region> {
        let size = 2 * offset + len;
        let whole = match self {
            Self::Heap | Self::CudaMalloc => Region::allocate_plain(self.device(), size)?,
            Self::Memfd => Region::allocate(Device::Host, size)?,
            #[cfg(feature = "cuda")]
            _ => crate::cuda::testing::allocate(self, size)?,
            #[cfg(not(feature = "cuda"))]
            _ => Region::allocate(self.device(), size)?,
        };
        register(whole.slice(offset..offset + len)?, ())
    }
}

/// Registers `memory` as foreign memory, which `owner` is dropped with.
///
/// # Errors
/// If the device fails.
pub fn register(memory: Region, owner: impl std::any::Any + Send + Sync) -> Result<Region> {
    // SAFETY: the range is that of `memory`, which becomes a part of the owner.
    unsafe { Region::from_raw(memory.device(), memory.as_ptr(), memory.len(), (owner, memory)) }
}
