//! A sender on one GPU and a receiver on another. The faults need the emulated driver.

use std::sync::Arc;

use disagg_testkit::sim_transport::SimTransport;
use disagg_testkit::{emulator, gpu, present};
use disagg_tests::{Engine, Hosting, Spec, Traffic, View, models};
use disagg_transceiver::transport::{self, Transport};
use disagg_transceiver::{Device, Path, Settings};

fn spec(gpu: u32) -> Spec {
    Spec::new(&models::wide(), "tp1").on_gpu(gpu).block_tokens(16).capacity_tokens(1024)
}

/// Runs verified requests from GPU 1 to GPU 0, and gives what the ranks saw.
fn verify(sender: Spec) -> Vec<View> {
    Traffic::prompts(&[30, 300]).run_all_workflows([sender, spec(0)], &Hosting::Processes)
}

fn assert_fallback(fault: &str, path: Path, words: &str) {
    for view in verify(spec(1).variable("EMULATOR_FAULT", fault)) {
        let link = &view.links[0];
        assert!(link.path == path && link.fallback.as_ref().unwrap().contains(words), "{link:?}");
    }
}

fn tcp() -> Arc<dyn Transport> {
    transport::built_in(&Settings::default()).into_iter().find(|transport| transport.name() == "tcp").unwrap()
}

#[test]
fn one_gpu_maps_the_cache_of_another() {
    let has_two = gpu().map(|_| if Device::gpu_count() == Ok(1) { Err("there is one") } else { Ok(()) });
    let Some(()) = has_two.and_then(|has_two| present("two_gpus", has_two)) else { return };
    for view in verify(spec(1)) {
        assert_eq!((view.links[0].path, view.fallbacks), (Path::Mapped, 0));
    }
}

#[test]
fn a_sender_makes_no_context_on_another_gpu_and_a_copy_to_that_takes_few_sms() {
    if !emulator::is_in_use() {
        return;
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let specs = [spec(1).variable("EMULATOR_LOG", log.path().to_str().unwrap()), spec(0)];
    Traffic::prompts(&[300]).run_all_workflows(specs, &Hosting::Processes);
    let log = std::fs::read_to_string(log.path()).unwrap();
    let numbers = |prefix: &str| {
        let lines = log.lines().filter(|line| line.starts_with(prefix));
        Vec::from_iter(lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()))
    };
    assert_eq!(numbers("context"), [1]);
    assert_eq!(numbers("copy_").into_iter().max(), Some(32));
}

#[test]
fn gpus_that_do_not_reach_each_other_stage_through_the_host() {
    if emulator::is_in_use() {
        assert_fallback("no-peer-access", Path::HostStaged, "no peer access");
        assert_fallback("lost-writes", Path::HostStaged, "writes to the other are lost");
    }
}

#[test]
fn a_sender_under_mps_does_not_map_the_cache() {
    if emulator::is_in_use() {
        assert_fallback("mps", Path::Staged, "under MPS");
    }
}

#[test]
fn auto_prefers_a_later_transport_that_stays_on_the_gpus() {
    let Some(_) = gpu() else { return };
    for strict in [false, true] {
        let later = SimTransport::one_sided(0);
        // The last that a builder is given comes first.
        let transports = || vec![Arc::new(later.clone()) as _, tcp()];
        let [context, generation] =
            [(); 2].map(|()| Engine::with_transports(&spec(0).set("strict", strict), transports()));
        generation.fetch(context.offer(1, 30).params(), 30);
        let link = generation.transceiver().peers().remove(0).link.unwrap();
        assert_eq!((&*link.transport, link.fallback), ("sim", None));
    }
}

#[test]
fn these_pass_over_the_emulated_driver() {
    let tests = [
        "one_gpu_maps_the_cache_of_another",
        "a_sender_makes_no_context_on_another_gpu",
        "gpus_that_do_not_reach_each_other",
        "a_sender_under_mps",
        "auto_prefers_a_later_transport",
    ];
    emulator::run_tests(concat!(env!("CARGO_TARGET_TMPDIR"), "/emulated-pair"), &tests);
}
