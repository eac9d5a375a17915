//! The conformance suite over `tcp`, for each kind of memory. GPUs need `--features disagg-testkit/cuda`.

use std::sync::Arc;

use disagg_core::Result;
use disagg_core::session::Path;
use disagg_testkit::conformance::{self, Allocator};
use disagg_testkit::{emulator, gpu};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};
use disagg_transport_tcp::Tcp;

/// `tcp`, as it is under an encrypted control connection.
struct Encrypted;

fn encrypting(setup: &LinkSetup) -> LinkSetup {
    let mut setup = setup.clone();
    setup.encrypts = true;
    setup
}

#[async_trait]
impl Transport for Encrypted {
    fn name(&self) -> &str {
        "tcp"
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        Tcp::default().outlet(&encrypting(setup), relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        Tcp::default().inlet(&encrypting(setup), relay).await
    }
}

fn conforms(allocator: Allocator, staged: Path) {
    if !allocator.device().is_gpu() || gpu().is_some() {
        let facts = conformance::run(Arc::new(Tcp::default()), allocator);
        assert_eq!((facts.direct, facts.staged, facts.is_encrypted), (None, staged, false));
        let facts = conformance::run(Arc::new(Encrypted), allocator);
        assert_eq!((facts.direct, facts.staged, facts.is_encrypted), (None, staged, true));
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
fn gpu_memory_from_cuda_malloc_passes_through_the_host() {
    conforms(Allocator::CudaMalloc, Path::HostStaged);
}

#[test]
fn gpu_memory_in_shareable_vmm_chunks_passes_through_the_host() {
    conforms(Allocator::VmmChunks, Path::HostStaged);
}

#[test]
fn gpu_memory_without_a_shareable_handle_passes_through_the_host() {
    conforms(Allocator::VmmPrivate, Path::HostStaged);
}

#[test]
fn an_emulated_device_passes_through_the_host() {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/emulated-tcp");
    emulator::run_tests(folder, &["gpu_memory_in_shareable_vmm_chunks"]);
}
