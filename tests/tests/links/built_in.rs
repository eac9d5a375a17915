//! The `local` and `tcp` transports.

use disagg_testkit::gpu;
use disagg_tests::{Memory, Spec};
use disagg_transceiver::Path;

use super::{Fence, Link};

fn on(transport: &str, memory: Memory, path: Path, fence: Fence, test: impl Fn(&Link)) {
    let configure = &|spec: Spec| spec.over(transport).memory(memory);
    test(&Link { configure, transport, lanes: "", path, fence });
}

fn check(transport: &str, memory: Memory, path: Path, fence: Fence) {
    on(transport, memory, path, fence, |link| link.check());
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
fn tcp_replaces_a_link_whose_data_connections_fail() {
    on("tcp", Memory::Host, Path::Staged, Fence::CutsOff, |link| link.check_data_paths());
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

#[test]
fn a_mapping_endures() {
    on("local", Memory::Host, Path::Mapped, Fence::WaitsForSender, |link| link.endure(2000));
}

#[test]
fn tcp_endures() {
    on("tcp", Memory::Host, Path::Staged, Fence::CutsOff, |link| link.endure(10_000));
}

#[test]
fn auto_takes_tcp_between_hosts_and_outlasts_a_partition() {
    Link { configure: &|spec| spec, transport: "tcp", lanes: "", path: Path::Staged, fence: Fence::CutsOff }
        .check_partition();
}

/// Beside a GPU, threads poll for a while after any news.
#[test]
fn ranks_that_poll_and_sleep_by_turns_keep_every_promise() {
    let configure = &|spec: Spec| spec.set("spin_ms", 1);
    Link { configure, transport: "local", lanes: "", path: Path::Mapped, fence: Fence::WaitsForSender }
        .check();
}
