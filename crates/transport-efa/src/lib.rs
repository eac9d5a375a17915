//! Carries bytes by libfabric's one-sided writes, over AWS's Elastic Fabric Adapter or any other RDM provider.
//!
//! A link has one or more *rails*, each a pair of endpoints on a pair of NICs, and stripes its bytes over them.
//! Long runs go from page to page, and short ones through a ring. GPU memory that the provider cannot register
//! passes through a pinned host ring, which the link reports as a fallback.
//!
//! Every link that writes to pages has a fence, which the `inlet` module describes. A provider that has none only stages.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.

mod fabric;
mod handshake;
mod inlet;
mod link;
mod outlet;
mod provider;
mod rails;
mod registry;
mod sending;
mod sys;
mod window;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::native::{RdmaCard, rdma_cards};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};

use inlet::EfaInlet;
use outlet::EfaOutlet;
use provider::Provider;
use registry::Registry;

/// The `efa` transport. Clones share their registrations.
#[derive(Clone, Debug, Default)]
pub struct Efa {
    library: Option<PathBuf>,
    provider: Option<String>,
    registry: Arc<Registry>,
}

impl Efa {
    /// Loads this file instead of searching for `libfabric.so.1`.
    #[must_use]
    pub fn library(self, library: Option<PathBuf>) -> Self {
        Self { library, registry: Arc::default(), ..self }
    }

    /// Uses another RDM provider than `efa`, such as `tcp`.
    ///
    /// `shm` is only for tests of GPU registration: with both ends in one process, it has crashed in 2.6.
    #[must_use]
    pub fn provider(self, provider: Option<String>) -> Self {
        Self { provider, registry: Arc::default(), ..self }
    }

    /// Checks whether libfabric can be of use to a rank whose settings do not name it. This loads nothing.
    ///
    /// # Errors
    /// If the host has no EFA card, and neither a library nor a provider was named.
    pub fn check_worth_loading(&self) -> Result<()> {
        let is_configured = self.library.is_some() || self.provider.is_some();
        ensure!(
            is_configured || rdma_cards().iter().any(RdmaCard::is_efa),
            Unavailable,
            "without an EFA card, libfabric is loaded only if transports, efa_library or efa_provider asks for it"
        );
        Ok(())
    }
}

#[async_trait]
impl Transport for Efa {
    fn name(&self) -> &str {
        "efa"
    }

    fn probe(&self, device: Device) -> Result<String> {
        let provider = Provider::load(self)?;
        let ip = Ipv4Addr::LOCALHOST.into();
        let nics = provider.nics(device, false, ip, 0)?.cards;
        let found = format!("libfabric {}, {}", provider.api.version(), provider::describe(&nics)?);
        if !device.is_gpu() {
            return Ok(found);
        }
        Ok(match provider.try_gpu_memory(device, ip) {
            Ok(()) => format!("{found}, with GPU memory"),
            Err(reason) => format!("{found}, through host memory: {reason}"),
        })
    }

    fn prepare(&self, setup: &LinkSetup) -> Result<()> {
        Provider::load(self)?.register_ahead(setup)
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        Ok(Box::new(EfaOutlet::new(self, setup, relay).await?))
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        Ok(Box::new(EfaInlet::new(self, setup, relay).await?))
    }
}
