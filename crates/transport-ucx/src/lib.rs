//! Carries bytes by UCX's one-sided puts: over RDMA, CUDA IPC, shared memory or, only when named, tcp,
//! where active messages stand in for them.
//!
//! Long runs go from page to page and short ones through a ring, which lies on the GPU wherever the lanes can
//! reach that. `libucp.so.0`, version 1.14 or later, is loaded at run time, and obeys `UCX_TLS` and
//! `UCX_NET_DEVICES`.
//!
//! A *lane* is UCX's word for one of its transports on one device, such as `tcp/eth0`.
//!
//! Every link that writes to pages has a fence, which the `inlet` module describes. A lane that has none only stages.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.

mod active_message;
mod connection;
#[allow(unsafe_code)]
mod context;
mod domain;
mod emulation;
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
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::native::rdma_cards;
use disagg_transport::same_host::{ReleaseGuard, SenderWatch};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait, blocking};
use parking_lot::Mutex;

use context::Context;
use domain::Domain;
use inlet::UcxInlet;
use lanes::{Lane, Lanes};
use outlet::UcxOutlet;
use scope::Scope;
use sys::Api;
use worker::Worker;

/// The `ucx` transport. It keeps the pools registered until it is dropped.
#[derive(Default)]
pub struct Ucx {
    choices: Choices,
    opened: Arc<Mutex<Opened>>,
}

#[derive(Default)]
struct Opened {
    surveys: Vec<Survey>,
    domains: Vec<Weak<Domain>>,
    /// Those on the best cards. A spare card keeps the pools registered only for as long as a link uses it.
    kept: Vec<Arc<Domain>>,
}

/// The loaded library, and the lanes that it finds for a device under the user's own settings.
#[derive(Clone)]
struct Survey {
    device: Device,
    api: Api,
    found: Lanes,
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
            self.choices.library.is_some() || !rdma_cards().is_empty(),
            Unavailable,
            "without an RDMA card, UCX is loaded only if transports or ucx_library names it"
        );
        Ok(())
    }

    /// A link's domain and its first worker. A worker keeps its port for life, so links cannot share ports. If the
    /// configured range is used up, the worker listens on any port, which is better than no link.
    async fn first_worker(&self, setup: &LinkSetup, same_host: bool) -> Result<(Arc<Domain>, Worker)> {
        let scope = Scope::of(setup, same_host);
        let domain = self.domain(scope.clone(), setup.card_turn).await?;
        if let Some(worker) = domain.worker_if_room(Arc::default()).await? {
            return Ok((domain, worker));
        }
        let domain = self.domain(scope.on_any_port(), setup.card_turn).await?;
        let worker = domain.worker(Arc::default()).await?;
        Ok((domain, worker))
    }

    async fn domain(&self, scope: Scope, card_turn: u32) -> Result<Arc<Domain>> {
        let choices = self.choices.clone();
        let opened = self.opened.clone();
        blocking(move || opened.lock().domain(&choices, scope, card_turn)).await
    }
}

impl Opened {
    fn survey(&mut self, choices: &Choices, device: Device) -> Result<Survey> {
        if let Some(survey) = self.surveys.iter().find(|survey| survey.device == device) {
            return Ok(survey.clone());
        }
        let survey = choices.survey(device)?;
        self.surveys.push(survey.clone());
        Ok(survey)
    }

    /// It blocks.
    fn domain(&mut self, choices: &Choices, scope: Scope, card_turn: u32) -> Result<Arc<Domain>> {
        let Survey { device, api, found } = self.survey(choices, scope.device)?;
        let scope =
            scope.choose_cards(&found, Path::new("/sys"), device.pci_address()?.as_deref(), card_turn);
        self.domains.retain(|domain| domain.strong_count() > 0);
        if let Some(domain) =
            self.domains.iter().filter_map(Weak::upgrade).find(|domain| domain.scope == scope)
        {
            return Ok(domain);
        }
        let domain = Arc::new(Domain::open(api, scope, &found)?);
        self.domains.push(Arc::downgrade(&domain));
        if !domain.scope.has_spare_card {
            self.kept.push(domain.clone());
        }
        Ok(domain)
    }
}

impl Choices {
    fn survey(&self, device: Device) -> Result<Survey> {
        let api = Api::load(self.library.as_deref())?;
        let mut settings = vec![("RCACHE_ENABLE".into(), "n".into())];
        if let Some(list) = &self.transports {
            settings.push(("TLS".into(), list.clone()));
        }
        Ok(Survey { device, api, found: Context::open(api, device, &settings)?.lanes() })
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
        let Survey { api, found: lanes, .. } = self.opened.lock().survey(&self.choices, device)?;
        let [major, minor, release] = api.version;
        let found = format!("UCX {major}.{minor}.{release} with {lanes}");
        Ok(match domain::gpu_support(&api, &lanes) {
            Err(reason) if device.is_gpu() => format!("{found}; GPU memory goes through the host: {reason}"),
            _ => found,
        })
    }

    fn prepare(&self, setup: &LinkSetup) -> Result<()> {
        let mut opened = self.opened.lock();
        if !opened.survey(&self.choices, setup.device)?.found.any(Lane::is_connection) {
            return Ok(());
        }
        let domain = opened.domain(&self.choices, Scope::between_hosts(setup), 0)?;
        let can_reach_pools = !setup.device.is_gpu() || domain.check_gpu_support().is_ok();
        if setup.allow_direct && can_reach_pools {
            domain.pools(setup).lease_blocking()?;
        }
        Ok(())
    }

    async fn outlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Outlet>> {
        let release_guard = ReleaseGuard::offer(setup, &mut relay).await?;
        let (domain, worker) = self.first_worker(setup, release_guard.is_some()).await?;
        Ok(Box::new(UcxOutlet::connect(domain, worker, release_guard, setup, relay).await?))
    }

    async fn inlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Inlet>> {
        let watch = SenderWatch::accept(setup, &mut relay).await?;
        let (domain, worker) = self.first_worker(setup, watch.is_some()).await?;
        Ok(Box::new(UcxInlet::accept(domain, worker, watch, setup, relay).await?))
    }
}
