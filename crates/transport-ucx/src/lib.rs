//! Carries bytes by UCX's one-sided puts: over RDMA, CUDA IPC, shared memory or, only when named, tcp,
//! where active messages stand in for them.
//!
//! Long runs go from page to page and short ones through a ring, which lies on the GPU wherever the lanes can
//! reach that. `libucp.so.0`, version 1.14 or later, is loaded at run time, and obeys `UCX_TLS` and
//! `UCX_NET_DEVICES`.
//!
//! A *lane* is UCX's word for one of its transports on one device, such as `tcp/eth0`.
//!
//! Over tcp and shared memory the receiver's own workers place the bytes, so destroying them is the fence. On
//! other lanes the fence waits for a sender on the same host to let go or exit. Between hosts, RDMA has no
//! fence: a lost sender's pages stay in quarantine until the operator evicts it.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.

mod active_message;
mod connection;
#[allow(unsafe_code)]
mod context;
mod domain;
mod handshake;
mod inlet;
mod lanes;
#[allow(unsafe_code)]
mod memory;
mod outlet;
#[allow(unsafe_code)]
mod requests;
mod scope;
#[allow(unsafe_code)]
mod sys;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod worker;
mod worker_task;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::native::rdma_drivers;
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait, blocking};
use parking_lot::Mutex;

use context::Context;
use domain::Domain;
use inlet::UcxInlet;
use lanes::Lanes;
use outlet::UcxOutlet;
use scope::Scope;
use sys::Api;
use worker::Worker;

/// The `ucx` transport. It keeps the pools registered from their first link until it is dropped.
#[derive(Default)]
pub struct Ucx {
    choices: Choices,
    domains: Arc<Mutex<Vec<Arc<Domain>>>>,
}

#[derive(Clone, Debug, Default)]
struct Choices {
    library: Option<PathBuf>,
    transports: Option<String>,
}

impl Ucx {
    /// Loads this file instead of searching for `libucp.so.0`.
    #[must_use]
    pub fn library(mut self, library: Option<PathBuf>) -> Self {
        self.choices.library = library;
        self
    }

    /// Lets UCX choose only among these of its transports. The list is written like `UCX_TLS`, and replaces it.
    #[must_use]
    #[doc(hidden)]
    pub fn transports(mut self, list: impl Into<String>) -> Self {
        self.choices.transports = Some(list.into());
        self
    }

    /// Checks whether UCX can be of use to a rank whose settings do not name it. This loads nothing.
    ///
    /// # Errors
    /// If the host has no RDMA card and no library was named.
    pub fn check_worth_loading(&self) -> Result<()> {
        ensure!(
            self.choices.library.is_some() || !rdma_drivers().is_empty(),
            Unavailable,
            "without an RDMA card, UCX is loaded only if transports or ucx_library names it"
        );
        Ok(())
    }

    /// A link's domain and its first worker. A worker keeps its port for life, so links cannot share ports. If the
    /// configured range is used up, the worker listens on any port, which is better than no link.
    async fn first_worker(&self, setup: &LinkSetup) -> Result<(Arc<Domain>, Worker)> {
        let domain = self.domain(Scope::of(setup)).await?;
        if let Some(worker) = domain.worker_if_room(Arc::default()).await? {
            return Ok((domain, worker));
        }
        let domain = self.domain(Scope::of(setup).on_any_port()).await?;
        let worker = domain.worker(Arc::default()).await?;
        Ok((domain, worker))
    }

    async fn domain(&self, scope: Scope) -> Result<Arc<Domain>> {
        let choices = self.choices.clone();
        let domains = self.domains.clone();
        blocking(move || {
            let mut domains = domains.lock();
            if let Some(domain) = domains.iter().find(|domain| domain.scope == scope) {
                return Ok(domain.clone());
            }
            let (api, found) = choices.survey(scope.device)?;
            let domain = Arc::new(Domain::open(api, scope, &found)?);
            domains.push(domain.clone());
            Ok(domain)
        })
        .await
    }
}

impl Choices {
    /// Loads the library, and lists the lanes that it finds under the user's own settings.
    fn survey(&self, device: Device) -> Result<(Api, Lanes)> {
        let api = Api::load(self.library.as_deref())?;
        let mut settings = vec![("RCACHE_ENABLE".into(), "n".into())];
        if let Some(list) = &self.transports {
            settings.push(("TLS".into(), list.clone()));
        }
        Ok((api, Context::open(api, device, &settings)?.lanes()))
    }
}

impl fmt::Debug for Ucx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ucx").field(&self.choices).finish()
    }
}

#[async_trait]
impl Transport for Ucx {
    fn name(&self) -> &str {
        "ucx"
    }

    fn probe(&self, device: Device) -> Result<String> {
        let (api, lanes) = self.choices.survey(device)?;
        let [major, minor, release] = api.version;
        let found = format!("UCX {major}.{minor}.{release} with {lanes}");
        Ok(match domain::gpu_support(&api, &lanes) {
            Err(reason) if device.is_gpu() => format!("{found}; GPU memory goes through the host: {reason}"),
            _ => found,
        })
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        let (domain, worker) = self.first_worker(setup).await?;
        Ok(Box::new(UcxOutlet::connect(domain, worker, setup, relay).await?))
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        let (domain, worker) = self.first_worker(setup).await?;
        Ok(Box::new(UcxInlet::accept(domain, worker, setup, relay).await?))
    }
}
