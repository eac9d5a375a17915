//! The `nccl` transport on the real library. Tests with `gpu` in their names skip where there is none.
#![allow(unsafe_code)]

mod engine;
mod loading;
mod one_process;
mod processes;

use disagg_memory::Device;
use disagg_testkit::{gpu, present};
use disagg_transport::Transport;
use disagg_transport_nccl::Nccl;

fn gpu_with_nccl() -> Option<Device> {
    gpu().filter(|&gpu| present("nccl", Nccl::default().probe(gpu)).is_some())
}

#[test]
#[ignore = "the entry point of the other tests' child processes"]
fn a_rank_in_a_process_of_its_own() {
    engine::start_if_asked();
    disagg_tests::serve_parent();
}
