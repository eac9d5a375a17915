//! One test, which needs the process to itself.

#[allow(dead_code)]
#[path = "efa/ends.rs"]
mod ends;

use std::fs;

use disagg_memory::Device;
use disagg_testkit::present;
use disagg_transport::Transport;
use disagg_transport_efa::Efa;

use ends::{RING, check_write, connect, run, runtime, setup, until, wait};

/// The signals that are caught or ignored, and the environment.
fn process_state() -> impl PartialEq + std::fmt::Debug {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let signals = status.lines().filter(|line| line.starts_with("SigCgt") || line.starts_with("SigIgn"));
    (Vec::from_iter(signals.map(String::from)), Vec::from_iter(std::env::vars_os()))
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn loading_and_linking_leave_no_signal_handler_variable_or_descriptor() {
    let runtime = runtime();
    let before = process_state();
    for provider in ["tcp", "shm"] {
        let efa = Efa::default().provider(Some(provider.into()));
        let Some(_) = present("libfabric", efa.probe(Device::Host)) else { return };
        let setups = [(); 2].map(|()| setup(1 << 20, RING));
        let open = descriptors();
        wait(&runtime, async {
            for _ in 0..10 {
                let (outlet, _inlet) = connect([&efa; 2], &setups).await.unwrap();
                check_write(&*outlet, &setups, run(0, 1, 500_000)).await;
                assert_eq!(process_state(), before, "{provider}");
            }
            until(|| descriptors() == open).await;
        });
    }
}
