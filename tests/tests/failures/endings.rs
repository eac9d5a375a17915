//! Requests that one side ends: by cancelling, dropping, declining, forgetting or shutting down.

use std::pin::pin;
use std::task::{Context, Waker};

use disagg_core::error;
use disagg_testkit::oracle::MARKER;
use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Spec, assert_error, eventually, for_case, models, within};
use disagg_transceiver::{Census, ErrorKind, KvSlice, Remedy, RxSession, SessionState, TxSession};

fn spec() -> Spec {
    Spec::new(&models::attention(4), "tp1")
}

fn start(specs: [Spec; 2]) -> (Engine, Engine, SimTransport) {
    let sim = SimTransport::one_sided(0);
    let [context, generation] = specs.map(|spec| Engine::alone(&spec, Some(&sim)));
    (context, generation, sim)
}

/// Request 1, of 4 pages, with a direct write held on its way. Only the sessions hold the pages.
fn stall(context: &Engine, generation: &Engine, sim: &SimTransport) -> (TxSession, RxSession) {
    sim.hold();
    let tx = context.offer(1, 30);
    let rx = generation.transceiver().receive(tx.params(), generation.allocate(1, 30).pages).unwrap();
    within(sim.holding());
    (tx, rx)
}

#[test]
fn a_cancel_is_reported_at_once_but_pages_wait_for_the_write_in_flight() {
    type End = fn(&mut Option<TxSession>, &mut Option<RxSession>);
    let ends: [(&str, End); 5] = [
        ("context cancels twice", |tx, _| (0..2).for_each(|_| tx.as_ref().unwrap().cancel())),
        ("generation cancels twice", |_, rx| (0..2).for_each(|_| rx.as_ref().unwrap().cancel())),
        ("context drops its handle", |tx, _| *tx = None),
        ("generation drops its handle", |_, rx| *rx = None),
        ("generation drops its future", |_, rx| {
            let future = pin!(rx.take().unwrap().into_future());
            assert!(future.poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }),
    ];
    for (name, end) in ends {
        for_case(name, || {
            let (context, generation, sim) = start([spec(), spec()]);
            let (tx, rx) = stall(&context, &generation, &sim);
            let mut tx = Some(tx);
            let mut rx = Some(rx);
            end(&mut tx, &mut rx);
            for session in [tx.as_deref(), rx.as_deref()].into_iter().flatten() {
                assert_error(&within(session.outcome()).unwrap_err(), ErrorKind::Cancelled, &["request 1"]);
                assert_eq!(
                    (session.status().state, session.status().released),
                    (SessionState::Cancelled, false)
                );
            }
            let quarantined = generation.transceiver().census().quarantined_pages;
            assert_eq!([context.used_pages(), generation.used_pages(), quarantined], [4; 3]);

            sim.release();
            generation.wait_until_idle();
            generation.wipe(MARKER);
            context.wait_until_idle();
            generation.check(&[]).unwrap();
            generation.fetch(context.offer(2, 30).params(), 30);
        });
    }
}

#[test]
fn a_request_that_context_has_cancelled_is_refused_to_a_late_receiver() {
    let (context, generation, _) = start([spec(), spec()]);
    let params = context.offer(1, 30).params().clone();
    context.wait_until_idle();
    let late = generation.transceiver().receive(&params, generation.allocate(1, 30).pages).unwrap();
    assert_error(&within(late).unwrap_err(), ErrorKind::Cancelled, &["context rank 0", "request 1"]);
    generation.wait_until_idle();
}

#[test]
fn a_decline_frees_the_context_sides_pages_whichever_comes_first() {
    let (context, generation, _) = start([spec(), spec()]);
    let offered = context.offer(1, 30);
    generation.transceiver().decline(offered.params()).unwrap();
    generation.transceiver().decline(&context.transceiver().params().with_id(2)).unwrap();
    // Messages arrive in order, so after this one the declines have.
    generation.wait_until_idle();
    generation.fetch(context.offer(3, 30).params(), 30);
    for session in [offered, context.offer(2, 30)] {
        assert_error(&within(&session).unwrap_err(), ErrorKind::Cancelled, &["declined"]);
        within(session.released()).unwrap();
    }
    context.wait_until_idle();
}

#[test]
fn a_lease_frees_what_nobody_claims_and_ends_a_claim_that_nobody_offers() {
    let (context, generation, _) = start([spec().set("lease_ms", 50), spec()]);
    let forgotten = context.offer(1, 256);
    assert_error(&within(&forgotten).unwrap_err(), ErrorKind::Missing, &["lease of request 1", "50ms"]);
    context.wait_until_idle();
    for (id, words) in [(1, "lease of request 1"), (2, "did not offer request 2")] {
        let params = context.transceiver().params().with_id(id);
        let error =
            within(generation.transceiver().receive(&params, generation.allocate(id, 256).pages).unwrap())
                .unwrap_err();
        assert_error(&error, ErrorKind::Missing, &[words]);
        assert_eq!(error.remedy(), Remedy::Recompute);
        generation.wait_until_idle();
    }
    context.wait_until_idle();
}

#[test]
fn a_claim_keeps_a_request_beyond_its_lease() {
    let (context, generation, _) = start([spec().set("lease_ms", 1500), spec()]);
    let claim = generation.transceiver().claim(&context.transceiver().params().with_id(1)).unwrap();
    eventually(|| (context.transceiver().census().unoffered == 1).then_some(()).ok_or("no claim"));
    let claimed = context.offer(1, 30);
    let unclaimed = context.offer(2, 30);
    within(&unclaimed).unwrap_err();
    let request = generation.allocate(1, 30);
    claim.grant(request.pages.clone()).unwrap();
    within(claim).unwrap();
    within(&claimed).unwrap();
    generation.check(&[request]).unwrap();
}

#[test]
fn a_write_that_fails_on_three_links_in_a_row_is_named_and_the_next_attempt_succeeds() {
    let (context, generation, sim) = start([(); 2].map(|()| spec().over("sim")));
    let (tx, rx) = stall(&context, &generation, &sim);
    sim.fail_next(3, error!(Device, "the cable is out"));
    sim.release();
    for outcome in [within(&tx), within(rx).map(drop)] {
        assert_error(&outcome.unwrap_err(), ErrorKind::Device, &["the cable is out"]);
    }
    generation.wait_until_idle();
    generation.fetch(&tx.params().clone().next_attempt(), 30);
    context.wait_until_idle();
}

#[test]
fn shutdown_fails_an_open_transfer_on_both_sides_and_frees_its_pages() {
    for case @ (transport, side) in [("local", 0), ("local", 1), ("tcp", 0), ("tcp", 1)] {
        for_case(case, || {
            let sides = [(); 2].map(|()| Engine::alone(&spec().over(transport), None));
            let [context, generation] = sides.each_ref().map(Engine::transceiver);
            let tx = context.send(&context.params().with_id(1), &sides[0].prefill(1, 30).pages).unwrap();
            let rx = generation.receive(tx.params(), sides[1].allocate(1, 30).pages).unwrap();
            tx.send(KvSlice::layer(0)).unwrap();
            within(rx.reached(SessionState::Transferring)).unwrap();

            let stopping = sides[side].transceiver();
            assert_eq!([stopping.shutdown(), stopping.shutdown()], [Census::default(); 2]);
            for session in [&*tx, &*rx] {
                assert_error(&within(session.outcome()).unwrap_err(), ErrorKind::Shutdown, &["shut down"]);
            }
            let refusal = stopping.claim(&context.params().with_id(2)).unwrap_err();
            assert_error(&refusal, ErrorKind::Shutdown, &["shut down"]);
            within(rx.released()).unwrap();
            tx.cancel();
            sides.iter().for_each(Engine::wait_until_idle);
        });
    }
}

#[test]
fn shutdown_fences_a_stalled_link_and_gets_its_pages_back() {
    let (context, generation, sim) = start([spec(), spec().set("shutdown_timeout_ms", 20)]);
    let (tx, rx) = stall(&context, &generation, &sim);
    assert_eq!((generation.transceiver().shutdown(), generation.used_pages()), (Census::default(), 0));
    within(rx.released()).unwrap();
    sim.release();
    within(&tx).unwrap_err();
    tx.cancel();
    context.wait_until_idle();
    generation.check(&[]).unwrap();
}
