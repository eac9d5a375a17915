//! The `ucx` transport. `LD_LIBRARY_PATH` picks the version, and the GPU needs one that is built with CUDA.

use disagg_testkit::{gpu, present};
use disagg_tests::{ClosedPort, Hosting, Instance, Memory, Spec, Traffic, Workflow, models};
use disagg_transceiver::{Device, Path, Settings, transport};

use super::{Fence, Link};

fn check(transports: &str, memory: Memory, lanes: &str, path: Path, fence: Fence) {
    on(transports, memory, lanes, path, fence, |link| link.check());
}

fn on(transports: &str, memory: Memory, lanes: &str, path: Path, fence: Fence, test: impl Fn(&Link)) {
    let ucx =
        transport::built_in(&Settings::default()).into_iter().find(|transport| transport.name() == "ucx");
    let Some(_) = present("ucx", ucx.expect("the feature").probe(Device::Host)) else { return };
    let configure = &|spec: Spec| spec.over("ucx").memory(memory).variable("UCX_TLS", transports);
    test(&Link { configure, transport: "ucx", lanes, path, fence });
}

/// With tcp allowed, which peer-error mode would prefer to shared memory without error handling.
#[test]
fn shared_memory_keeps_every_promise() {
    check("sysv,cma,tcp", Memory::Heap, "sysv/memory", Path::Direct, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise() {
    check("tcp", Memory::Host, "tcp/lo", Path::Direct, Fence::CutsOff);
}

#[test]
fn tcp_replaces_a_link_whose_data_connections_fail() {
    on("tcp", Memory::Host, "tcp/lo", Path::Direct, Fence::CutsOff, |link| link.check_data_paths());
}

#[test]
fn all_its_lanes_leave_room_for_many_peers() {
    on("all", Memory::Host, "", Path::Direct, Fence::CutsOff, |link| link.check_many_peers());
}

#[test]
fn tcp_outlasts_a_partition() {
    on("tcp", Memory::Host, "tcp/", Path::Direct, Fence::CutsOff, |link| link.check_partition());
}

#[test]
fn a_link_that_finds_the_ports_used_up_is_made_all_the_same_and_is_a_fallback() {
    on("tcp", Memory::Host, "tcp/lo", Path::Direct, Fence::CutsOff, |link| {
        let port = ClosedPort::reserve();
        let spec = (link.configure)(Spec::new(&models::attention(4), "tp1")).set("streams", 2);
        let specs = [spec.clone().set("ports", port.address.port()), spec];
        let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
        Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
        let fallback = context.run(&disagg_tests::Command::Look)[0].links[0].fallback.clone();
        assert!(fallback.unwrap().contains("ucx listens on other ports"));
        context.stop();
        generation.stop();
    });
}

#[test]
fn cuda_ipc_keeps_every_promise_for_gpu_memory_from_cuda_malloc() {
    let Some(_) = gpu() else { return };
    check("all", Memory::CudaMalloc, "cuda_ipc/cuda", Path::Direct, Fence::WaitsForSender);
}

#[test]
fn cuda_ipc_keeps_every_promise_for_shareable_gpu_chunks_through_a_ring() {
    let Some(_) = gpu() else { return };
    check("all", Memory::VmmChunks, "cuda_ipc/cuda", Path::Staged, Fence::CutsOff);
}

#[test]
fn cuda_ipc_keeps_every_promise_for_private_gpu_memory_through_a_ring() {
    let Some(_) = gpu() else { return };
    check("all", Memory::VmmPrivate, "cuda_ipc/cuda", Path::Staged, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise_for_gpu_memory_from_cuda_malloc() {
    let Some(_) = gpu() else { return };
    check("tcp,cuda_copy", Memory::CudaMalloc, "tcp/lo", Path::HostStaged, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise_for_shareable_gpu_chunks() {
    let Some(_) = gpu() else { return };
    check("tcp,cuda_copy", Memory::VmmChunks, "tcp/lo", Path::HostStaged, Fence::CutsOff);
}

#[test]
fn tcp_keeps_every_promise_for_private_gpu_memory() {
    let Some(_) = gpu() else { return };
    check("tcp,cuda_copy", Memory::VmmPrivate, "tcp/lo", Path::HostStaged, Fence::CutsOff);
}
