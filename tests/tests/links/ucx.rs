//! The `ucx` transport. `LD_LIBRARY_PATH` picks the version, and the GPU needs one that is built with CUDA.

use disagg_testkit::{gpu, present};
use disagg_tests::{Memory, Spec};
use disagg_transceiver::{Device, Path, Settings, built_in_transports};

use super::{Fence, Link};

fn check(transports: &str, memory: Memory, lanes: &str, path: Path, fence: Fence) {
    let ucx = built_in_transports(&Settings::default()).into_iter().find(|transport| transport.name() == "ucx");
    let Some(_) = present("ucx", ucx.expect("the feature").probe(Device::Host)) else { return };
    let configure = &|spec: Spec| spec.over("ucx").memory(memory).variable("UCX_TLS", transports);
    Link { configure, transport: "ucx", lanes, path, fence }.check();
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
fn cuda_ipc_keeps_every_promise_for_gpu_memory_from_cuda_malloc() {
    let Some(_) = gpu() else { return };
    check("all", Memory::CudaMalloc, "cuda_ipc/cuda", Path::Direct, Fence::WaitsForSender);
}

#[test]
fn cuda_ipc_keeps_every_promise_through_a_ring_on_the_gpu() {
    let Some(_) = gpu() else { return };
    for memory in [Memory::VmmChunks, Memory::VmmPrivate] {
        check("all", memory, "cuda_ipc/cuda", Path::Staged, Fence::CutsOff);
    }
}

#[test]
fn tcp_keeps_every_promise_for_gpu_memory() {
    let Some(_) = gpu() else { return };
    for memory in [Memory::CudaMalloc, Memory::VmmChunks, Memory::VmmPrivate] {
        check("tcp,cuda_copy", memory, "tcp/lo", Path::HostStaged, Fence::CutsOff);
    }
}
