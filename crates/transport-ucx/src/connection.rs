//! One endpoint of a sender, and the trials that show which memory it reaches without the receiver's help.

use std::sync::Arc;

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::same_host::ReleaseGuard;
use disagg_transport::{LinkSetup, Ring};

use crate::domain::Domain;
use crate::engine::Engine;
use crate::handshake::Address;
use crate::lanes::{Lane, Lanes};
use crate::memory::{Key, Operation, Pools, Registration};
use crate::worker::{Verb, Worker};

/// Too long for the protocols of tiny messages, which may take other lanes.
const TRIAL_BYTES: u64 = 4096;

/// Our memory, and the receiver's.
pub type Pair<Ours, Theirs> = (Arc<Ours>, Arc<Theirs>);

pub struct Connection {
    pub engine: Engine,
    /// UCX's, of the endpoint.
    pub description: String,
    /// Whether any trial went over one. The pools may, though the ring does not.
    over_a_card: bool,
}

impl Connection {
    pub async fn new(
        domain: &Domain,
        worker: Worker,
        address: Address,
        release_guard: &Arc<Option<ReleaseGuard>>,
    ) -> Result<Self> {
        let (worker, description) = domain.prepare(worker, move |worker| worker.connect(&address)).await?;
        let copies = Lanes::of_endpoint(&description).end_in_a_worker();
        let engine = Engine::start(worker, domain.scope.device, copies)?;
        engine.keep(release_guard.clone());
        Ok(Self { engine, description, over_a_card: false })
    }

    /// Ends the trials. Behind a card it reads back, as much as a trial and into memory like the `ring`'s, so that
    /// UCX picks the puts' lane.
    pub async fn into_engine(mut self, domain: &Domain, ring: &Ring) -> Result<Engine> {
        if self.over_a_card {
            self.engine.read_back_into(domain.allocate(ring.region().device(), TRIAL_BYTES).await?);
        }
        Ok(self.engine)
    }

    pub fn takes_parcels(&self, memory: &Registration) -> bool {
        !memory.region.device().is_gpu() && Lanes::of_messages(&self.description).any(Lane::is_tcp)
    }

    /// Moves the first bytes of one to the other, and gives the lanes that they took.
    pub async fn trial(&mut self, verb: Verb, ours: &Arc<Registration>, theirs: &Arc<Key>) -> Result<Trial> {
        let len = TRIAL_BYTES.min(ours.region.len()).min(theirs.len);
        let operation = Operation { ours: (ours.clone(), 0), theirs: (theirs.clone(), 0), len };
        if self.takes_parcels(ours) {
            self.engine.submit(Verb::Parcel, vec![operation]).await?;
            return Ok(Trial { lanes: Lanes::of_messages(&self.description), by_hardware: false });
        }
        let request = self.engine.submit(verb, vec![operation]).await?;
        let lanes = Lanes::of_put(&request, &self.description);
        self.over_a_card |= lanes.any(Lane::is_card);
        Ok(Trial { by_hardware: is_by_hardware(&request, &lanes), lanes })
    }

    pub async fn try_ring(
        &mut self,
        domain: &Domain,
        setup: &LinkSetup,
        device: Device,
        offer: Result<Key>,
    ) -> Result<(Ring, Pair<Registration, Key>, Lanes)> {
        let theirs = Arc::new(offer?);
        ensure!(
            theirs.len >= Ring::bytes(setup.ring),
            Protocol,
            "the peer's ring is smaller than was agreed"
        );
        if device.is_gpu() {
            domain.check_gpu_support()?;
        }
        let (ring, ours) = domain.ring(setup, device).await?;
        let Trial { lanes, by_hardware } = self.trial(Verb::TrialPut, &ours, &theirs).await?;
        ensure!(
            by_hardware || !device.is_gpu(),
            Unavailable,
            "it would go over {lanes}, since neither CUDA IPC nor GPUDirect RDMA reaches the peer's GPU"
        );
        ensure!(setup.named || !lanes.any(Lane::is_tcp), Unavailable, "its data lane would be {lanes}");
        Ok((ring, (ours, theirs), lanes))
    }

    /// `None` for GPU memory of a kind that the lanes cannot take, which UCX would quietly copy through the host.
    /// The receiver's pages are in use, so they are tried by reading.
    pub async fn try_pools(
        &mut self,
        domain: &Arc<Domain>,
        setup: &LinkSetup,
        rings: &Pair<Registration, Key>,
        offer: Result<Vec<Vec<Key>>>,
    ) -> Result<Option<Pair<Pools<Registration>, Pools<Key>>>> {
        let theirs = Pools::of_peer(offer?)?;
        let ours = domain.pools(setup).await?;
        if setup.device.is_gpu() {
            if domain.emulates_gets() {
                return Ok(None);
            }
            let gets = theirs.samples().map(|key| (Verb::TrialGet, &rings.0, key));
            let puts = ours.samples().map(|pool| (Verb::TrialPut, pool, &rings.1));
            for (verb, ours, theirs) in Vec::from_iter(gets.chain(puts)) {
                if !self.trial(verb, ours, theirs).await?.by_hardware {
                    return Ok(None);
                }
            }
        }
        Ok(Some((ours, Arc::new(theirs))))
    }
}

pub struct Trial {
    lanes: Lanes,
    /// Whether no processor of the receiver had a part in it.
    by_hardware: bool,
}

/// A rendezvous may be zero-copy too, but the receiver's worker carries it out.
fn is_by_hardware(request: &str, lanes: &Lanes) -> bool {
    request.contains("zero-copy")
        && !["rndv", "rendezvous"].iter().any(|word| request.contains(word))
        && lanes.any(|lane| lane.is_card() || lane.is_mapping())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rendezvous_does_not_count_as_hardware() {
        for (protocol, expected) in [
            ("zero-copy", true),
            ("rndv using zero-copy read from remote", false),
            ("rendezvous zero-copy read from remote", false),
            ("software emulation", false),
        ] {
            let request = format!("put from cuda/GPU0 length 4096 {protocol} cuda_ipc/cuda");
            assert_eq!(is_by_hardware(&request, &Lanes::of_put(&request, "")), expected, "{protocol}");
        }
    }
}
