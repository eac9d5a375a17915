//! The conformance suite over `tcp`, for each kind of memory. GPUs need `--features disagg-testkit/cuda`.

use std::sync::Arc;

use disagg_core::session::Path;
use disagg_testkit::conformance::{self, Allocator};
use disagg_testkit::gpu;
use disagg_transport_tcp::Tcp;

fn conforms(allocator: Allocator, staged: Path) {
    if !allocator.device().is_gpu() || gpu().is_some() {
        let facts = conformance::run(Arc::new(Tcp::default()), allocator);
        assert_eq!((facts.direct, facts.staged), (None, staged));
    }
}

#[test]
fn the_heap_is_staged() {
    conforms(Allocator::Heap, Path::Staged);
}

#[test]
fn a_memfd_is_staged() {
    conforms(Allocator::Memfd, Path::Staged);
}

#[test]
fn cuda_malloc_memory_passes_through_the_host() {
    conforms(Allocator::CudaMalloc, Path::HostStaged);
}

#[test]
fn shareable_vmm_chunks_pass_through_the_host() {
    conforms(Allocator::VmmChunks, Path::HostStaged);
}

#[test]
fn private_vmm_memory_passes_through_the_host() {
    conforms(Allocator::VmmPrivate, Path::HostStaged);
}
