//! Peers that are killed, and those that take their place.

use disagg_tests::Command::*;
use disagg_tests::{
    ClosedPort, Hosting, Instance, Job, Part, Spec, Traffic, Workflow, assert_error, for_case, models,
};
use disagg_transceiver::{ErrorKind, Remedy, RequestParams, RequestState};

fn spec(topology: &str, transport: &str) -> Spec {
    Spec::new(&models::wide(), topology).over(transport)
}

/// Leaves request 1 granted and, if `midway`, with its first layer delivered.
fn begin(context: &mut Instance, generation: &mut Instance, midway: bool) -> Job {
    let job = Job::new(context.params().with_id(1).generation_first(), 80);
    context.run(&Admit(job.clone()));
    generation.run(&Expect(job.clone()));
    generation.run(&Receive(1));
    context.until(&Prepare, |view| view.is(1, RequestState::ContextInit));
    if midway {
        context.run(&Prefill(1, Part::FIRST_LAYER));
        generation.wait_for_first_bytes();
    }
    job
}

const CASES: [(&str, bool); 4] = [("local", false), ("local", true), ("tcp", false), ("tcp", true)];

#[test]
fn generation_fails_at_once_and_frees_its_pages_when_one_context_rank_is_killed() {
    for case @ (transport, midway) in CASES {
        for_case(case, || {
            let [mut context, mut generation] =
                Instance::start([spec("tp2", transport), spec("tp2", transport)], &Hosting::Processes);
            begin(&mut context, &mut generation, midway);
            context.ranks[1].kill();
            for view in generation.wait_for_release(GenerationStatus, 1) {
                assert_error(view.error(1), ErrorKind::PeerLost, &["context rank 1 (127.0.0.1:"]);
                assert_eq!(
                    (view.error(1).remedy(), view.listed()),
                    (Remedy::Recompute, [&[][..], &[1], &[], &[1]])
                );
            }
            assert_error(
                &context.ranks[0].attempt(&Prepare).unwrap_err(),
                ErrorKind::PeerLost,
                &["rank 1 has left"],
            );
            generation.stop();
        });
    }
}

#[test]
fn context_fails_at_once_when_generation_is_killed_and_serves_the_next_instance() {
    for case @ (transport, midway) in CASES {
        for_case(case, || {
            let specs = ["tp2", "tp1", "pp2"].map(|topology| spec(topology, transport));
            let [mut context, mut doomed, mut successor] = Instance::start(specs, &Hosting::Processes);
            begin(&mut context, &mut doomed, midway);
            doomed.ranks[0].kill();
            for view in context.wait_for_error(ContextStatus, 1) {
                assert_error(view.error(1), ErrorKind::PeerLost, &["generation rank 0 (127.0.0.1:"]);
            }
            context.give_up(1);
            context.retire();
            Traffic::default().run(Workflow::ContextFirst, &mut context, &mut successor);
            context.stop();
            successor.stop();
        });
    }
}

#[test]
fn an_instance_of_another_topology_can_retry_what_a_killed_one_began() {
    for transport in ["local", "tcp"] {
        let specs = ["tp2", "tp1", "pp2"].map(|topology| spec(topology, transport));
        let [mut context, mut doomed, mut successor] = Instance::start(specs, &Hosting::Processes);
        let job = begin(&mut context, &mut doomed, true);
        let folder = tempfile::tempdir().unwrap();
        let computed = folder.path().join("computed");
        context.run(&PrefillAfter(1, Part::OTHER_LAYERS, computed.clone()));
        doomed.ranks[0].kill();
        assert!(context.wait_for_error(ContextStatus, 1).iter().all(|view| view.released.is_empty()));
        std::fs::write(computed, "").unwrap();
        successor.run(&Expect(Job { params: job.params.next_attempt(), ..job }));
        successor.run(&ReceiveSync(1));
        successor.run(&Verify);
        context.wait_for_release(ContextStatus, 1);
        context.stop();
        successor.stop();
    }
}

#[test]
fn a_context_rank_that_restarts_on_its_port_is_met_afresh() {
    let port = ClosedPort::reserve();
    let pinned = spec("tp1", "local").set("ports", port.address.port());
    let [mut context, mut generation] =
        Instance::start([pinned.clone(), spec("tp2", "local")], &Hosting::Processes);
    begin(&mut context, &mut generation, true);
    context.ranks[0].kill();
    generation.wait_for_release(GenerationStatus, 1);
    generation.retire();

    let mut late = Job::new(RequestParams::default().with_id(2), 30);
    late.params.ctx_info_endpoint = Some(port.address.to_string());
    generation.run(&Expect(late));
    for answer in generation.attempt(&ReceiveSync(2)) {
        assert_error(&answer.unwrap_err(), ErrorKind::PeerLost, &[&port.address.to_string()]);
    }
    generation.retire();

    let [mut restarted] = Instance::start([pinned.block_tokens(16)], &Hosting::Processes);
    assert_eq!(restarted.params().ctx_info_endpoint, Some(port.address.to_string()));
    Traffic::default().run(Workflow::ContextFirst, &mut restarted, &mut generation);
    restarted.stop();
    generation.stop();
}
