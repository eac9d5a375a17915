//! Where memory is.

use std::fmt;
use std::sync::Arc;

use disagg_core::request::Signal;
use disagg_core::{Result, ensure};

use crate::{cuda, host};

/// The host, or one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Ordinary memory.
    #[default]
    Host,
    /// The GPU with this CUDA ordinal. It needs the `cuda` feature and a driver for CUDA 12 or later.
    Cuda(u32),
}

impl Device {
    /// How many GPUs this process sees.
    ///
    /// # Errors
    /// Says why there are none.
    pub fn gpu_count() -> Result<u32> {
        cuda::device_count()
    }

    /// Whether this is a GPU.
    pub fn is_gpu(self) -> bool {
        self != Self::Host
    }

    /// How much is free now. GPU memory that was dropped under queued work counts once that has ended.
    ///
    /// # Errors
    /// If the device is not there.
    pub fn free_bytes(self) -> Result<u64> {
        match self {
            Self::Host => Ok(host::free_bytes()),
            Self::Cuda(ordinal) => cuda::free_bytes(ordinal),
        }
    }

    /// Checks that `len` bytes can be allocated. If dropped memory may make the room, it waits for that to be freed.
    ///
    /// # Errors
    /// [`Exhausted`](disagg_core::ErrorKind::Exhausted) if they do not fit, or if the device is not there.
    #[doc(hidden)]
    pub fn check_room(self, len: u64) -> Result<()> {
        let check = || {
            let free = self.free_bytes()?;
            ensure!(len <= free, Exhausted, "{len} bytes do not fit on {self}, which has {free} free");
            Ok(())
        };
        match self {
            Self::Host => check(),
            Self::Cuda(ordinal) => cuda::retry_after_frees(ordinal, check),
        }
    }

    /// A signal that fires once the work that is queued now, on any stream, has ended. The host queues none.
    ///
    /// # Errors
    /// If there is no safe way to follow that work.
    #[doc(hidden)]
    pub fn queued_work(self) -> Result<Option<Arc<dyn Signal>>> {
        self.ordinal().map(cuda::queued_work).transpose()
    }

    /// Blocks until that work has ended.
    ///
    /// # Errors
    /// If the device fails, or there is no safe way to wait.
    #[doc(hidden)]
    pub fn wait_for_queued_work(self) -> Result<()> {
        match self {
            Self::Host => Ok(()),
            Self::Cuda(ordinal) => cuda::wait_for_queued_work(ordinal),
        }
    }

    /// Makes a GPU's primary context this thread's current one, as C libraries expect, until the guard is
    /// dropped. Meanwhile the thread's calls do not spoil another thread's graph capture.
    ///
    /// # Errors
    /// If the device is not there.
    #[doc(hidden)]
    pub fn enter(self) -> Result<Entered> {
        Ok(Entered { _current: self.ordinal().map(cuda::enter).transpose()? })
    }

    /// A GPU's place on the PCI bus, as sysfs spells it: `0000:1b:00.0`.
    ///
    /// # Errors
    /// If the device is not there.
    #[doc(hidden)]
    pub fn pci_address(self) -> Result<Option<String>> {
        self.ordinal().map(cuda::pci_address).transpose()
    }

    /// Whether it is a GPU that runs its processes' kernels through MPS, so that those may outlive their process.
    ///
    /// # Errors
    /// If there is no such GPU.
    #[doc(hidden)]
    pub fn is_under_mps(self) -> Result<bool> {
        self.ordinal().map_or(Ok(false), cuda::is_under_mps)
    }

    /// Makes what a network card has written to a GPU visible to its kernels. Recent GPUs need nothing.
    ///
    /// # Errors
    /// If the device fails.
    #[doc(hidden)]
    pub fn flush_remote_writes(self) -> Result<()> {
        match self {
            Self::Host => Ok(()),
            Self::Cuda(ordinal) => cuda::flush_remote_writes(ordinal),
        }
    }

    pub(crate) fn ordinal(self) -> Option<u32> {
        if let Self::Cuda(ordinal) = self { Some(ordinal) } else { None }
    }
}

/// The guard of [`Device::enter`].
#[must_use]
pub struct Entered {
    _current: Option<cuda::Current>,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Cuda(ordinal) => write!(f, "GPU {ordinal}"),
        }
    }
}
