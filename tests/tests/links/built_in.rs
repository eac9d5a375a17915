//! The `local` and `tcp` transports.

use disagg_testkit::gpu;
use disagg_tests::{Memory, Spec};
use disagg_transceiver::Path;

use super::{Fence, Link};

fn check(transport: &str, memory: Memory, path: Path, fence: Fence) {
    let configure = &|spec: Spec| spec.over(transport).memory(memory);
    Link { configure, transport, lanes: "", path, fence }.check();
}

#[test]
fn a_mapping_keeps_every_promise() {
    check("local", Memory::Host, Path::Mapped, Fence::WaitsForSender);
}

#[test]
fn a_shared_ring_keeps_every_promise() {
    check("local", Memory::Heap, Path::Staged, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise() {
    check("tcp", Memory::Host, Path::Staged, Fence::CutsOff);
}

#[test]
fn a_mapping_of_gpu_memory_keeps_every_promise() {
    let Some(_) = gpu() else { return };
    check("local", Memory::Gpu, Path::Mapped, Fence::WaitsForSender);
}

#[test]
fn tcp_keeps_every_promise_for_gpu_memory() {
    let Some(_) = gpu() else { return };
    check("tcp", Memory::Gpu, Path::HostStaged, Fence::CutsOff);
}
