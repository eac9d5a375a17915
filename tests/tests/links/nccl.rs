//! The `nccl` transport.

use disagg_testkit::{gpu, present};
use disagg_tests::{Memory, Spec};
use disagg_transceiver::{Path, Settings, transport};

use super::{Fence, Link};

fn with_link(check: impl FnOnce(Link)) {
    let Some(gpu) = gpu() else { return };
    let nccl =
        transport::built_in(&Settings::default()).into_iter().find(|transport| transport.name() == "nccl");
    let Some(_) = present("nccl", nccl.expect("this build has it").probe(gpu)) else { return };
    // Without names of their own, the threads that NCCL keeps until exit would inherit ours.
    let configure = &|spec: Spec| spec.over("nccl").memory(Memory::Gpu).variable("NCCL_SET_THREAD_NAME", "1");
    check(Link {
        configure,
        transport: "nccl",
        lanes: "peer-to-peer",
        path: Path::Staged,
        fence: Fence::CutsOff,
    });
}

#[test]
fn nccl_keeps_every_promise_for_gpu_memory() {
    with_link(|link| link.check());
}

#[test]
fn nccl_has_room_for_many_peers_on_the_gpu() {
    with_link(|link| link.check_many_peers());
}
