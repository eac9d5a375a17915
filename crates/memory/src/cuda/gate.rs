//! Lets the host call off a copy that is queued behind an event. Otherwise a cancelled request would keep its pages
//! for as long as the engine's stream takes to get there, which may be for ever.
//!
//! A tiny kernel runs between the event and the copy. It says that it has been reached, and then looks whether the copy
//! was called off. The host does the same in the other order. With a fence in the middle of each, at least one of them
//! sees the other.

use std::sync::atomic::{Ordering, fence};

use disagg_core::Result;

use super::CudaStream;
use crate::{Device, ProgressWord, Region};

/// Serves one launch at a time. Launches are numbered upwards from 1.
pub(super) struct Gate {
    reached: ProgressWord,
    called_off: ProgressWord,
    /// On the GPU, where each block of the copy reads it.
    is_open: Region,
}

impl Gate {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self {
            reached: ProgressWord::new(device)?,
            called_off: ProgressWord::new(device)?,
            is_open: Region::allocate(device, size_of::<u32>() as u64)?,
        })
    }

    /// Queues the kernel, and gives the address of its verdict. The GPU must be current.
    pub fn queue_on(&self, stream: &CudaStream, launch: u64) -> Result<u64> {
        let device = self.is_open.device();
        let verdict = self.is_open.addresses().start;
        let arguments = [self.reached.address(device)?, self.called_off.address(device)?, launch, verdict];
        // SAFETY: those are the kernel's arguments, and the stream's owner drops the gate only after the stream.
        unsafe { stream.gpu.pass_gate.launch(stream.raw(), 1, 1, arguments)? };
        Ok(verdict)
    }

    pub fn is_reached(&self, launch: u64) -> bool {
        self.reached.value() >= launch
    }

    /// Gives whether the copy will now touch no memory. If not, it runs either whole or not at all.
    pub fn call_off(&self, launch: u64) -> bool {
        self.called_off.raise_to(launch);
        fence(Ordering::SeqCst);
        !self.is_reached(launch)
    }
}
