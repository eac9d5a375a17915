//! Carries bytes between processes on one host, by mapping the receiver's memory into the sender.
//!
//! Where the pools can be mapped, the sender's copy engine writes straight into them. Where they cannot, it
//! fills a ring that the receiver shares. Only a trial mapping decides, never a host's name.
//!
//! A mapping cannot be taken back, so the fence waits for the sender to let go of it, or to exit.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.

mod proof;
mod sharing;

use std::sync::Arc;

use disagg_core::{Error, Result, error};
use disagg_memory::{Device, Mailbox, Region};
use disagg_transport::same_host::{Channel, ReleaseGuard, SenderWatch};
use disagg_transport::{
    Carriage, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Ring, Transport, async_trait, blocking,
};

use sharing::{map, offer, share};

/// The `local` transport.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Local;

#[async_trait]
impl Transport for Local {
    fn name(&self) -> &str {
        "local"
    }

    async fn outlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Outlet>> {
        let relay = &mut relay;
        let channel = Channel::accept(relay, setup.shared_directory.as_deref()).await?;
        let release_guard = ReleaseGuard::introduce(&channel, setup.device).await?;
        let mailbox = map(&channel, relay, Device::Host).await?.ok().and_then(|mut regions| regions.pop());
        let peer_access = proof::write(&channel, relay, setup).await?;
        // Try the pools first, and failing that a ring on each device in turn. The inlet takes the same steps.
        let unmapped = match map(&channel, relay, setup.device).await? {
            Ok(pools) => {
                let mapping = Some(pools.into());
                return Ok(Box::new(LocalOutlet {
                    profile: with_mailbox(mailbox, Profile::mapped()),
                    mapping,
                    _release_guard: release_guard,
                }));
            }
            Err(reason) => reason,
        };
        let mut ring = Err(no_ring());
        for _ in ring_devices(setup, &peer_access) {
            ring = map(&channel, relay, setup.device)
                .await?
                .and_then(|mut regions| regions.pop().ok_or_else(no_ring));
            if ring.is_ok() {
                break;
            }
        }
        Ok(Box::new(LocalOutlet {
            profile: with_mailbox(mailbox, staged(ring?, setup, &unmapped)?),
            mapping: None,
            _release_guard: release_guard,
        }))
    }

    async fn inlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Inlet>> {
        let relay = &mut relay;
        let channel = Channel::dial(relay, setup.shared_directory.as_deref()).await?;
        let watch = SenderWatch::meet(&channel).await?;
        let mailbox = share(&channel, relay, Region::allocate(Device::Host, Mailbox::BYTES)).await?.ok();
        let peer_access = proof::check(&channel, relay, setup).await?;
        let pools = if let Err(reason) = &peer_access {
            Err(reason.clone())
        } else if !setup.allow_direct {
            Err(error!(Unavailable, "the settings force staging"))
        } else if setup.device.is_gpu() != setup.peer_on_gpu {
            Err(error!(Unavailable, "one cache is on a GPU and the other on the host"))
        } else if watch.is_none() {
            Err(error!(Unavailable, "the sender's exit cannot be seen, or under MPS would prove nothing"))
        } else {
            Ok(setup.pools.to_vec())
        };
        let Err(unmapped) = offer(&channel, relay, pools).await? else {
            return Ok(Box::new(LocalInlet { profile: with_mailbox(mailbox, Profile::mapped()), watch }));
        };
        let mut ring = Err(no_ring());
        for device in ring_devices(setup, &peer_access) {
            let bytes = Ring::bytes(setup.ring);
            let cache = setup.device;
            let region = blocking(move || Region::allocate(device, bytes)?.reachable_from(cache)).await;
            ring = share(&channel, relay, region).await?;
            if ring.is_ok() {
                break;
            }
        }
        Ok(Box::new(LocalInlet {
            profile: with_mailbox(mailbox, staged(ring?, setup, &unmapped)?),
            watch: None,
        }))
    }
}

/// Where to try the ring, best first. Both ends list equally many.
fn ring_devices(setup: &LinkSetup, peer_access: &Result<()>) -> Vec<Device> {
    if peer_access.is_ok() { setup.ring_devices() } else { vec![Device::Host] }
}

/// Staging is a fallback unless it was asked for, or a copy over PCIe is due anyway.
fn staged(ring: Region, setup: &LinkSetup, unmapped: &Error) -> Result<Profile> {
    let left_gpu = setup.device.is_gpu() && !ring.device().is_gpu();
    let profile = Profile::staged(Ring::new(ring, setup.ring)?, Carriage::OneSided);
    let crosses_pcie_anyway = setup.device.is_gpu() != setup.peer_on_gpu;
    Ok(if crosses_pcie_anyway {
        profile
    } else if left_gpu {
        profile.fallback(format_args!(
            "local stages through the host, since the GPUs cannot share memory: {unmapped}"
        ))
    } else if setup.allow_direct {
        profile
            .fallback(format_args!("local stages, since the receiver's cache cannot be mapped: {unmapped}"))
    } else {
        profile
    })
}

fn with_mailbox(mailbox: Option<Region>, mut profile: Profile) -> Profile {
    profile.mailbox = mailbox;
    profile
}

fn no_ring() -> Error {
    error!(Protocol, "the receiver shared no ring")
}

struct LocalOutlet {
    profile: Profile,
    mapping: Option<Arc<[Region]>>,
    _release_guard: ReleaseGuard,
}

#[async_trait]
impl Outlet for LocalOutlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Our ring is the receiver's, so a gathered chunk has arrived.
    async fn send(&self, _: u32, _: &Payload) -> Result<()> {
        Ok(())
    }

    fn mapping(&self) -> Option<Arc<[Region]>> {
        self.mapping.clone()
    }
}

struct LocalInlet {
    profile: Profile,
    /// Only a sender that has mapped the pools needs watching.
    watch: Option<SenderWatch>,
}

#[async_trait]
impl Inlet for LocalInlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn fence(&self) {
        if let Some(watch) = &self.watch {
            watch.gone().await;
        }
    }
}
