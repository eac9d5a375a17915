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
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Cuda(ordinal) => write!(f, "GPU {ordinal}"),
        }
    }
}
