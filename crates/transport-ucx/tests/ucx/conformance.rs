//! The conformance suite on each kind of lane. GPUs need `--features disagg-testkit/cuda`, and a UCX with CUDA.

use std::sync::Arc;

use disagg_core::Result;
use disagg_core::session::{LinkFacts, Path};
use disagg_memory::Device;
use disagg_testkit::conformance::{self, Allocator};
use disagg_testkit::{gpu, present};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};
use disagg_transport_ucx::Ucx;

use crate::rig::with_cma;

/// UCX refuses CUDA IPC within one process, which it knows by the process id in a worker's address. This changes
/// that id on its way, so that the suite runs on that lane's copies. Nothing is mapped, so every
/// kind of memory is within reach.
struct AsIfApart(Ucx);

#[async_trait]
impl Transport for AsIfApart {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn probe(&self, device: Device) -> Result<String> {
        self.0.probe(device)
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        self.0.outlet(setup, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, mut outer: Relay) -> Result<Box<dyn Inlet>> {
        let (relay, mut inner) = Relay::pair();
        let id = std::process::id();
        let disguise = move |bytes: &mut Vec<u8>| {
            let at = bytes.windows(4).position(|word| word == id.to_ne_bytes());
            at.map(|at| bytes[at..at + 4].copy_from_slice(&(id | 1 << 30).to_ne_bytes())).is_some()
        };
        tokio::spawn(async move {
            // Keys come later, and keep the true id.
            let mut disguised = false;
            loop {
                tokio::select! {
                    bytes = outer.receive_bytes() => inner.send_bytes(bytes?).ok()?,
                    bytes = inner.receive_bytes() => {
                        let Some(mut bytes) = bytes else { return Some(()) };
                        disguised = disguised || disguise(&mut bytes);
                        outer.send_bytes(bytes).ok()?
                    }
                }
            }
        });
        self.0.inlet(setup, relay).await
    }
}

fn conforms(transports: &str, allocator: Allocator) -> Option<LinkFacts> {
    run(Ucx::default().transports(transports), allocator)
}

fn conforms_over_cuda_ipc(allocator: Allocator) -> Option<LinkFacts> {
    run(AsIfApart(Ucx::default().transports("sysv,cuda_ipc,cuda_copy")), allocator)
}

fn run(ucx: impl Transport, allocator: Allocator) -> Option<LinkFacts> {
    let device = allocator.device();
    if device.is_gpu() {
        gpu()?;
    }
    present("ucx", ucx.probe(device))?;
    Some(conformance::run(Arc::new(ucx), allocator))
}

#[track_caller]
fn assert_direct(facts: Option<LinkFacts>, lanes: &str) {
    let Some(facts) = facts else { return };
    let found = (&*facts.lanes, facts.direct, facts.staged, facts.fallback);
    assert_eq!(found, (lanes, Some(Path::Direct), Path::Staged, None));
}

#[track_caller]
fn assert_through_the_host(facts: Option<LinkFacts>) {
    let Some(facts) = facts else { return };
    assert_eq!((&*facts.lanes, facts.direct, facts.staged), ("tcp/lo", None, Path::HostStaged));
    assert!(facts.fallback.unwrap().contains("through the host"));
}

/// With tcp allowed, since peer-error mode would prefer that to shared memory without error handling.
#[test]
fn shared_memory_conforms() {
    assert_direct(conforms("sysv,cma,tcp", Allocator::Heap), "sysv/memory");
}

#[test]
fn cma_conforms() {
    with_cma(|| assert_direct(conforms("sysv,cma", Allocator::Heap), "cma/memory"));
}

#[test]
fn tcp_conforms() {
    assert_direct(conforms("tcp", Allocator::Memfd), "tcp/lo");
}

#[test]
#[ignore = "it runs in a guest"]
fn verbs_conform() {
    assert_direct(
        Some(conformance::run(Arc::new(Ucx::default().transports("rc")), Allocator::Heap)),
        "rc_verbs/rdma0:1",
    );
}

#[test]
fn cuda_ipc_writes_to_gpu_memory_from_cuda_malloc() {
    assert_direct(conforms_over_cuda_ipc(Allocator::CudaMalloc), "cuda_ipc/cuda");
}

#[test]
fn cuda_ipc_writes_across_the_chunks_of_gpu_memory() {
    assert_direct(conforms_over_cuda_ipc(Allocator::VmmChunks), "cuda_ipc/cuda");
}

#[test]
fn cuda_ipc_writes_to_private_gpu_memory_of_the_same_process() {
    assert_direct(conforms_over_cuda_ipc(Allocator::VmmPrivate), "cuda_ipc/cuda");
}

#[test]
fn tcp_stages_gpu_memory_from_cuda_malloc_through_the_host() {
    assert_through_the_host(conforms("tcp,cuda_copy", Allocator::CudaMalloc));
}

#[test]
fn tcp_stages_shareable_gpu_memory_through_the_host() {
    assert_through_the_host(conforms("tcp,cuda_copy", Allocator::VmmChunks));
}

#[test]
fn tcp_stages_private_gpu_memory_through_the_host() {
    assert_through_the_host(conforms("tcp", Allocator::VmmPrivate));
}
