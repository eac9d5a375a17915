//! One endpoint of a sender, and the trials that show which memory it reaches without the receiver's help.

use std::sync::Arc;

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::same_host::ReleaseGuard;
use disagg_transport::{LinkSetup, Ring};

use crate::domain::Domain;
use crate::handshake::Address;
use crate::lanes::{Lane, Lanes};
use crate::memory::{Key, Operation, Place, Pools, Registration};
use crate::worker::{Verb, Worker};
use crate::worker_task::WorkerTask;

/// The size of a trial. It is too long for UCX's protocols for tiny messages, which may take other lanes.
const TRIAL_BYTES: u64 = 4096;

/// Our ring, and the receiver's.
pub struct RingPair {
    pub ours: Arc<Registration>,
    pub theirs: Arc<Key>,
}

/// A ring that has passed its trial.
pub struct TriedRing {
    pub ring: Ring,
    pub rings: RingPair,
    /// The lanes that carried the trial.
    pub data: Lanes,
}

pub struct Connection {
    pub task: WorkerTask,
    /// UCX's description of the endpoint.
    pub description: String,
    /// Whether any trial went over a network card. The pools may use one even if the ring does not.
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
        let task = WorkerTask::start(worker, domain, copies)?;
        task.keep(release_guard.clone());
        Ok(Self { task, description, over_a_card: false })
    }

    /// Ends the trials. If a card was used, the task will [read back](WorkerTask::read_back_into) after its puts.
    /// That read is as long as a trial and goes to the `ring`'s device, so that UCX picks the same lane as for puts.
    pub async fn into_task(mut self, domain: &Domain, ring: &Ring) -> Result<WorkerTask> {
        if self.over_a_card {
            self.task.read_back_into(domain.allocate(ring.region().device(), TRIAL_BYTES).await?);
        }
        Ok(self.task)
    }

    /// Whether `memory` is sent by active messages instead of puts, as host memory is over tcp.
    fn takes_messages(&self, memory: &Registration) -> bool {
        !memory.region.device().is_gpu() && Lanes::of_messages(&self.description).any(Lane::is_tcp)
    }

    /// How the link's writes are carried out, if a trial from `ring` has gone over `data`.
    pub fn verb(&self, ring: &Registration, data: &Lanes) -> Verb {
        let is_by_hardware = ring.region.device().is_gpu() || data.any(Lane::is_card);
        if self.takes_messages(ring) {
            Verb::ActiveMessage
        } else if !is_by_hardware && Lanes::of_messages(&self.description).any(Lane::is_queue) {
            Verb::EmulatedPut
        } else {
            Verb::Put
        }
    }

    /// Moves the first bytes between `ours` and `theirs`, and reports how they went.
    pub async fn trial(&mut self, verb: Verb, ours: &Arc<Registration>, theirs: &Arc<Key>) -> Result<Trial> {
        let len = TRIAL_BYTES.min(ours.region.len()).min(theirs.len);
        let operation = Operation { ours: Place::new(ours, 0), theirs: Place::new(theirs, 0), len };
        if self.takes_messages(ours) {
            self.task.submit(Verb::ActiveMessage, vec![operation]).await?;
            return Ok(Trial { lanes: Lanes::of_messages(&self.description), by_hardware: false });
        }
        let request = self.task.submit(verb, vec![operation]).await?;
        let lanes = Lanes::of_put(&request, &self.description);
        self.over_a_card |= lanes.any(Lane::is_card);
        Ok(Trial { by_hardware: is_by_hardware(&request, &lanes), lanes })
    }

    /// Makes our ring on `device`, and tries a put from it to the ring that the receiver offers.
    pub async fn try_ring(
        &mut self,
        domain: &Domain,
        setup: &LinkSetup,
        device: Device,
        offer: Result<Key>,
    ) -> Result<TriedRing> {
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
        Ok(TriedRing { ring, rings: RingPair { ours, theirs }, data: lanes })
    }

    /// Tries our pools and the receiver's, and gives the keys of those.
    ///
    /// Returns `None` for GPU memory of a kind that the lanes cannot take, which UCX would quietly copy through the
    /// host.
    pub async fn try_pools(
        &mut self,
        domain: &Domain,
        setup: &LinkSetup,
        rings: &RingPair,
        offer: Result<Vec<Vec<Key>>>,
    ) -> Result<Option<Pools<Key>>> {
        let theirs = Pools::of_peer(offer?)?;
        let ours = domain.pools(setup).lease().await?.registration;
        if setup.device.is_gpu() {
            if domain.emulates_gets() {
                return Ok(None);
            }
            // The receiver's pages are in use, so they are tried by reading.
            for key in theirs.samples() {
                if !self.trial(Verb::TrialGet, &rings.ours, key).await?.by_hardware {
                    return Ok(None);
                }
            }
            for pool in ours.samples() {
                if !self.trial(Verb::TrialPut, pool, &rings.theirs).await?.by_hardware {
                    return Ok(None);
                }
            }
        }
        Ok(Some(theirs))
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
