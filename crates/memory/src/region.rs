//! A range of host or GPU memory that keeps its allocation alive.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use disagg_core::{Result, ensure, error};

use crate::{Device, cuda, host};

/// Contiguous memory on one device. Clones and slices share the allocation, which lives until the last goes.
///
/// Peers and copy engines may write it at any time, so it is never lent as a slice. Reading bytes that are
/// being written gives some mixture of the old and the new.
///
/// On a GPU, reading, writing and freeing it come after the work that is queued then, on any stream. Dropping it does
/// not wait for a busy GPU: the memory is freed later, and an allocation that needs the room waits for that.
#[derive(Clone)]
pub struct Region {
    address: u64,
    len: u64,
    device: Device,
    /// For pinned host memory: the GPU that can reach it, and what to add to an address for that GPU.
    pinned: Option<(u32, u64)>,
    is_ready: bool,
    /// Whether `device` has only mapped it, and its bytes are on a peer.
    is_on_another_gpu: bool,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Region {
    /// Memory that other processes on this host can map: a memfd, or a CUDA VMM allocation.
    ///
    /// # Errors
    /// [`Exhausted`](disagg_core::ErrorKind::Exhausted) if it does not fit.
    pub fn allocate(device: Device, len: u64) -> Result<Self> {
        check_fits(device, len)?;
        match device {
            Device::Host => host::allocate_shared(len),
            Device::Cuda(ordinal) => cuda::allocate(ordinal, len)?.outliving_queued_work(ordinal),
        }
    }

    /// Host memory for this process alone, which takes room only once it is touched.
    ///
    /// # Errors
    /// If it does not fit.
    pub fn allocate_private(len: u64) -> Result<Self> {
        check_fits(Device::Host, len)?;
        host::allocate_private(len)
    }

    /// The kind of memory that every library can register: private host memory, or `cudaMalloc`'s. While
    /// the latter is being freed, the driver holds up every launch of the process.
    ///
    /// # Errors
    /// If it does not fit.
    pub fn allocate_plain(device: Device, len: u64) -> Result<Self> {
        check_fits(device, len)?;
        match device {
            Device::Host => host::allocate_private(len),
            Device::Cuda(ordinal) => cuda::allocate_plain(ordinal, len)?.outliving_queued_work(ordinal),
        }
    }

    /// Memory that an engine allocated itself. `owner` is dropped, on any thread, once nothing of ours can reach
    /// it and, on a GPU, the work that was queued by then has ended.
    ///
    /// A peer on this host maps it if it lies in a shared file mapping (a memfd, say), in a `cudaMalloc`
    /// allocation, or in VMM allocations made with a POSIX file handle; the start of the allocation may be
    /// elsewhere. Other memory is staged.
    ///
    /// # Safety
    /// `len` bytes from `address` must be readable and writable memory of `device` for as long as `owner`
    /// lives, and no Rust reference to bytes that a transfer may write may exist meanwhile.
    ///
    /// # Errors
    /// If the range is empty or null, or the driver knows that it is not on that GPU.
    pub unsafe fn from_raw(
        device: Device,
        address: *mut u8,
        len: u64,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let address = address.expose_provenance() as u64;
        ensure!(
            address != 0 && len > 0 && address.checked_add(len).is_some(),
            Invalid,
            "{len} bytes at {address:#x} are no region"
        );
        // SAFETY: the caller's promise is the same.
        let region = unsafe { Self::owned_by(device, address, len, owner) };
        let Device::Cuda(ordinal) = device else { return Ok(region) };
        cuda::check_on_device(ordinal, region.addresses())?;
        region.outliving_queued_work(ordinal)
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub(crate) unsafe fn owned_by(
        device: Device,
        address: u64,
        len: u64,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            address,
            len,
            device,
            pinned: None,
            is_ready: false,
            is_on_another_gpu: false,
            _owner: Arc::new(owner),
        }
    }

    fn outliving_queued_work(self, ordinal: u32) -> Result<Self> {
        let owner = cuda::outliving_queued_work(ordinal, self._owner)?;
        Ok(Self { _owner: Arc::from(owner), ..self })
    }

    /// The same memory, with the word that no queued work uses it: its reads and writes then wait for none.
    #[must_use]
    pub fn ready(self) -> Self {
        Self { is_ready: true, ..self }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_another_gpu(self) -> Self {
        Self { is_on_another_gpu: true, ..self }
    }

    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) fn is_on_another_gpu(&self) -> bool {
        self.is_on_another_gpu
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its size in bytes.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Its address on its device, for kernels and C libraries. It is valid while the region lives.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// A part of it.
    ///
    /// # Errors
    /// If `range` is not inside it.
    pub fn slice(&self, range: Range<u64>) -> Result<Self> {
        let len = range.end.wrapping_sub(range.start);
        Ok(Self { address: self.address_of(range.start, len)?, len, ..self.clone() })
    }

    /// Makes one region of those that overlap. With them comes, for each of `parts`, its region and its offset there.
    #[doc(hidden)]
    pub fn unite(parts: impl IntoIterator<Item = Self>) -> (Vec<Self>, Vec<(usize, u64)>) {
        let mut parts = Vec::from_iter(parts.into_iter().enumerate());
        parts.sort_by_key(|(_, part)| (part.device.ordinal(), part.address));
        let mut runs = Vec::<(Self, Vec<Self>)>::new();
        let mut places = vec![(0, 0); parts.len()];
        for (index, part) in parts {
            let overlaps =
                |whole: &Self| whole.device == part.device && whole.addresses().contains(&part.address);
            if !runs.last().is_some_and(|(whole, _)| overlaps(whole)) {
                runs.push((part.clone(), Vec::new()));
            }
            let last = runs.len() - 1;
            let (whole, owners) = &mut runs[last];
            whole.len = whole.len.max(part.addresses().end - whole.address);
            places[index] = (last, part.address - whole.address);
            owners.push(part);
        }
        let own = |(whole, owners)| Self { pinned: None, _owner: Arc::new(owners), ..whole };
        (runs.into_iter().map(own).collect(), places)
    }

    /// The same memory, made reachable by `device`'s copy engine: host memory is pinned for a GPU.
    ///
    /// # Errors
    /// If that cannot be done.
    pub fn reachable_from(&self, device: Device) -> Result<Self> {
        match (self.device, device) {
            (Device::Host, Device::Cuda(ordinal)) if self.pinned.is_none() => {
                // An earlier pin of the same memory may still be waiting to go.
                let (pin, gpu_address) = cuda::retry_after_frees(ordinal, || cuda::pin(ordinal, self))?;
                let pinned = Some((ordinal, gpu_address.wrapping_sub(self.address)));
                Self { pinned, _owner: Arc::new(pin), ..self.clone() }.outliving_queued_work(ordinal)
            }
            _ => self.address_from(device).map(|_| self.clone()),
        }
    }

    /// Its parts, cut wherever one GPU allocation or VMM chunk ends. Host memory is one part.
    ///
    /// # Errors
    /// If the device fails.
    #[doc(hidden)]
    pub fn allocations(&self) -> Result<Vec<Self>> {
        let mut parts = Vec::new();
        let mut start = 0;
        while start < self.len {
            let end = match self.device {
                Device::Host => self.len,
                Device::Cuda(gpu) => cuda::allocation_end(gpu, self.address + start)? - self.address,
            };
            parts.push(self.slice(start..end.min(self.len))?);
            start = end;
        }
        Ok(parts)
    }

    /// A dma-buf of the host-sized pages that hold this GPU memory, and the region's offset in it.
    ///
    /// # Errors
    /// If it is not on a GPU, or the driver or the kernel has no dma-bufs.
    #[doc(hidden)]
    pub fn dma_buf(&self) -> Result<(OwnedFd, u64)> {
        let gpu = self.device.ordinal().ok_or_else(|| error!(Invalid, "host memory has no dma-buf"))?;
        let page = rustix::param::page_size() as u64;
        let Range { start, end } = self.addresses();
        Ok((cuda::dma_buf(gpu, start - start % page..end.next_multiple_of(page))?, start % page))
    }

    /// Copies bytes out, from `offset` on.
    ///
    /// # Errors
    /// If the range is not inside the region, or the device fails.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.address_of(offset, into.len() as u64)?;
        self.wait_until_ready()?;
        // SAFETY: the one range was just checked, and the other is a slice that we hold exclusively.
        unsafe { copy(self.device, from, into.as_mut_ptr().expose_provenance() as u64, into.len()) }
    }

    /// Copies bytes in, from `offset` on, and returns when they are there.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        let to = self.address_of(offset, from.len() as u64)?;
        self.wait_until_ready()?;
        // SAFETY: the one range was just checked, and the other is a slice that is only read.
        unsafe { copy(self.device, from.as_ptr().expose_provenance() as u64, to, from.len()) }
    }

