//! A request's pages are handed back exactly once, also when the group is broken.

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, assert_error, concurrently, engines, eventually, for_case, within};
use disagg_transceiver::{ErrorKind, Request, RequestId, RequestState};

use super::spec;

const TOKENS: u32 = 30;

fn receive(generation: &mut Engine, request: &Request) {
    let pages = generation.manager.allocate(TOKENS).unwrap();
    generation.face.request_and_receive_async(request, pages).unwrap();
}

#[test]
fn a_cancel_that_frees_the_pages_is_their_only_release() {
    let mut context = Engine::alone(&spec("tp1"), None);
    let request = Request::context(context.face.get_disaggregated_params().with_id(1), TOKENS).unwrap();
    context.face.respond_and_send_async(&request, context.manager.allocate(TOKENS).unwrap()).unwrap();
    assert!(context.face.cancel_request(&request));
    assert!(!context.face.cancel_request(&request));
    let status = context.face.check_context_transfer_status(None).unwrap();
    assert_eq!((status.cancelled, status.released), (vec![RequestId(1)], vec![]));
    assert!(!context.face.has_inflight_transfer(&request) && !context.face.cancel_request(&request));
}

#[test]
fn a_cancel_after_the_release_frees_nothing() {
    let [context, mut generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let offer = context.offer(1, TOKENS);
    let request = Request::generation(offer.params().clone()).unwrap();
    receive(&mut generation, &request);
    assert_eq!(generation.face.check_gen_transfer_status(None).unwrap().released, [RequestId(1)]);
    assert!(!generation.face.cancel_request(&request));
}

#[test]
fn pages_in_quarantine_come_back_once_whether_the_engine_asks_again_or_reads_the_status() {
    for asks_again in [false, true] {
        for_case(asks_again, || {
            let sim = SimTransport::one_sided(0);
            let [context, mut generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), Some(&sim)));
            let offer = context.offer(1, TOKENS);
            let request = Request::generation(offer.params().clone()).unwrap();
            sim.hold();
            receive(&mut generation, &request);
            within(sim.holding());
            assert!(!generation.face.cancel_request(&request));
            sim.release();
            generation.wait_until_idle();

            let mut by_status = 0;
            let mut by_cancel = 0;
            for _ in 0..3 {
                by_status += generation.face.check_gen_transfer_status(Some(0)).unwrap().released.len();
                by_cancel += usize::from(asks_again && generation.face.cancel_request(&request));
            }
            assert_eq!([by_status, by_cancel], if asks_again { [0, 1] } else { [1, 0] });
            assert!(generation.face.check_gen_transfer_complete());
        });
    }
}

#[test]
fn the_survivor_of_a_group_gives_up_its_pages_and_fails_the_health_check() {
    let context = Engine::alone(&spec("tp1"), None);
    let mut survivor = engines(&spec("tp2"), None).swap_remove(0);
    let offer = context.offer(1, TOKENS);
    let landed = Request::generation(offer.params().clone()).unwrap();
    let waiting = Request::generation(context.transceiver().params().with_id(2)).unwrap();
    receive(&mut survivor, &landed);
    eventually(|| (survivor.transceiver().census().receiving == 0).then_some(()).ok_or("not yet received"));
    receive(&mut survivor, &waiting);
    let sent = Request::context(survivor.face.get_disaggregated_params().with_id(3), TOKENS).unwrap();
    survivor.face.respond_and_send_async(&sent, survivor.manager.allocate(TOKENS).unwrap()).unwrap();
    survivor.transceiver().health().unwrap();

    survivor.face.check_gen_transfer_status(Some(0)).unwrap_err();
    assert_error(
        &survivor.transceiver().health().unwrap_err(),
        ErrorKind::PeerLost,
        &["group is broken", "rank 1"],
    );
    survivor.wait_until_idle();
    assert!(survivor.face.check_gen_transfer_complete());
    for request in [&landed, &waiting, &sent] {
        assert_eq!(request.state(), RequestState::TransError);
        assert!(!survivor.face.has_inflight_transfer(request));
        assert_eq!([(); 2].map(|()| survivor.face.cancel_request(request)), [true, false]);
    }
    let late = Request::generation(context.transceiver().params().with_id(4)).unwrap();
    let refusal = survivor.face.request_and_receive_async(&late, survivor.manager.allocate(TOKENS).unwrap());
    assert_error(&refusal.unwrap_err(), ErrorKind::PeerLost, &["group is broken"]);
    assert_eq!(survivor.used_pages(), 0);
}

#[test]
fn a_rank_that_has_been_told_of_a_release_before_its_first_call_is_not_told_again() {
    concurrently(engines(&spec("pp2"), None).into_iter().enumerate(), |(rank, mut engine)| {
        let request = Request::context(engine.face.get_disaggregated_params().with_id(1), TOKENS).unwrap();
        let early = rank == 0 && engine.face.cancel_request(&request);
        let listed = engine.face.check_context_transfer_status(Some(0)).unwrap().released.len();
        let late = engine.face.cancel_request(&request);
        assert_eq!((early, listed, late), (rank == 0, rank, false));
    });
}
