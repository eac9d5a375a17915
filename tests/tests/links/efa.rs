//! The `efa` transport, on the libfabric that the loader finds.

#[path = "../../../crates/transport-efa/tests/efa/shim/mod.rs"]
mod shim;

use disagg_memory::Device;
use disagg_testkit::{gpu, present};
use disagg_tests::{Memory, Spec};
use disagg_transceiver::{Path, Settings, transport};

use super::{Fence, Link};
use shim::Shim;

/// What `provider` finds for `device`, if it is there.
fn probe(provider: &str, device: Device) -> Option<String> {
    let transports = transport::built_in(&Settings::default().efa_provider(Some(provider.into())));
    present("libfabric", transports.iter().find(|transport| transport.name() == "efa").unwrap().probe(device))
}

fn check(provider: &str, shim: Option<&Shim>, memory: Memory, path: Path, fence: Fence) {
    let configure = &|spec: Spec| {
        let spec = spec.over("efa").set("efa_provider", provider).memory(memory);
        shim.into_iter().fold(spec, |spec, shim| spec.set("efa_library", shim.path().display()))
    };
    Link { configure, transport: "efa", lanes: provider, path, fence }.check();
}

#[test]
fn tcp_keeps_every_promise_with_offsets() {
    let Some(_) = probe("tcp", Device::Host) else { return };
    check("tcp", None, Memory::Host, Path::Direct, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise_with_virtual_addresses() {
    let Some(shim) = Shim::build(&[]) else { return };
    check("tcp", Some(&shim), Memory::Heap, Path::Direct, Fence::CutsOff);
}

#[test]
fn tcp_replaces_a_link_whose_data_connections_fail() {
    let Some(_) = probe("tcp", Device::Host) else { return };
    let configure = &|spec: Spec| spec.over("efa").set("efa_provider", "tcp");
    Link { configure, transport: "efa", lanes: "tcp", path: Path::Direct, fence: Fence::CutsOff }
        .check_data_paths();
}

#[test]
fn tcp_has_room_for_many_peers() {
    let Some(_) = probe("tcp", Device::Host) else { return };
    let configure = &|spec: Spec| spec.over("efa").set("efa_provider", "tcp");
    Link { configure, transport: "efa", lanes: "tcp", path: Path::Direct, fence: Fence::CutsOff }
        .check_many_peers();
}

#[test]
fn tcp_outlasts_a_partition() {
    let Some(_) = probe("tcp", Device::Host) else { return };
    let configure = &|spec: Spec| spec.over("efa").set("efa_provider", "tcp");
    Link { configure, transport: "efa", lanes: "tcp", path: Path::Direct, fence: Fence::CutsOff }
        .check_partition();
}

#[test]
fn cards_outlast_a_partition() {
    let Some(shim) = Shim::build(&["CARDS=2"]) else { return };
    let configure = &|spec: Spec| spec.over("efa").set("efa_library", shim.path().display());
    Link { configure, transport: "efa", lanes: "efa", path: Path::Direct, fence: Fence::CutsOff }
        .check_partition();
}

#[test]
fn cards_that_reorder_and_refuse_keep_every_promise() {
    let Some(shim) = Shim::build(&["CARDS=2"]) else { return };
    check("efa", Some(&shim), Memory::Host, Path::Direct, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise_for_gpu_memory() {
    let Some(_) = gpu().and_then(|gpu| probe("tcp", gpu)) else { return };
    check("tcp", None, Memory::Gpu, Path::HostStaged, Fence::CutsOff);
}

#[test]
fn shm_keeps_every_promise_for_registered_gpu_memory() {
    let Some(found) = gpu().and_then(|gpu| probe("shm", gpu)) else { return };
    if present("libfabric_cuda", found.ends_with("with GPU memory").then_some(()).ok_or(found)).is_some() {
        check("shm", None, Memory::Gpu, Path::Direct, Fence::WaitsForSender);
    }
}
