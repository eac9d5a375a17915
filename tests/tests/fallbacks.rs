//! A slow path is never taken silently.

use std::sync::Arc;

use disagg_testkit::gpu;
use disagg_tests::Command::*;
use disagg_tests::{
    Engine, Hosting, Instance, Log, Memory, Part, Spec, Traffic, assert_error, for_case, models, within,
};
use disagg_transceiver::transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};
use disagg_transceiver::{Error, ErrorKind, Path, Result};

/// A better transport than any, but for its failing, or hanging, at the receiver.
struct Failing(ErrorKind);

#[async_trait]
impl Transport for Failing {
    fn name(&self) -> &str {
        "best"
    }

    async fn outlet(&self, _: &LinkSetup, _relay: Relay) -> Result<Box<dyn Outlet>> {
        std::future::pending().await
    }

    async fn inlet(&self, _: &LinkSetup, _: Relay) -> Result<Box<dyn Inlet>> {
        if self.0 == ErrorKind::Timeout {
            std::future::pending::<()>().await;
        }
        Err(Error::new(self.0, format!("the export failed with {:?}", self.0)))
    }
}

fn spec() -> Spec {
    Spec::new(&models::attention(2), "tp1")
}

fn engine(spec: Spec, kind: ErrorKind) -> Engine {
    Engine::with_transport(&spec.over("best,tcp"), Arc::new(Failing(kind)))
}

#[test]
fn a_failed_transport_is_a_fallback_that_is_logged_once_and_counted_but_one_that_does_not_apply_is_none() {
    let log = Log::capture();
    for (kind, fallbacks) in [(ErrorKind::Exhausted, 1), (ErrorKind::Unavailable, 0)] {
        let [context, receivers @ ..] = [(); 3].map(|()| engine(spec(), kind));
        let reason = format!("tcp is used instead of best: the export failed with {kind:?}");
        for (id, generation) in (1..).zip(&receivers) {
            generation.fetch(context.offer(id, 30).params(), 30);
            let link = generation.transceiver().peers().remove(0).link.unwrap();
            assert_eq!((&*link.transport, link.fallback), ("tcp", (fallbacks > 0).then(|| reason.clone())));
            assert_eq!(generation.transceiver().snapshot().fallbacks, fallbacks);
        }
        assert_eq!(context.transceiver().snapshot().fallbacks, 2 * fallbacks);
        assert_eq!(log.count(&reason) as u64, 3 * fallbacks, "once by each of the three ranks");
    }
}

#[test]
fn a_transport_that_hangs_leaves_time_for_the_next() {
    let [context, generation] =
        [(); 2].map(|()| engine(spec().set("connect_timeout_ms", 4000), ErrorKind::Timeout));
    generation.fetch(context.offer(1, 30).params(), 30);
    let link = generation.transceiver().peers().remove(0).link.unwrap();
    assert!(link.fallback.unwrap().starts_with("tcp is used instead of best: it made no link within"));
}

#[test]
fn either_side_in_strict_mode_refuses_to_fall_back() {
    for strict_side in 0..2 {
        let [context, generation] =
            [0, 1].map(|side| engine(spec().set("strict", side == strict_side), ErrorKind::Device));
        let tx = context.offer(1, 30);
        let rx = generation.transceiver().receive(tx.params(), generation.allocate(1, 30).pages).unwrap();
        for error in [within(rx).unwrap_err(), within(&tx).unwrap_err()] {
            assert_error(&error, ErrorKind::Unavailable, &["best: the export failed", "strict mode"]);
        }
    }
}

/// The link works and is counted, or in strict mode is refused, for a reason with these words.
fn check_slow_path(spec: Spec, path: Path, words: &str) {
    for view in Traffic::default().run_all_workflows([spec.clone(), spec.clone()], &Hosting::Processes) {
        assert_eq!((view.fallbacks, view.links[0].path), (1, path));
        assert!(view.links[0].fallback.as_ref().unwrap().contains(words), "{:?}", view.links);
    }
    let [mut context, mut generation] =
        Instance::start([spec.clone(), spec.set("strict", true)], &Hosting::Processes);
    context.admit(&mut generation, 1, 30);
    context.run(&Prefill(1, Part::ALL));
    let error = generation.attempt(&ReceiveSync(1)).remove(0).unwrap_err();
    assert_error(&error, ErrorKind::Unavailable, &["strict mode refuses", words]);
}

#[test]
fn staging_a_cache_that_cannot_be_mapped_is_a_fallback_unless_it_was_asked_for() {
    check_slow_path(spec().memory(Memory::Heap), Path::Staged, "cannot be mapped");
    let forced = spec().memory(Memory::Heap).set("force_staging", true).set("strict", true);
    let views = for_case("forced", || {
        Traffic::default().run_all_workflows([forced.clone(), forced], &Hosting::Processes)
    });
    assert!(views.iter().all(|view| view.fallbacks == 0));
}

#[test]
fn staging_gpu_memory_that_cannot_be_mapped_is_a_fallback() {
    let Some(_) = gpu() else { return };
    check_slow_path(spec().memory(Memory::VmmPrivate), Path::Staged, "cannot be mapped");
}
