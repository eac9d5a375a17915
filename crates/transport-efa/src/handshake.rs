//! How the two ends agree on their rails, and on the best memory that both can register.

use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_transport::onesided::Segment;
use disagg_transport::{Carriage, LinkSetup, Profile, Relay, blocking, drop_aside};
use serde::{Deserialize, Serialize};

use crate::Efa;
use crate::fabric::{Access, Key};
use crate::provider::{self, MAX_NICS, Provider, Rail, Reach};
use crate::rails::rail_count;

/// Over 8 rails of `tcp`, direct writes reach 8.4, 11.6 and 13.1 GB/s with runs of 8, 32 and 128 KiB, and the ring
/// 10 to 13. On 2 cores the ring is ahead at 32 KiB too. It has not been measured on a card.
const DIRECT_FROM: u64 = 64 << 10;

/// The providers on which closing the receiver's endpoint is proven to stop a write in flight. They place bytes only
/// during the receiver's own calls.
const FENCING_PROVIDERS: [&str; 2] = ["tcp", "tcp;ofi_rxm"];

#[derive(Serialize, Deserialize)]
struct Hello {
    provider: String,
    nics: usize,
}

/// What one end of a rail tells the other.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    name: Vec<u8>,
    pub depth: usize,
    pub largest_write: u64,
    pub pieces: usize,
    /// The memory that may be written. The sender offers none.
    pub segments: Vec<Segment<Key>>,
}

/// One end's rails, each connected, with the other end's offer.
pub struct Agreement {
    pub profile: Profile,
    pub rails: Vec<(Rail, Offer)>,
    /// Whether the pools are safe once the receiver's endpoints are closed.
    pub closing_fences: bool,
}

pub async fn agree(efa: &Efa, setup: &LinkSetup, relay: &mut Relay, access: Access) -> Result<Agreement> {
    let efa = efa.clone();
    let device = setup.device;
    let ip = setup.local_ip;
    let find = move || {
        let provider = Provider::load(&efa)?;
        let nics = provider.nics(device, false, ip)?;
        Ok((nics, Arc::new(provider)))
    };
    let (nics, provider) = blocking(find).await?;
    let lanes = provider::describe(&nics)?;
    ensure!(setup.named || nics[0].is_card(), Unavailable, "{lanes} is used only if both ends name `efa`");

    // A socket is served by one core, so there it takes several: 1 rail moves 3.1 GB/s, and 8 move 14.6.
    let rails_of_software = if nics[0].uses_ip { MAX_NICS.min(setup.ring.streams as usize) } else { 1 };
    let count = if nics[0].is_card() { nics.len() } else { rails_of_software };
    let ours = Hello { provider: nics[0].provider.clone(), nics: count };
    relay.send(&ours)?;
    let theirs: Hello = relay.receive().await?;
    ensure!(
        theirs.provider == ours.provider,
        Mismatch,
        "the ends have the libfabric providers {} and {}; give both the same provider and version",
        ours.provider,
        theirs.provider
    );
    ensure!((1..=MAX_NICS).contains(&theirs.nics), Protocol, "the peer claims {} NICs", theirs.nics);
    let count = rail_count(ours.nics, theirs.nics);
    let lanes = if count > 1 { format!("{lanes} ({count} rails)") } else { lanes };

    let mut failures = Vec::new();
    for reach in reaches(setup) {
        let provider = provider.clone();
        let setup = setup.clone();
        let opened = blocking(move || provider.open(&setup, reach, count, access)).await;
        // A failure is sent too, so that both ends go on to the next attempt together.
        let offers = match &opened {
            Ok((_, rails)) => offer(rails, access),
            Err(error) => Err(error.clone()),
        };
        relay.send(&offers)?;
        let answer = relay.receive::<Result<Vec<Offer>>>().await?.map_err(|error| error.context("the peer"));
        let offers = match offers.and(answer) {
            Ok(theirs) => theirs,
            Err(error) => {
                failures.push(error);
                drop_aside(opened);
                continue;
            }
        };
        let (ring, rails) = opened?;
        ensure!(offers.len() == count, Protocol, "the peer offers {} rails, not {count}", offers.len());
        let mut rails = Vec::from_iter(rails.into_iter().zip(offers));
        for (rail, offer) in &mut rails {
            rail.endpoint.connect(&offer.name)?;
        }

        let mut profile = Profile::staged(ring, Carriage::OneSided).over(lanes);
        if reach.pools {
            profile = profile.with_writes(DIRECT_FROM);
        }
        if let Some(reason) = failures.first() {
            profile = profile.fallback(reason);
        }
        let closing_fences = !reach.pools || FENCING_PROVIDERS.contains(&&*ours.provider);
        return Ok(Agreement { profile, rails, closing_fences });
    }
    Err(failures.pop().unwrap_or_else(|| error!(Invalid, "there was nothing to try")))
}

/// What to try, best first. Both ends list the same.
fn reaches(setup: &LinkSetup) -> Vec<Reach> {
    let ring_on_gpu = setup.device.is_gpu() && setup.peer_on_gpu;
    let mut reaches = vec![
        Reach { pools: setup.allow_direct, ring_on_gpu },
        Reach { pools: false, ring_on_gpu },
        Reach { pools: false, ring_on_gpu: false },
    ];
    reaches.dedup();
    reaches
}

fn offer(rails: &[Rail], access: Access) -> Result<Vec<Offer>> {
    let mut offers = Vec::new();
    for Rail { endpoint, nic, depth, segments, .. } in rails {
        let name = endpoint.name()?;
        let mut keys = Vec::new();
        if access == Access::Target {
            for segment in segments {
                keys.push(segment.with(endpoint.key(segment.handle)?));
            }
        }
        offers.push(Offer {
            name,
            depth: *depth,
            largest_write: nic.largest_write,
            pieces: nic.pieces,
            segments: keys,
        });
    }
    Ok(offers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_are_as_the_golden_file_has_them() {
        let file = include_str!("../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Hello>(file, "hello");
        disagg_testkit::golden::messages::<Result<Vec<Offer>>>(file, "offers");
    }
}
