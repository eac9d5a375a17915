//! The two ways to copy a run on the host: through the cache, or past it.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

pub(super) const CACHE_LINE: usize = 64;

/// # Safety
/// `len` bytes must be readable at `from` and writable at `to`.
#[inline]
pub(crate) unsafe fn copy_cached(from: u64, to: u64, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        std::ptr::copy::<u8>(
            with_exposed_provenance(from as usize),
            with_exposed_provenance_mut(to as usize),
            len,
        )
    }
}

#[cfg(target_arch = "x86_64")]
mod wide {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };

    use super::*;

    /// Copies with non-temporal stores, which spare reading the destination first. Others see the bytes
    /// only after [`fence`].
    ///
    /// # Safety
    /// As for [`copy_cached`].
    #[inline]
    pub unsafe fn copy_streaming(from: u64, to: u64, len: usize) {
        // SAFETY: the caller's promise, and the instructions are there.
        unsafe {
            if len >= 2 * CACHE_LINE && is_x86_feature_detected!("avx") {
                stream(from, to, len)
            } else {
                copy_cached(from, to, len)
            }
        }
    }

    #[target_feature(enable = "avx")]
    unsafe fn stream(from: u64, to: u64, len: usize) {
        // Only whole lines are streamed: a part of one would reach memory as several slow writes.
        let head = (to.next_multiple_of(CACHE_LINE as u64) - to) as usize;
        let tail = (len - head) % CACHE_LINE;
        // SAFETY: the three parts make up the caller's range, and the middle one is aligned at `to`.
        unsafe {
            if head > 0 {
                copy_cached(from, to, head);
            }
            let source = with_exposed_provenance::<__m256i>(from as usize + head);
            let target = with_exposed_provenance_mut::<__m256i>(to as usize + head);
            for half in (0..(len - head) / CACHE_LINE).map(|line| 2 * line) {
                let (low, high) =
                    (_mm256_loadu_si256(source.add(half)), _mm256_loadu_si256(source.add(half + 1)));
                _mm256_stream_si256(target.add(half), low);
                _mm256_stream_si256(target.add(half + 1), high);
            }
            if tail > 0 {
                copy_cached(from + (len - tail) as u64, to + (len - tail) as u64, tail);
            }
        }
    }

    #[inline]
    pub fn fence() {
        // SAFETY: every x86-64 has SSE.
        unsafe { _mm_sfence() }
    }

    #[inline]
    pub fn prefetch(address: u64) {
        // SAFETY: every x86-64 has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(with_exposed_provenance(address as usize)) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod wide {
    pub(crate) use super::copy_cached as copy_streaming;

    pub fn fence() {}

    pub fn prefetch(_: u64) {}
}

pub(super) use wide::{copy_streaming, fence, prefetch};