    /// Copies all of `source` to the start of this region by the device's plainest call.
    ///
    /// # Errors
    /// If it does not fit, or the device fails.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        let to = self.address_of(0, source.len)?;
        let device = if self.device.is_gpu() { self.device } else { source.device };
        self.wait_until_ready()?;
        source.wait_until_ready()?;
        // SAFETY: both ranges lie in live regions.
        unsafe { copy(device, source.address, to, source.len as usize) }
    }

    /// Sets every byte.
    ///
    /// # Errors
    /// If the device fails.
    pub fn fill(&self, byte: u8) -> Result<()> {
        self.wait_until_ready()?;
        match self.device {
            // SAFETY: the region is live host memory to which no reference exists.
            Device::Host => unsafe { host::fill(self.address, byte, self.len as usize) },
            Device::Cuda(ordinal) => cuda::fill(ordinal, self, byte)?,
        }
        Ok(())
    }

    fn wait_until_ready(&self) -> Result<()> {
        if self.is_ready { Ok(()) } else { self.device.wait_for_queued_work() }
    }

    /// Its start, as `device` addresses it.
    pub(crate) fn address_from(&self, device: Device) -> Result<u64> {
        match (self.pinned, device) {
            (Some((gpu, shift)), Device::Cuda(ordinal)) if gpu == ordinal => {
                Ok(self.address.wrapping_add(shift))
            }
            _ => {
                ensure!(self.device == device, Invalid, "{device} cannot reach memory on {}", self.device);
                Ok(self.address)
            }
        }
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.len
    }

    fn address_of(&self, offset: u64, len: u64) -> Result<u64> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        ensure!(inside, Invalid, "{len} bytes at {offset} are outside a region of {}", self.len);
        Ok(self.address + offset)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes on {}", self.len, self.device)
    }
}

