//! The `local` and `tcp` transports.

use disagg_testkit::oracle::MARKER;
use disagg_testkit::{gpu, present};
use disagg_tests::Command::*;
use disagg_tests::{Hosting, Instance, Memory, Network, Part, Spec, Traffic, Workflow, models};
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
fn encrypted_tcp_keeps_every_promise() {
    let configure = &|spec: Spec| spec.over("tcp").set("encryption", "always");
    Link { configure, transport: "tcp", lanes: "", path: Path::Staged, fence: Fence::CutsOff }.check();
}

/// As between hosts on a slow link.
fn on_compressed_tcp(memory: Memory, path: Path, test: impl Fn(&Link)) {
    let configure = &|spec: Spec| spec.over("tcp").memory(memory).compressed().set("encryption", "always");
    test(&Link { configure, transport: "tcp", lanes: "", path, fence: Fence::CutsOff });
}

#[test]
fn compressed_tcp_keeps_every_promise() {
    on_compressed_tcp(Memory::Host, Path::Staged, |link| link.check());
}

#[test]
fn compressed_tcp_replaces_a_link_whose_data_connections_fail() {
    on_compressed_tcp(Memory::Host, Path::Staged, |link| link.check_data_paths());
}

#[test]
fn compressed_tcp_keeps_every_promise_for_gpu_memory() {
    let Some(_) = gpu() else { return };
    on_compressed_tcp(Memory::Gpu, Path::HostStaged, |link| link.check());
}

#[test]
fn tcp_replaces_a_link_whose_data_connections_fail() {
    on("tcp", Memory::Host, Path::Staged, Fence::CutsOff, |link| link.check_data_paths());
}

#[test]
fn both_leave_room_for_many_peers() {
    on("tcp", Memory::Host, Path::Staged, Fence::CutsOff, |link| link.check_many_peers());
    on("local", Memory::Host, Path::Mapped, Fence::WaitsForSender, |link| link.check_many_peers());
}

#[test]
fn containers_that_share_only_a_directory_map_each_other_and_see_each_other_exit() {
    let Some(network) = present("netns", Network::new()) else { return };
    let directory = tempfile::tempdir().unwrap();
    let spec = Spec::new(&models::attention(4), "tp1").set("shared_directory", directory.path().display());
    let specs = [0, 1].map(|host| network.place(host, spec.clone()).in_container());
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
    crate::memory::assert_links(&generation.run(&Look), "local", Path::Mapped);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);

    generation.run(&Wipe(MARKER));
    context.admit(&mut generation, 1, 30);
    context.run(&Prefill(1, Part::FIRST_LAYER));
    generation.run(&Receive(1));
    generation.wait_for_first_bytes();
    context.ranks[0].kill();
    generation.wait_for_release(GenerationStatus, 1);
    generation.stop();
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
