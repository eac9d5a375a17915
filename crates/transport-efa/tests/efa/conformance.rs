//! The conformance suite, on each provider and kind of memory.

use std::sync::Arc;

use disagg_core::session::Path;
use disagg_testkit::conformance::{Allocator, run};
use disagg_testkit::{gpu, present};
use disagg_transport::Transport;
use disagg_transport_efa::Efa;

use crate::{Shim, provider};

fn conforms_directly(efa: Efa, allocator: Allocator, lanes: &str) {
    let facts = run(Arc::new(efa), allocator);
    assert_eq!((facts.direct, facts.staged, facts.fallback), (Some(Path::Direct), Path::Staged, None));
    assert!(facts.lanes.contains(lanes), "{}", facts.lanes);
}

#[test]
fn tcp_conforms_with_offsets() {
    let Some(efa) = provider("tcp") else { return };
    conforms_directly(efa, Allocator::Heap, "tcp");
}

#[test]
fn tcp_conforms_with_virtual_addresses() {
    let Some(shim) = Shim::build(&[]) else { return };
    conforms_directly(shim.efa().provider(Some("tcp".into())), Allocator::Memfd, "tcp");
    assert!(shim.count(c"ever_registered") > 0);
}

#[test]
fn cards_that_reorder_and_refuse_conform_within_their_limits() {
    let Some(shim) = Shim::build(&["CARDS=2"]) else { return };
    conforms_directly(shim.efa(), Allocator::Heap, "efa on card0-rdm, card1-rdm");
    let [violations, reordered, refused] =
        [c"violations", c"reordered", c"refused"].map(|name| shim.count(name));
    assert!(violations == 0 && reordered > 100 && refused > 100, "{violations}, {reordered}, {refused}");
}

#[test]
#[ignore = "it runs in a guest"]
fn verbs_conform() {
    conforms_directly(
        Efa::default().provider(Some("verbs".into())),
        Allocator::Heap,
        "verbs;ofi_rxm on rdma",
    );
}

#[test]
fn gpu_memory_that_tcp_cannot_reach_passes_through_the_host() {
    let Some((_, efa)) = gpu().zip(provider("tcp")) else { return };
    let facts = run(Arc::new(efa), Allocator::CudaMalloc);
    assert_eq!((facts.direct, facts.staged), (None, Path::HostStaged));
    assert!(facts.fallback.unwrap().contains("FI_HMEM"));
}

fn conforms_on_the_gpu(allocator: Allocator) {
    let Some((gpu, efa)) = gpu().zip(provider("shm")) else { return };
    let found = efa.probe(gpu).unwrap();
    if present("libfabric_cuda", found.ends_with("with GPU memory").then_some(()).ok_or(found)).is_some() {
        conforms_directly(efa, allocator, "shm");
    }
}

#[test]
fn gpu_memory_from_cuda_malloc_is_registered() {
    conforms_on_the_gpu(Allocator::CudaMalloc);
}

#[test]
fn gpu_memory_in_many_vmm_chunks_is_registered() {
    conforms_on_the_gpu(Allocator::VmmChunks);
}
