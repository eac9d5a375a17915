//! The `nccl` transport.

use disagg_testkit::{gpu, present};
use disagg_tests::{Memory, Spec};
use disagg_transceiver::{Path, Settings, transport};

use super::{Fence, Link};

#[test]
fn nccl_keeps_every_promise_for_gpu_memory() {
    let Some(gpu) = gpu() else { return };
    let nccl =
        transport::built_in(&Settings::default()).into_iter().find(|transport| transport.name() == "nccl");
    let Some(_) = present("nccl", nccl.expect("this build has it").probe(gpu)) else { return };
    // Without names of their own, the threads that NCCL keeps until exit would inherit ours.
    let configure = &|spec: Spec| spec.over("nccl").memory(Memory::Gpu).variable("NCCL_SET_THREAD_NAME", "1");
    Link { configure, transport: "nccl", lanes: "peer-to-peer", path: Path::Staged, fence: Fence::CutsOff }
        .check();
}
