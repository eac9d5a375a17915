//! The transports of this build, and what one of your own implements.
//!
//! A [`Transport`] makes links: an [`Outlet`] on the sender and an [`Inlet`] on the receiver. A link only moves
//! bytes between two [`Ring`]s; the transceiver gathers, scatters and keeps the credits. Pass yours to
//! [`TransceiverBuilder::transport`](crate::TransceiverBuilder::transport), and check it with `disagg-testkit`.

use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_memory::Device;
pub use disagg_transport::{
    Address, Carriage, Direct, Extent, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Ring, RingShape,
    Run, Token, Transport, async_trait, listen,
};

use crate::Settings;

/// The transports of this build, as `settings` configure them, in the order in which `auto` tries them.
/// None has loaded its library yet.
pub fn built_in(#[allow(unused_variables)] settings: &Settings) -> Vec<Arc<dyn Transport>> {
    vec![
        #[cfg(feature = "local")]
        Arc::new(disagg_transport_local::Local::default()),
        #[cfg(feature = "efa")]
        Arc::new(
            disagg_transport_efa::Efa::default()
                .library(settings.efa_library.clone())
                .provider(settings.efa_provider.clone()),
        ),
        #[cfg(feature = "ucx")]
        Arc::new(disagg_transport_ucx::Ucx::default().library(settings.ucx_library.clone())),
        #[cfg(feature = "nccl")]
        Arc::new(
            disagg_transport_nccl::Nccl::default()
                .library(settings.nccl_library.clone())
                .max_communicators(settings.nccl_communicators),
        ),
        #[cfg(feature = "tcp")]
        Arc::new(disagg_transport_tcp::Tcp::default()),
    ]
}

/// The user's `own` come first, and hide those of the same name. One that the settings name must work here.
pub(crate) fn choose(
    own: &[Arc<dyn Transport>],
    settings: &Settings,
    device: Device,
) -> Result<Vec<Arc<dyn Transport>>> {
    let mut all = built_in(settings);
    for transport in own {
        all.retain(|other| other.name() != transport.name());
        all.insert(0, transport.clone());
    }
    ensure!(!all.is_empty(), Unavailable, "this build has no transport; enable the `tcp` or `local` feature");
    let find = |name: &String| {
        let transport = all.iter().find(|transport| transport.name() == name).ok_or_else(|| {
            let known: Vec<_> = all.iter().map(|transport| transport.name()).collect();
            error!(Unavailable, "this build has no transport {name:?}, only {}", known.join(", "))
        })?;
        transport.probe(device).map(|_| transport.clone()).map_err(|error| error.context(name))
    };
    if settings.transports.is_empty() {
        return Ok(all);
    }
    for name in
        own.iter().map(|own| own.name()).filter(|own| !settings.transports.iter().any(|name| name == own))
    {
        tracing::warn!("the transport {name:?} is not used, since the transports setting leaves it out");
    }
    settings.transports.iter().map(find).collect()
}
