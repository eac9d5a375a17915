//! The conformance suite over `local`, for each kind of memory. GPUs need `--features disagg-testkit/cuda`.

use std::sync::Arc;

use disagg_core::session::Path;
use disagg_testkit::conformance::{self, Allocator};
use disagg_testkit::gpu;
use disagg_transport_local::Local;

fn conforms(allocator: Allocator, direct: Option<Path>) {
    if !allocator.device().is_gpu() || gpu().is_some() {
        let facts = conformance::run(Arc::new(Local::default()), allocator);
        assert_eq!((facts.direct, facts.staged), (direct, Path::Staged));
    }
}

#[test]
fn a_memfd_is_mapped() {
    conforms(Allocator::Memfd, Some(Path::Mapped));
}

#[test]
fn the_heap_is_staged() {
    conforms(Allocator::Heap, None);
}

#[test]
fn gpu_memory_in_shareable_vmm_chunks_is_mapped() {
    conforms(Allocator::VmmChunks, Some(Path::Mapped));
}

#[test]
fn private_vmm_memory_is_staged_on_the_gpu() {
    conforms(Allocator::VmmPrivate, None);
}

/// CUDA IPC cannot open a handle in the process that made it.
#[test]
fn cuda_malloc_memory_of_the_same_process_is_staged_on_the_gpu() {
    conforms(Allocator::CudaMalloc, None);
}
