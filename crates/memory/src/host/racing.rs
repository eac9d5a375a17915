//! Copies and fills of host memory that another thread may be using at the same time.
//!
//! Safe code can write a region from two threads, or during a transfer, and with `ptr::copy` that race would be
//! undefined. Assembly is opaque to the compiler, which must allow that it accesses each byte as a relaxed atomic, and
//! that is what the processor does. So the C library's own routines are called from assembly, at their full speed.

/// Copies through the cache.
///
/// # Safety
/// `len` bytes must be readable at `from` and writable at `to`.
#[inline]
pub unsafe fn copy_cached(from: u64, to: u64, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { bytes::copy(from, to, len) }
}

/// # Safety
/// `len` bytes must be writable at `to`.
pub(crate) unsafe fn fill(to: u64, byte: u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { bytes::fill(to, byte, len) }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod bytes {
    use std::arch::asm;

    #[inline]
    pub unsafe fn copy(from: u64, to: u64, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { call(libc::memmove as *const (), to, from, len) }
    }

    pub unsafe fn fill(to: u64, byte: u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { call(libc::memset as *const (), to, byte.into(), len) }
    }

    #[inline]
    unsafe fn call(routine: *const (), to: u64, source: u64, len: usize) {
        // SAFETY: these are the C convention's first three registers, and all that it lets a routine change.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("call {}", in(reg) routine, in("rdi") to, in("rsi") source, in("rdx") len, clobber_abi("C"));
            #[cfg(target_arch = "aarch64")]
            asm!("blr {}", in(reg) routine, in("x0") to, in("x1") source, in("x2") len, clobber_abi("C"));
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod bytes {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    pub unsafe fn copy(from: u64, to: u64, len: usize) {
        // SAFETY: the caller's promise.
        let move_byte =
            |offset| unsafe { byte_at(to + offset).store(byte_at(from + offset).load(Relaxed), Relaxed) };
        // The ranges may overlap.
        if to < from {
            (0..len as u64).for_each(move_byte)
        } else {
            (0..len as u64).rev().for_each(move_byte)
        }
    }

    pub unsafe fn fill(to: u64, byte: u8, len: usize) {
        // SAFETY: the caller's promise.
        (to..to + len as u64).for_each(|address| unsafe { byte_at(address).store(byte, Relaxed) });
    }

    unsafe fn byte_at<'a>(address: u64) -> &'a AtomicU8 {
        // SAFETY: the caller's promise.
        unsafe { AtomicU8::from_ptr(std::ptr::with_exposed_provenance_mut(address as usize)) }
    }
}
