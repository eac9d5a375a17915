//! How the two ends agree on their rails, and on the best memory that both can register.

use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_transport::native::{Choice, WorkerShare};
use disagg_transport::onesided::Segment;
use disagg_transport::same_host::{ReleaseGuard, SenderWatch};
use disagg_transport::{Carriage, LinkSetup, Profile, Relay, blocking, drop_aside};
use serde::{Deserialize, Serialize};

use crate::Efa;
use crate::fabric::{Access, Key, Nic};
use crate::provider::{self, End, MAX_NICS, Provider, Rail, Reach, SharedPools};
use crate::rails::rail_count;

/// Over 8 rails of `tcp`, direct writes reach 8.4, 11.6 and 13.1 GB/s with runs of 8, 32 and 128 KiB, and the ring
/// 10 to 13. On 2 cores the ring is ahead at 32 KiB too.
const DIRECT_FROM: u64 = 64 << 10;
/// EFA is reported to reach a quarter of its rate with writes of 64 KiB, and four fifths with these.
const DIRECT_FROM_ON_A_CARD: u64 = 256 << 10;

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
    pub shared: Option<SharedPools>,
    pub neighbour: Neighbour,
    pub workers: WorkerShare,
}

/// What proves that a sender has stopped, where the provider has no fence. It takes two ends on one host.
#[derive(Default)]
pub struct Neighbour {
    pub watch: Option<SenderWatch>,
    pub release_guard: Option<ReleaseGuard>,
}

pub async fn agree(efa: &Efa, setup: &LinkSetup, relay: &mut Relay, access: Access) -> Result<Agreement> {
    let efa = efa.clone();
    let LinkSetup { device, local_ip, card_turn, .. } = *setup;
    let find = move || {
        let provider = Provider::load(&efa)?;
        let nics = provider.nics(device, false, local_ip, card_turn)?;
        Ok((nics, Arc::new(provider)))
    };
    let (Choice { cards: nics, is_spare }, provider) = blocking(find).await?;
    let lanes = provider::describe(&nics)?;
    let nic = &nics[0];
    ensure!(setup.named || nic.is_card(), Unavailable, "{lanes} is used only if both ends name `efa`");
    let mut setup = if nic.is_card() { setup.for_a_card() } else { setup.clone() };
    let (count, workers) = agree_on_rails(&nics, &setup, relay).await?;
    let lanes = if count > 1 { format!("{lanes} ({count} rails)") } else { lanes };

    // A rank has few wide links, and any number of narrow ones.
    let is_heavy = setup.is_narrow && nic.has_large_buffers();

    let mut failures = Vec::new();
    let mut neighbour = Neighbour::default();
    if setup.allow_direct && !nic.ends_in_the_receiver() && !nic.has_hardware_keys() {
        if access == Access::Source {
            neighbour.release_guard = ReleaseGuard::offer(&setup, relay).await?;
        } else {
            neighbour.watch = SenderWatch::accept(&setup, relay).await?;
        }
        if neighbour.watch.is_none() && neighbour.release_guard.is_none() {
            setup.allow_direct = false;
            failures.push(error!(
                Unavailable,
                "efa stages, since nothing could stop a lost sender's writes over {lanes}"
            ));
        }
    }
    for reach in reaches(&setup) {
        let provider = provider.clone();
        let setup = setup.clone();
        let opened = blocking(move || provider.open(&setup, reach, count, access)).await;
        // A failure is sent too, so that both ends go on to the next attempt together.
        let offers = match &opened {
            Ok(end) => offer(&end.rails),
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
        let End { ring, rails, shared } = opened?;
        ensure!(offers.len() == count, Protocol, "the peer offers {} rails, not {count}", offers.len());
        let mut rails = Vec::from_iter(rails.into_iter().zip(offers));
        for (rail, offer) in &mut rails {
            rail.endpoint.connect(&offer.name)?;
        }

        let mut profile = Profile::staged(ring, Carriage::OneSided).over(lanes);
        if reach.pools {
            profile = profile.with_writes(if nic.is_card() { DIRECT_FROM_ON_A_CARD } else { DIRECT_FROM });
        } else {
            neighbour = Neighbour::default();
        }
        if let Some(reason) = failures.first() {
            profile = profile.fallback(reason);
        }
        if is_spare {
            profile = profile.on_spare_card();
        }
        profile.is_heavy = is_heavy;
        return Ok(Agreement { profile, rails, shared, neighbour, workers });
    }
    Err(failures.pop().unwrap_or_else(|| error!(Invalid, "there was nothing to try")))
}

/// Checks that both ends have one provider, and gives the number of rails.
async fn agree_on_rails(nics: &[Nic], setup: &LinkSetup, relay: &mut Relay) -> Result<(usize, WorkerShare)> {
    let nic = &nics[0];
    // A socket is served by one core, so there it takes several: 1 rail moves 3.1 GB/s, and 8 move 14.6.
    let mut workers =
        if nic.ends_in_the_receiver() { WorkerShare::take(setup) } else { WorkerShare::default() };
    let count = if nic.is_card() && !setup.is_narrow { nics.len() } else { workers.count().min(MAX_NICS) };
    let ours = Hello { provider: nic.provider_name().into(), nics: count };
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
    let count = if nic.ends_in_the_receiver() {
        ours.nics.min(theirs.nics)
    } else {
        rail_count(ours.nics, theirs.nics)
    };
    workers.keep(count);
    Ok((count, workers))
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

fn offer(rails: &[Rail]) -> Result<Vec<Offer>> {
    let offer = |Rail { endpoint, nic, depth, targets, .. }: &Rail| {
        Ok(Offer {
            name: endpoint.name()?,
            depth: *depth,
            largest_write: nic.largest_write,
            pieces: nic.pieces,
            segments: targets.clone(),
        })
    };
    rails.iter().map(offer).collect()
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
