//! What an operator sees of a rank, and can do to it.

use std::time::Duration;

use disagg_tests::Command::*;
use disagg_tests::{
    ClosedPort, Engine, Hosting, Instance, Log, Part, Spec, Traffic, Workflow, assert_error, eventually,
    models, within,
};
use disagg_transceiver::{Awaited, DType, ErrorKind, KvSlice, RequestParams, SessionState};
use metrics_exporter_prometheus::PrometheusBuilder;

const TOKENS: u32 = 30;

fn spec() -> Spec {
    Spec::new(&models::attention(4), "tp1")
}

#[test]
fn the_metrics_count_bytes_stages_failures_leases_and_pages() {
    let metrics = PrometheusBuilder::new().install_recorder().unwrap();
    let log = Log::capture();
    let [context, generation] =
        [(); 2].map(|()| Engine::alone(&spec().over("local").set("force_staging", true), None));
    let impatient = Engine::alone(&spec().set("lease_ms", 1), None);
    let [sender, receiver, impatient_sender] = [&context, &generation, &impatient]
        .map(|engine| engine.transceiver().params().ctx_info_endpoint.unwrap());
    let expect = |name: &str, rank: &str, labels: &[&str], test: fn(f64) -> bool| {
        eventually(|| {
            let page = metrics.render();
            let start = format!("disagg_{name}{{rank=\"{rank}\"");
            let line = page
                .lines()
                .find(|line| line.starts_with(&start) && labels.iter().all(|label| line.contains(label)));
            let value = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
            value.filter(|&value| test(value)).ok_or_else(|| format!("{start} {labels:?} is {value:?}"))
        })
    };

    let tx = context.offer(424_242, TOKENS);
    expect("pinned_pages", &sender, &[], |pages| pages == 4.0);
    generation.fetch(tx.params(), TOKENS);
    expect("pinned_pages", &sender, &[], |pages| pages == 0.0);
    expect("bytes_total", &sender, &[&receiver, "send", "local", "staged"], |bytes| bytes == 61_440.0);
    expect("bytes_total", &receiver, &[&sender, "receive"], |bytes| bytes == 61_440.0);
    expect("request_seconds_count", &receiver, &[], |count| count == 1.0);
    for stage in ["grant", "credit", "gather", "wire"] {
        expect("stage_seconds_sum", &sender, &[&receiver, stage], |seconds| seconds > 0.0);
    }
    expect("stage_seconds_count", &receiver, &[&sender, "scatter"], |chunks| chunks == 4.0);
    assert_eq!(log.count("request{id=424242 attempt=0 direction=\"receive\"}: disagg_transceiver::driver::meters: state=FullyTransferred"), 1);

    let params = context.transceiver().params().with_id(2);
    let tx = context.transceiver().send(&params, &context.prefill(2, TOKENS).pages).unwrap();
    let _rx = generation.transceiver().receive(&params, generation.allocate(2, TOKENS).pages).unwrap();
    within(tx.ready()).unwrap();
    tx.send(KvSlice::all()).unwrap();
    tx.cancel();
    expect("stage_seconds_sum", &sender, &["producer"], |seconds| seconds > 0.0);
    expect("failures_total", &receiver, &["cancelled"], |count| count == 1.0);

    within(&impatient.offer(3, TOKENS)).unwrap_err();
    expect("expired_leases_total", &impatient_sender, &[], |count| count == 1.0);
    expect("failures_total", &impatient_sender, &["missing"], |count| count == 1.0);
}

/// Waits until both sides have gone without progress for longer than `stuck_after_ms`.
fn wait_out(sides: [&Engine; 2], awaited: [Awaited; 2]) {
    for (side, awaits) in sides.into_iter().zip(awaited) {
        eventually(|| match &side.transceiver().snapshot().requests[..] {
            [request] if request.awaits == awaits && request.waited > Duration::from_millis(50) => Ok(()),
            requests => Err(requests.to_vec()),
        });
    }
}

#[test]
fn the_health_check_passes_while_a_request_queues_and_fails_once_it_is_stuck() {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec().set("stuck_after_ms", 50), None));
    let sides = [&context, &generation];
    let assert_healthy = || sides.iter().for_each(|side| side.transceiver().health().unwrap());
    let params = context.transceiver().params().with_id(7).generation_first();
    let tx = context.transceiver().send(&params, &context.prefill(7, TOKENS).pages).unwrap();
    let rx = generation.transceiver().claim(&params).unwrap();
    wait_out(sides, [Awaited::Grant; 2]);
    assert_healthy();
    let json = serde_json::to_value(context.transceiver().snapshot()).unwrap();
    assert_eq!([&json["requests"][0]["awaits"], &json["peers"][0]["link"]["transport"]], ["grant", "local"]);

    rx.grant(generation.allocate(7, TOKENS).pages).unwrap();
    wait_out(sides, [Awaited::Producer, Awaited::Sender]);
    assert_healthy();

    tx.send(KvSlice::layer(0)).unwrap();
    within(rx.reached(SessionState::Transferring)).unwrap();
    eventually(|| context.transceiver().health().err().ok_or("healthy"));
    wait_out(sides, [Awaited::Producer, Awaited::Sender]);
    let [sending, receiving] = sides.map(|side| side.transceiver().health().unwrap_err());
    assert_error(&sending, ErrorKind::Timeout, &["sending request 7", "prefill: generation rank 0"]);
    assert_error(&receiving, ErrorKind::Timeout, &["receiving request 7", "the sender: context rank 0"]);

    tx.send(KvSlice::all().layers(1..4)).unwrap();
    tx.finish(disagg_tests::aux(7));
    within(rx).and_then(|_| within(tx.released())).unwrap();
    assert_healthy();
}

