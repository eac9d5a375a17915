//! Finds NCCL. It makes no link yet.
#![allow(unsafe_code)]

use std::path::PathBuf;

use disagg_core::{Result, error};
use disagg_memory::Device;
use disagg_transport::native::{Library, LibraryName};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};

const NAME: LibraryName =
    LibraryName { file: "libnccl.so.2", remedy: "install NCCL (pip: nvidia-nccl-cu13)" };

/// The `nccl` transport.
#[derive(Debug, Default)]
pub struct Nccl {
    library: Option<PathBuf>,
}

impl Nccl {
    /// Loads this file instead of searching for `libnccl.so.2`.
    #[must_use]
    pub fn library(mut self, library: Option<PathBuf>) -> Self {
        self.library = library;
        self
    }
}

#[async_trait]
impl Transport for Nccl {
    fn name(&self) -> &str {
        "nccl"
    }

    fn probe(&self, _: Device) -> Result<String> {
        // SAFETY: the user names the library.
        unsafe { Library::load(NAME, self.library.as_deref()) }.map(|_| NAME.file.into())
    }

    async fn outlet(&self, _: &LinkSetup, _: Relay) -> Result<Box<dyn Outlet>> {
        Err(error!(Unavailable, "it makes no link yet"))
    }

    async fn inlet(&self, _: &LinkSetup, _: Relay) -> Result<Box<dyn Inlet>> {
        Err(error!(Unavailable, "it makes no link yet"))
    }
}
