//! A counter through which a device tells the host how far it has come.

use std::sync::atomic::{AtomicU64, Ordering};

use disagg_core::Result;
use disagg_core::request::Signal;

use crate::{Device, Region};

/// A 64-bit counter that only grows, in memory that both the host and one device can write.
///
/// An event cannot be polled once a CUDA graph has captured it; a word can. Bump it after each layer, and
/// hold layer `n` of every request in the batch until it [`reaches`](Self::reaches) the count of bumps queued
/// before this step, plus `n + 1`. The graph names no request, so the batch may change between replays.
#[derive(Clone, Debug)]
pub struct ProgressWord(pub(crate) Region);

impl ProgressWord {
    /// A word at 0, which `device` can write.
    ///
    /// # Errors
    /// If the device is not there.
    pub fn new(device: Device) -> Result<Self> {
        Region::allocate_private(size_of::<u64>() as u64)?.reachable_from(device).map(Self)
    }

    /// The bumps so far.
    pub fn value(&self) -> u64 {
        self.word().load(Ordering::Acquire)
    }

    /// Adds one from the host, after writing a layer there. A word has one writer: the host or one stream.
    pub fn bump(&self) {
        self.word().fetch_add(1, Ordering::Release);
    }

    /// Raises it to `value`, for a word whose one writer is the host.
    #[cfg(feature = "cuda")]
    pub(crate) fn raise_to(&self, value: u64) {
        self.word().store(value, Ordering::Release);
    }

    /// A signal that fires when the word has been bumped `value` times.
    pub fn reaches(&self, value: u64) -> impl Signal + Clone + use<> {
        Reaches(self.clone(), value)
    }

    /// The word's address on `device`, for an engine's own kernel, which must fence at system scope first.
    ///
    /// # Errors
    /// If the word was made for another device.
    pub fn address(&self, device: Device) -> Result<u64> {
        self.0.address_from(device)
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the region is a live, page-aligned mapping of at least 8 bytes, which the host touches
        // only through this atomic.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().cast()) }
    }
}

#[derive(Clone)]
struct Reaches(ProgressWord, u64);

impl Signal for Reaches {
    fn fired(&self) -> Result<bool> {
        Ok(self.0.value() >= self.1)
    }
}
