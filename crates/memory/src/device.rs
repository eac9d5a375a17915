//! Where memory is.

use std::fmt;

use disagg_core::Result;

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

    /// How much can be allocated now.
    ///
    /// # Errors
    /// If the device is not there.
    pub fn free_bytes(self) -> Result<u64> {
        match self {
            Self::Host => Ok(host::free_bytes()),
            Self::Cuda(ordinal) => cuda::free_bytes(ordinal),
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

    /// Makes what a network card has written to a GPU visible to its kernels. Recent GPUs need nothing.
    ///
    /// # Errors
    /// If the device fails.
    #[doc(hidden)]
    pub fn flush_remote_writes(self) -> Result<()> {
        self.ordinal().map_or(Ok(()), cuda::flush_remote_writes)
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
