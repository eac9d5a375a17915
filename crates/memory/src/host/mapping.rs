//! Mappings of memfds and of anonymous memory, on huge pages where the kernel has them.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use disagg_core::{Error, Result, ensure, error};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::{Device, Region};

const HUGE_PAGE: u64 = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// From Linux 6.1. Unlike `MADV_HUGEPAGE`, it works on a memfd whatever `shmem_enabled` says.
const MADV_COLLAPSE: i32 = 25;

/// A range of addresses of our own, in which a mapping can start on a huge page's boundary.
struct Reservation {
    start: u64,
    len: usize,
}

impl Reservation {
    fn new(len: u64, protection: ProtFlags) -> Result<Self> {
        let len = len.saturating_add(HUGE_PAGE) as usize;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { rustix::mm::mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE) };
        Ok(Self { start: start.map_err(failed("mmap"))?.expose_provenance() as u64, len })
    }

    fn aligned(&self) -> u64 {
        self.start.next_multiple_of(HUGE_PAGE)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every region in it held this reservation.
        let _ = unsafe { rustix::mm::munmap(pointer(self.start), self.len) };
    }
}

pub(crate) fn allocate_private(len: u64) -> Result<Region> {
    let reservation = Reservation::new(len, READ_WRITE)?;
    let start = reservation.aligned();
    // SAFETY: the advice changes no contents, and the region owns the mapping that it lies in.
    unsafe {
        let _ = rustix::mm::madvise(pointer(start), len as usize, Advice::LinuxHugepage);
        Ok(Region::owned_by(Device::Host, start, len, reservation))
    }
}

pub(crate) fn allocate_shared(len: u64) -> Result<Region> {
    let file = rustix::fs::memfd_create("disagg", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(failed("memfd_create"))?;
    rustix::fs::ftruncate(&file, len).map_err(failed("ftruncate"))?;
    // A peer that shrank the file would turn our next access into SIGBUS.
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)
        .map_err(failed("sealing a memfd"))?;
    let (reservation, start) = map(&file, 0..len)?;
    for offset in (0..len).step_by(HUGE_PAGE as usize) {
        // SAFETY: the byte lies in the new mapping. The kernel collapses only ranges that have a page.
        unsafe { pointer(start + offset).cast::<u8>().write_volatile(0) };
    }
    // SAFETY: the range is the new mapping; collapsing keeps its contents, and failing is harmless.
    unsafe { libc::madvise(pointer(start), len as usize, MADV_COLLAPSE) };
    populate(start, len)?;
    // SAFETY: the region owns the mapping. The file stays open so that it can be found for export.
    Ok(unsafe { Region::owned_by(Device::Host, start, len, (reservation, file)) })
}

pub(crate) fn map_file(file: OwnedFd, range: Range<u64>) -> Result<Region> {
    let size = rustix::fs::fstat(&file).map_err(failed("fstat"))?.st_size;
    ensure!(
        !range.is_empty() && range.end <= size as u64,
        Protocol,
        "a shared file is smaller than its region"
    );
    let skipped = range.start % HUGE_PAGE;
    let (reservation, start) = map(&file, range.start - skipped..range.end)?;
    let len = range.end - range.start;
    populate(start + skipped, len)?;
    // SAFETY: the region lies in the mapping, which it owns, and in the file.
    Ok(unsafe { Region::owned_by(Device::Host, start + skipped, len, reservation) })
}

fn map(file: &OwnedFd, range: Range<u64>) -> Result<(Reservation, u64)> {
    let len = range.end - range.start;
    let reservation = Reservation::new(len, ProtFlags::empty())?;
    let start = reservation.aligned();
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: it replaces only a part of our own, unused reservation.
    unsafe { rustix::mm::mmap(pointer(start), len as usize, READ_WRITE, flags, file, range.start) }
        .map_err(failed("mmap"))?;
    Ok((reservation, start))
}

/// Takes the page faults now rather than during a transfer.
fn populate(start: u64, len: u64) -> Result<()> {
    let skipped = start % rustix::param::page_size() as u64;
    // SAFETY: the range is mapped, and the advice changes no contents.
    match unsafe {
        rustix::mm::madvise(pointer(start - skipped), (len + skipped) as usize, Advice::LinuxPopulateWrite)
    } {
        // Kernels before 5.14 do not know the advice.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(cause) => Err(error!(Exhausted, "cannot back {len} bytes of shared memory: {cause}")),
    }
}

fn pointer(address: u64) -> *mut c_void {
    with_exposed_provenance_mut(address as usize)
}

fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |cause| error!(Device, "{call} failed: {cause}")
}