/// Asking first gives an error where overcommitted memory would give the out-of-memory killer.
fn check_fits(device: Device, len: u64) -> Result<()> {
    ensure!(len > 0, Invalid, "a region cannot be empty");
    device.check_room(len)
}

/// # Safety
/// Both ranges must be valid: on the host, or on `device` if that is a GPU.
unsafe fn copy(device: Device, from: u64, to: u64, len: usize) -> Result<()> {
    match device {
        // SAFETY: the caller's promise.
        Device::Host => unsafe { host::copy_cached(from, to, len) },
        // SAFETY: the caller's promise.
        Device::Cuda(ordinal) => unsafe { cuda::copy(ordinal, from, to, len)? },
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use disagg_core::ErrorKind;

    use super::*;

    #[test]
    fn access_outside_a_region_is_an_error() {
        let region = Region::allocate(Device::Host, 100).unwrap().slice(10..20).unwrap();
        region.write(0, &[7; 10]).unwrap();
        assert!(region.write(1, &[0; 10]).is_err() && region.read(u64::MAX, &mut [0; 2]).is_err());
        assert!(region.slice(0..11).is_err() && region.slice(Range { start: 5, end: 4 }).is_err());
        let mut bytes = [0; 10];
        region.read(0, &mut bytes).unwrap();
        assert_eq!(bytes, [7; 10]);
    }

    #[test]
    fn bytes_that_are_being_written_read_as_the_old_or_the_new() {
        let region = Region::allocate_private(4099).unwrap();
        region.fill(1).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..1000 {
                    region.write(0, &[2; 4099]).unwrap();
                    region.fill(1).unwrap();
                }
            });
            let mut bytes = [0; 4099];
            while !writer.is_finished() {
                region.read(0, &mut bytes).unwrap();
                assert!(bytes.iter().all(|byte| matches!(byte, 1 | 2)));
            }
        });
    }

    #[test]
    fn more_than_the_host_has_is_refused() {
        assert_eq!(Region::allocate(Device::Host, 1 << 50).unwrap_err().kind(), ErrorKind::Exhausted);
    }

    #[test]
    fn an_owner_lives_as_long_as_any_slice() {
        let alive = Arc::new(());
        let mut bytes = vec![0_u8; 64];
        // SAFETY: the vector moves into the owner, and its buffer stays where it is.
        let whole = unsafe { Region::from_raw(Device::Host, bytes.as_mut_ptr(), 64, (bytes, alive.clone())) };
        let part = whole.unwrap().slice(8..16).unwrap();
        assert_eq!(Arc::strong_count(&alive), 2);
        drop(part);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}
