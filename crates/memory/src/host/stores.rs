//! The two ways to copy a run on the host: through the cache, or past it.

pub use super::racing::copy_cached;

pub(super) const CACHE_LINE: usize = 64;

#[cfg(target_arch = "x86_64")]
mod wide {
    use std::arch::asm;
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_zeroupper};
    use std::ptr::with_exposed_provenance;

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
            for offset in (head as u64..(len - tail) as u64).step_by(CACHE_LINE) {
                // In assembly, for the reason that `racing` gives.
                asm!(
                    "vmovdqu {low}, [{from} + {offset}]",
                    "vmovdqu {high}, [{from} + {offset} + 32]",
                    "vmovntdq [{to} + {offset}], {low}",
                    "vmovntdq [{to} + {offset} + 32], {high}",
                    from = in(reg) from,
                    to = in(reg) to,
                    offset = in(reg) offset,
                    low = out(ymm_reg) _,
                    high = out(ymm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            // Dirty upper halves would slow the SSE code that follows.
            _mm256_zeroupper();
            if tail > 0 {
                copy_cached(from + (len - tail) as u64, to + (len - tail) as u64, tail);
            }
        }
    }

    /// Copies 1, 2, 4 or 16 bytes without a call.
    ///
    /// # Safety
    /// As for [`copy_cached`].
    #[inline]
    pub unsafe fn copy_small<const BYTES: usize>(from: u64, to: u64) {
        macro_rules! load_and_store {
            ($load:literal, $store:literal, $class:ident) => {
                asm!($load, $store, out($class) _, in(reg) from, in(reg) to, options(nostack, preserves_flags))
            };
        }
        // SAFETY: the caller's promise. It is in assembly for the reason that `racing` gives.
        unsafe {
            match BYTES {
                1 => load_and_store!("movzx {0:e}, byte ptr [{1}]", "mov [{2}], {0:l}", reg),
                2 => load_and_store!("movzx {0:e}, word ptr [{1}]", "mov [{2}], {0:x}", reg),
                4 => load_and_store!("mov {0:e}, [{1}]", "mov [{2}], {0:e}", reg),
                16 => load_and_store!("movups {0}, [{1}]", "movups [{2}], {0}", xmm_reg),
                _ => copy_cached(from, to, BYTES),
            }
        }
    }

    /// Ends a series of streaming copies.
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
    pub use crate::host::racing::copy_cached as copy_streaming;

    /// # Safety
    /// As for [`copy_streaming`].
    pub unsafe fn copy_small<const BYTES: usize>(from: u64, to: u64) {
        // SAFETY: the caller's promise.
        unsafe { copy_streaming(from, to, BYTES) }
    }

    /// Ends a series of streaming copies.
    pub fn fence() {}

    pub fn prefetch(_: u64) {}
}

pub(super) use wide::{copy_small, prefetch};
pub use wide::{copy_streaming, fence};
