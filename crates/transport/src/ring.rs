//! The buffer through which one link stages its chunks. It is never shared with another link, so a late
//! write from a lost peer harms nobody.

use disagg_core::staging::RingShape;
use disagg_core::{Result, ensure};
use disagg_memory::{Device, Region};

/// Equal slots in one region.
#[derive(Clone, Debug)]
pub struct Ring {
    region: Region,
    shape: RingShape,
}

impl Ring {
    /// The size of a ring's region.
    pub fn bytes(shape: RingShape) -> u64 {
        u64::from(shape.slots()) * shape.slot_bytes
    }

    /// A ring in `region`, which this rank's copy engine must be able to reach.
    ///
    /// # Errors
    /// If the region is too small.
    pub fn new(region: Region, shape: RingShape) -> Result<Self> {
        ensure!(region.len() >= Self::bytes(shape), Protocol, "a staging ring is smaller than was agreed");
        Ok(Self { region, shape })
    }

    /// A ring in this process's own host memory, pinned if the cache is on a GPU.
    ///
    /// # Errors
    /// If it cannot be allocated.
    #[doc(hidden)]
    pub fn on_host(shape: RingShape, cache: Device) -> Result<Self> {
        let region = Region::allocate_private(Self::bytes(shape))?;
        // Its pages are taken now, so that no request waits for them or finds the host out of memory.
        region.fill(0)?;
        Self::new(region.reachable_from(cache)?, shape)
    }

    /// All of it, for registering with a library.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Its streams and slots.
    pub fn shape(&self) -> RingShape {
        self.shape
    }

    /// The first `len` bytes of a slot.
    ///
    /// # Errors
    /// If there is no such slot, or it is smaller.
    pub fn slot(&self, slot: u32, len: u64) -> Result<Region> {
        let size = self.shape.slot_bytes;
        ensure!(
            slot < self.shape.slots() && len <= size,
            Protocol,
            "a chunk of {len} bytes does not fit staging slot {slot}"
        );
        self.region.slice(u64::from(slot) * size..u64::from(slot) * size + len)
    }
}
