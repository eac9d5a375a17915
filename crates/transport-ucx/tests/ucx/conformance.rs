//! The conformance suite on each kind of lane. GPUs need `--features disagg-testkit/cuda`, and a UCX with CUDA.

use std::sync::Arc;

use disagg_core::session::{LinkFacts, Path};
use disagg_testkit::conformance::{self, Allocator};
use disagg_testkit::{gpu, present};
use disagg_transport::Transport;
use disagg_transport_ucx::Ucx;

use crate::rig::with_cma;

fn conforms(transports: &str, allocator: Allocator) -> Option<LinkFacts> {
    let (ucx, device) = (Ucx::default().transports(transports), allocator.device());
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
fn assert_on_the_gpu(facts: Option<LinkFacts>) {
    let Some(facts) = facts else { return };
    eprintln!("KNOB {facts:?}");
    assert_eq!((&*facts.lanes, facts.staged, facts.fallback), ("cuda_ipc/cuda", Path::Staged, None));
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
fn cuda_ipc_writes_to_gpu_memory_from_cuda_malloc() {
    assert_direct(conforms("sm,cuda_ipc,cuda_copy", Allocator::CudaMalloc), "cuda_ipc/cuda");
}

#[test]
fn cuda_ipc_keeps_shareable_vmm_chunks_on_the_gpu() {
    assert_on_the_gpu(conforms("sm,cuda_ipc,cuda_copy", Allocator::VmmChunks));
}

#[test]
fn cuda_ipc_keeps_private_vmm_memory_on_the_gpu() {
    assert_on_the_gpu(conforms("sm,cuda_ipc,cuda_copy", Allocator::VmmPrivate));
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
