//! Requests that have one id.

use disagg_tests::{Engine, assert_error, concurrently, engines, eventually, within};
use disagg_transceiver::{ErrorKind, KvSlice, Request, RequestId, RequestState, TransferStatus};

use super::spec;

const TOKENS: u32 = 30;

#[test]
fn an_id_that_two_context_instances_use_is_listed_when_it_holds_for_both() {
    let [quick, slow] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let mut generation = engines(&spec("tp2"), None);
    let first = quick.offer(1, TOKENS);
    // The second has another prompt under the same id.
    let second =
        slow.transceiver().send(&slow.transceiver().params().with_id(1), &slow.prefill(2, TOKENS).pages);
    let second = second.unwrap();
    let open = concurrently(&mut generation, |rank| {
        let requests = [&first, &second].map(|offer| Request::generation(offer.params().clone()).unwrap());
        let prompts = [1, 2].map(|content| rank.allocate(content, TOKENS));
        for (request, prompt) in requests.iter().zip(&prompts) {
            rank.face.request_and_receive_async(request, prompt.pages.clone()).unwrap();
        }
        eventually(|| {
            assert_eq!(rank.face.check_gen_transfer_status(Some(0)).unwrap(), TransferStatus::default());
            (requests[0].state() == RequestState::GenerationTransComplete).then_some(()).ok_or("not yet")
        });
        assert_eq!(
            requests.each_ref().map(|request| rank.face.has_inflight_transfer(request)),
            [false, true]
        );
        prompts
    });
    second.send(KvSlice::all()).unwrap();
    second.finish(Default::default());
    concurrently(generation.iter_mut().zip(open), |(rank, prompts)| {
        let status = rank.face.check_gen_transfer_status(None).unwrap();
        assert_eq!([status.completed, status.released], [[RequestId(1); 2]; 2]);
        rank.check(&prompts).unwrap();
    });
}

#[test]
fn a_completed_id_is_not_offered_again() {
    let [mut context, generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let params = context.face.get_disaggregated_params().with_id(1);
    let [first, second] = [(); 2].map(|()| Request::context(params.clone(), TOKENS).unwrap());
    first.set_aux(disagg_tests::aux(1));
    context.face.respond_and_send_async(&first, context.prefill(1, TOKENS).pages).unwrap();
    generation.fetch(&first.params(), TOKENS);
    assert_eq!(context.face.check_context_transfer_status(None).unwrap().released, [RequestId(1)]);

    let refusal = context.face.respond_and_send_async(&second, context.prefill(2, TOKENS).pages);
    assert_error(&refusal.unwrap_err(), ErrorKind::Duplicate, &["offered before"]);
    assert!(context.face.cancel_request(&second));
    assert_eq!(context.face.check_context_transfer_status(Some(0)).unwrap(), TransferStatus::default());
}

#[test]
fn a_second_routers_request_keeps_its_receiver_from_the_first_ones_cache() {
    let [mut context, generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let params = context.face.get_disaggregated_params().with_id(1).generation_first();
    let [first, second] = [(); 2].map(|()| Request::context(params.clone(), TOKENS).unwrap());
    context.face.respond_and_send_async(&first, context.prefill(1, TOKENS).pages).unwrap();
    context.face.prepare_context_requests([&second]).unwrap();
    assert_eq!(second.state(), RequestState::TransError);
    let session = generation.transceiver().receive(&params, generation.allocate(2, TOKENS).pages).unwrap();
    assert_error(&within(session).unwrap_err(), ErrorKind::Duplicate, &["offered twice"]);
}

#[test]
fn a_failure_does_not_outlive_the_context_instance_that_had_its_id() {
    let [departed, restarted, mut generation] = [(); 3].map(|()| Engine::alone(&spec("tp1"), None));
    let mut stale = departed.offer(1, TOKENS).params().clone();
    let offer = restarted.offer(1, TOKENS);
    stale.ctx_info_endpoint = offer.params().ctx_info_endpoint.clone();
    let mut receive = |params| {
        let pages = generation.manager.allocate(TOKENS).unwrap();
        generation.face.request_and_receive_sync(&Request::generation(params).unwrap(), pages)
    };
    assert_error(&receive(stale).unwrap_err(), ErrorKind::Missing, &["restarted"]);
    receive(offer.params().clone()).unwrap();
}

#[test]
fn requests_with_one_id_cannot_put_off_their_listing_for_ever() {
    let mut context = Engine::alone(&spec("tp1").set("lease_ms", 1), None);
    let params = context.face.get_disaggregated_params().with_id(1).generation_first();
    let request = |nonce| Request::context(params.clone().with_nonce(nonce), TOKENS).unwrap();
    let requests: Vec<_> = (0..64).map(request).collect();
    context.face.prepare_context_requests(&requests).unwrap();
    eventually(|| {
        context.face.prepare_context_requests([]).unwrap();
        requests
            .iter()
            .all(|request| !context.face.has_inflight_transfer(request))
            .then_some(())
            .ok_or("open")
    });
    let newcomer = request(64);
    context.face.prepare_context_requests([&newcomer]).unwrap();
    assert_error(&newcomer.error().unwrap(), ErrorKind::Duplicate, &["64 requests with the id 1"]);
    assert_eq!(context.face.check_context_transfer_status(Some(0)).unwrap().released.len(), 64);
}
