//! Peers that do not match, are not there, or have no room; and instances that are not whole.

use std::time::Duration;

use disagg_tests::Command::*;
use disagg_tests::{
    ClosedPort, Engine, Hosting, Instance, Job, Part, Spec, Traffic, Workflow, assert_error, for_case, models,
};
use disagg_transceiver::{DType, ErrorKind, Model, RequestParams, Settings, TcpGroup};

fn spec(topology: &str) -> Spec {
    Spec::new(&models::attention(4), topology)
}

#[test]
fn a_mismatch_is_named_with_both_values_on_every_rank_of_both_sides() {
    let sides = |models: [Model; 2]| [Spec::new(&models[0], "pp2"), Spec::new(&models[1], "tp2")];
    let types = sides([DType::Bf16, DType::Fp16].map(|dtype| models::typed(4, dtype)));
    let identities = sides(["base", "tuned"].map(|name| models::attention(4).with_identity(name)));
    for (specs, tags, words) in [
        (types, ["", ""], ["element type", "bf16", "fp16"]),
        (identities, ["", ""], ["identity", "base", "tuned"]),
        ([spec("pp2"), spec("tp2")], ["lora-1", "lora-2"], ["tag", "lora-1", "lora-2"]),
        ([spec("pp2").over("local"), spec("tp2").over("tcp")], ["", ""], ["transports", "local", "tcp"]),
    ] {
        for_case(words, || {
            let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
            let [sent, expected] = tags.map(|tag| Job::new(context.params().with_id(1).with_tag(tag), 30));
            context.run(&Admit(sent));
            context.run(&Prefill(1, Part::ALL));
            generation.run(&Expect(expected));
            generation.run(&Receive(1));
            for view in
                [generation.wait_for_release(GenerationStatus, 1), context.wait_for_error(ContextStatus, 1)]
                    .concat()
            {
                assert_error(view.error(1), ErrorKind::Mismatch, &words);
            }
            generation.run(&Verify);
            context.give_up(1);
            context.stop();
            generation.stop();
        });
    }
}

#[test]
fn nobody_listening_fails_at_once_with_the_address() {
    let [mut generation] = Instance::start([spec("tp2")], &Hosting::Processes);
    let port = ClosedPort::reserve();
    let mut params = RequestParams::default().with_id(1);
    params.ctx_info_endpoint = Some(port.address.to_string());
    generation.run(&Expect(Job::new(params, 30)));
    generation.run(&Receive(1));
    for view in generation.wait_for_release(GenerationStatus, 1) {
        assert_error(view.error(1), ErrorKind::PeerLost, &[&port.address.to_string(), "refused"]);
    }
    generation.stop();
}

#[test]
fn a_full_pool_says_so_and_the_request_can_still_be_turned_down() {
    let specs = [spec("tp1").capacity_tokens(512), spec("tp2")];
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    context.admit(&mut generation, 1, 300);
    context.run(&Prefill(1, Part::ALL));
    for answer in generation.attempt(&Receive(1)) {
        assert_error(
            &answer.unwrap_err(),
            ErrorKind::Exhausted,
            &["full", "needs 38 pages", "32 of 32 free"],
        );
    }
    generation.run(&Cancel(1));
    assert_eq!(context.wait_for_release(ContextStatus, 1)[0].cancelled, [1]);
    generation.wait_for_release(GenerationStatus, 1);
    context.retire();
    generation.retire();
    Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.stop();
    generation.stop();
}

#[test]
fn aux_slots_are_bounded_and_come_back() {
    let [context, generation] =
        [spec("tp1").set("aux_slots", 1), spec("tp1")].map(|spec| Engine::alone(&spec, None));
    let first = context.offer(1, 30);
    let transceiver = context.transceiver();
    let refusal =
        transceiver.send(&transceiver.params().with_id(2), &context.allocate(2, 30).pages).unwrap_err();
    assert_error(&refusal, ErrorKind::Exhausted, &["aux_slots"]);
    generation.fetch(first.params(), 30);
    context.wait_until_idle();
    generation.fetch(context.offer(2, 30).params(), 30);
}

#[test]
fn an_instance_that_lacks_a_rank_does_not_start() {
    for (topology, lacking) in [("tp4", "head 3"), ("pp4", "layer 3"), ("cp4", "every block")] {
        for error in Instance::refusals(spec(topology).ranks(3), &Hosting::Processes) {
            assert_error(&error, ErrorKind::Invalid, &[lacking, "is a rank missing"]);
        }
    }
    let alone =
        TcpGroup::join("127.0.0.1:0", 0, 2, &Settings::default().group_timeout(Duration::from_millis(20)))
            .unwrap_err();
    assert_error(&alone, ErrorKind::Timeout, &["rank 1 has not joined"]);
}

#[test]
fn a_peer_of_the_first_wire_version_is_refused_with_what_to_upgrade() {
    let generation = Engine::alone(&spec("tp1"), None);
    let released = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut params = RequestParams::default().with_id(1);
    params.ctx_info_endpoint = Some(released.local_addr().unwrap().to_string());
    let session = generation.transceiver().claim(&params).unwrap();
    let (mut stream, _) = released.accept().unwrap();
    std::io::Write::write_all(&mut stream, b"disagg\r\n\x01\x00\x01\x00").unwrap();
    let refusal = disagg_tests::within(session).unwrap_err();
    assert_error(&refusal, ErrorKind::Mismatch, &["1 to 1 on the peer", "upgrade disagg on the peer"]);
}
