//! The transports of this build, and what one of your own implements.
//!
//! A [`Transport`] makes links: an [`Outlet`] on the sender and an [`Inlet`] on the receiver. A link only moves
//! bytes between two [`Ring`]s; the transceiver gathers, scatters and keeps the credits. Pass yours to
//! [`TransceiverBuilder::transport`](crate::TransceiverBuilder::transport), and check it with `disagg-testkit`.

use std::sync::Arc;

use disagg_core::{Error, Result, ensure, error};
use disagg_memory::Device;
pub use disagg_transport::{
    Address, Carriage, Direct, Extent, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Ring, RingShape,
    Run, Token, Transport, async_trait, listen,
};

use crate::Settings;

/// The transports of this build, as `settings` configure them, in the order in which `auto` tries them.
/// None has loaded its library yet.
pub fn built_in(settings: &Settings) -> Vec<Arc<dyn Transport>> {
    candidates(settings, Device::Host).into_iter().map(|candidate| candidate.transport).collect()
}

/// A built-in transport, and whether `auto` has a use for it here, as far as that is known without its library.
struct Candidate {
    transport: Arc<dyn Transport>,
    worth_loading: Result<()>,
}

#[allow(unused_variables)]
fn candidates(settings: &Settings, device: Device) -> Vec<Candidate> {
    vec![
        #[cfg(feature = "local")]
        Candidate { worth_loading: Ok(()), transport: Arc::new(disagg_transport_local::Local::default()) },
        #[cfg(feature = "efa")]
        {
            let efa = disagg_transport_efa::Efa::default()
                .library(settings.efa_library.clone())
                .provider(settings.efa_provider.as_deref().map(str::to_ascii_lowercase));
            Candidate { worth_loading: efa.check_worth_loading(), transport: Arc::new(efa) }
        },
        #[cfg(feature = "ucx")]
        {
            let ucx = disagg_transport_ucx::Ucx::default().library(settings.ucx_library.clone());
            Candidate { worth_loading: ucx.check_worth_loading(), transport: Arc::new(ucx) }
        },
        #[cfg(feature = "nccl")]
        {
            let nccl = disagg_transport_nccl::Nccl::default()
                .library(settings.nccl_library.clone())
                .max_communicators(settings.nccl_communicators);
            Candidate { worth_loading: nccl.check_worth_loading(device), transport: Arc::new(nccl) }
        },
        #[cfg(feature = "tcp")]
        Candidate { worth_loading: Ok(()), transport: Arc::new(disagg_transport_tcp::Tcp::default()) },
    ]
}

/// The transports that a rank will try, best first. Their libraries are loaded now, and never while it serves.
///
/// The user's `own` come first, and hide those of the same name. One that the settings name must work here.
pub(crate) fn choose(
    own: &[Arc<dyn Transport>],
    settings: &Settings,
    device: Device,
) -> Result<Vec<Arc<dyn Transport>>> {
    let is_auto = settings.transports.is_empty();
    let mut all = Vec::new();
    for candidate in candidates(settings, device) {
        if own.iter().all(|own| own.name() != candidate.transport.name()) {
            all.push(if is_auto { candidate.load_or_pass_over(device) } else { candidate.transport });
        }
    }
    for transport in own {
        all.retain(|other| other.name() != transport.name());
        all.insert(0, transport.clone());
    }
    ensure!(!all.is_empty(), Unavailable, "this build has no transport; enable the `tcp` or `local` feature");
    if is_auto {
        return Ok(all);
    }
    let find = |name: &String| {
        let transport =
            all.iter().find(|transport| transport.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
                let known: Vec<_> = all.iter().map(|transport| transport.name()).collect();
                error!(Unavailable, "this build has no transport {name:?}, only {}", known.join(", "))
            })?;
        transport.probe(device).map(|_| transport.clone()).map_err(|error| error.context(name))
    };
    let is_named = |own: &str| settings.transports.iter().any(|name| name.eq_ignore_ascii_case(own));
    for name in own.iter().map(|own| own.name()).filter(|own| !is_named(own)) {
        tracing::warn!("the transport {name:?} is not used, since the transports setting leaves it out");
    }
    settings.transports.iter().map(find).collect()
}

impl Candidate {
    fn load_or_pass_over(self, device: Device) -> Arc<dyn Transport> {
        let name = self.transport.name().to_owned();
        if let Err(reason) = self.worth_loading {
            return Arc::new(PassedOver { name, reason });
        }
        match self.transport.probe(device) {
            Ok(_) => self.transport,
            Err(reason) => {
                // There is a card, or the user has named a file, so a slower link would come as a surprise.
                tracing::warn!("the transport {name:?} is passed over: {reason}");
                Arc::new(PassedOver { name, reason })
            }
        }
    }
}

/// Stands in for a transport that `auto` cannot use, and gives the reason to each link that would have tried it.
struct PassedOver {
    name: String,
    reason: Error,
}

#[async_trait]
impl Transport for PassedOver {
    fn name(&self) -> &str {
        &self.name
    }

    fn probe(&self, _: Device) -> Result<String> {
        Err(self.reason.clone())
    }

    async fn outlet(&self, _: &LinkSetup, _: Relay) -> Result<Box<dyn Outlet>> {
        Err(self.reason.clone())
    }

    async fn inlet(&self, _: &LinkSetup, _: Relay) -> Result<Box<dyn Inlet>> {
        Err(self.reason.clone())
    }
}