#[test]
fn connecting_ahead_makes_the_link_or_says_why_not() {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec(), None));
    let connect = |params: &RequestParams| within(generation.transceiver().connect(params));
    for _ in 0..2 {
        connect(&context.transceiver().params()).unwrap();
        assert_eq!(generation.transceiver().peers()[0].link.as_ref().unwrap().transport, "local");
    }
    let unlike = Engine::alone(&Spec::new(&models::typed(4, DType::Bf16), "tp1"), None);
    assert_error(&connect(&unlike.transceiver().params()).unwrap_err(), ErrorKind::Mismatch, &["bf16"]);
    let port = ClosedPort::reserve();
    let mut nobody = RequestParams::default();
    nobody.ctx_info_endpoint = Some(port.address.to_string());
    assert_error(&connect(&nobody).unwrap_err(), ErrorKind::PeerLost, &[&port.address.to_string()]);
    generation.wait_until_idle();
}

#[test]
fn a_drain_ends_with_the_last_request() {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec(), None));
    let tx = context.offer(1, TOKENS);
    let transceiver = context.transceiver();
    transceiver.drain();
    let refusal = transceiver.send(&transceiver.params().with_id(2), &context.allocate(2, TOKENS).pages);
    assert_error(&refusal.unwrap_err(), ErrorKind::Shutdown, &["draining"]);
    std::thread::scope(|scope| {
        let drained = scope.spawn(|| {
            within(transceiver.drained());
            tx.status().released
        });
        generation.fetch(tx.params(), TOKENS);
        assert!(drained.join().unwrap());
    });
}

#[test]
fn an_idle_peers_mappings_are_freed_and_it_is_served_again() {
    let specs = [spec(), spec().set("idle_timeout_ms", 1)];
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    let alone = context.ranks[0].usage();
    for _ in 0..2 {
        Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
        eventually(|| {
            let now = context.ranks[0].usage();
            ((now.mappings, now.descriptors) == (alone.mappings, alone.descriptors)).then_some(()).ok_or(now)
        });
    }
    context.stop();
    generation.stop();
}

#[test]
fn evicting_a_frozen_sender_gives_back_its_pages_and_mends_the_health_check() {
    let [mut context, mut generation, mut other] = Instance::start(
        [spec(), spec().set("stuck_after_ms", 200).set("peer_timeout_ms", 2000), spec()],
        &Hosting::Processes,
    );
    let endpoint = context.admit(&mut generation, 1, 80).params.ctx_info_endpoint.unwrap();
    context.run(&Prefill(1, Part::FIRST_LAYER));
    generation.run(&Receive(1));
    generation.wait_for_first_bytes();
    context.ranks[0].freeze();
    generation.wait_for_error(GenerationStatus, 1);
    let view = generation.until(&Look, |view| view.sickness.is_some()).remove(0);
    assert_error(
        &view.sickness.unwrap(),
        ErrorKind::Timeout,
        &["proof that the sender has stopped", &endpoint],
    );
    assert_eq!((view.quarantined_pages, view.unfenced), (10, vec![endpoint.clone()]));

    assert!(generation.attempt(&Evict("127.0.0.1:1".into()))[0].is_err());
    let view = generation.run(&Evict(endpoint)).remove(0);
    assert_eq!((view.quarantined_pages, view.sickness), (0, None));
    generation.wait_for_release(GenerationStatus, 1);
    generation.retire();
    Traffic::default().run(Workflow::ContextFirst, &mut other, &mut generation);
    generation.stop();
    other.stop();
}

#[test]
fn evicting_a_live_peer_fails_its_requests_and_bans_nobody() {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec(), None));
    let tx = context.offer(1, TOKENS);
    let rx = generation.transceiver().claim(tx.params()).unwrap();
    let peer = eventually(|| {
        let claimed = context.transceiver().snapshot().requests[0].awaits == Awaited::Grant;
        context.transceiver().peers().pop().filter(|_| claimed).ok_or("no claim")
    });
    assert!(context.transceiver().evict(&peer.endpoint));
    assert_error(&within(rx).unwrap_err(), ErrorKind::PeerLost, &["was evicted"]);
    generation.fetch(&tx.params().clone().next_attempt(), TOKENS);
}
