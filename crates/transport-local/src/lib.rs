//! Carries bytes between processes on one host, by mapping the receiver's memory into the sender.
//!
//! Where the pools can be mapped, the sender's copy engine writes straight into them. Where they cannot, it
//! fills a ring that the receiver shares. Only a trial mapping decides, never a host's name.
//!
//! A mapping cannot be taken back, so the fence waits for the sender to let go of it, or to exit.

mod channel;
mod liveness;
mod sharing;

use std::sync::Arc;

use disagg_core::{Result, error};
use disagg_memory::{Device, Region};
use disagg_transport::{
    Carriage, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Ring, Transport, async_trait,
};

use channel::Channel;
use liveness::{Farewell, Watch};
use sharing::{map, offer};

/// The `local` transport.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Local;

#[async_trait]
impl Transport for Local {
    fn name(&self) -> &str {
        "local"
    }

    async fn outlet(&self, setup: &LinkSetup, relay: &mut Relay) -> Result<Box<dyn Outlet>> {
        let channel = Channel::accept(relay).await?;
        let farewell = Farewell::introduce(&channel).await?;
        if let Ok(pools) = map(&channel, relay, setup.device).await? {
            return Ok(Box::new(LocalOutlet {
                profile: Profile::mapped(),
                mapping: Some(pools.into()),
                _farewell: farewell,
            }));
        }
        let mut ring = Err(no_ring());
        for _ in ring_devices(setup) {
            ring = map(&channel, relay, setup.device)
                .await?
                .and_then(|mut regions| regions.pop().ok_or_else(no_ring));
            if ring.is_ok() {
                break;
            }
        }
        Ok(Box::new(LocalOutlet { profile: staged(ring?, setup)?, mapping: None, _farewell: farewell }))
    }

    async fn inlet(&self, setup: &LinkSetup, relay: &mut Relay) -> Result<Box<dyn Inlet>> {
        let channel = Channel::dial(relay).await?;
        let watch = Watch::meet(&channel).await?;
        let pools = match (setup.allow_direct, setup.device.is_gpu() == setup.peer_on_gpu, &watch) {
            (false, ..) => Err(error!(Unavailable, "the settings force staging")),
            (_, false, _) => Err(error!(Unavailable, "one cache is on a GPU and the other on the host")),
            (.., None) => Err(error!(Unavailable, "the sender's process cannot be watched")),
            _ => Ok(setup.pools.to_vec()),
        };
        match offer(&channel, relay, pools).await? {
            Ok(()) => return Ok(Box::new(LocalInlet { profile: Profile::mapped(), watch })),
            Err(reason) if setup.allow_direct => {
                tracing::warn!("the local link stages, since the cache cannot be mapped: {reason}")
            }
            Err(_) => {}
        }
        let mut ring = Err(no_ring());
        for device in ring_devices(setup) {
            let region = Region::allocate(device, Ring::bytes(setup.ring))
                .and_then(|region| region.reachable_from(setup.device));
            ring = offer(&channel, relay, region.clone().map(|region| vec![region])).await?.and(region);
            if ring.is_ok() {
                break;
            }
        }
        Ok(Box::new(LocalInlet { profile: staged(ring?, setup)?, watch: None }))
    }
}

/// Where to try the ring, best first. Both ends list equally many.
fn ring_devices(setup: &LinkSetup) -> impl Iterator<Item = Device> + use<> {
    Some(setup.device).filter(|device| device.is_gpu() && setup.peer_on_gpu).into_iter().chain([Device::Host])
}

fn staged(ring: Region, setup: &LinkSetup) -> Result<Profile> {
    Ok(Profile::staged(Ring::new(ring, setup.ring)?, Carriage::OneSided))
}

fn no_ring() -> disagg_core::Error {
    error!(Protocol, "the receiver shared no ring")
}

struct LocalOutlet {
    profile: Profile,
    mapping: Option<Arc<[Region]>>,
    _farewell: Farewell,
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
    watch: Option<Watch>,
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
