//! Finds libfabric. It makes no link yet.
#![allow(unsafe_code)]

use std::path::PathBuf;

use disagg_core::{Result, error};
use disagg_memory::Device;
use disagg_transport::native::{Library, LibraryName};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};

const NAME: LibraryName =
    LibraryName { file: "libfabric.so.1", remedy: "install libfabric 1.17 or later (Debian: libfabric1)" };

/// The `efa` transport.
#[derive(Debug, Default)]
pub struct Efa {
    library: Option<PathBuf>,
    provider: Option<String>,
}

impl Efa {
    /// Loads this file instead of searching for `libfabric.so.1`.
    #[must_use]
    pub fn library(mut self, library: Option<PathBuf>) -> Self {
        self.library = library;
        self
    }

    /// Uses another RDM provider than `efa`.
    #[must_use]
    pub fn provider(mut self, provider: Option<String>) -> Self {
        self.provider = provider;
        self
    }
}

#[async_trait]
impl Transport for Efa {
    fn name(&self) -> &str {
        "efa"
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
