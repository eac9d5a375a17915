//! What an ended attempt may and may not do to the next one with the same id.

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{
    Command, Engine, Hosting, Instance, Job, Part, assert_error, concurrently, engines, eventually, within,
};
use disagg_transceiver::{
    Error, ErrorKind, KvSlice, Request, RequestId, RequestParams, RequestState, RxSession, SessionState,
};

use super::{assert_listed, spec};

const TOKENS: u32 = 30;
const ONE: [RequestId; 1] = [RequestId(1)];

fn pair(lease_ms: u32) -> (Engine, Engine, RequestParams) {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec("tp1").set("lease_ms", lease_ms), None));
    let params = context.face.get_disaggregated_params().with_id(1).generation_first();
    (context, generation, params)
}

fn receive(generation: &Engine, params: &RequestParams) -> RxSession {
    generation.transceiver().receive(params, generation.manager.allocate(TOKENS).unwrap()).unwrap()
}

fn fail_once_it_has(state: SessionState, session: &RxSession) {
    within(session.reached(state)).unwrap();
    session.abort(&Error::new(ErrorKind::Timeout, "the first attempt"));
    within(session.released()).unwrap();
}

fn prefill_to_the_end(context: &mut Engine, generation: &Engine, params: RequestParams) {
    let session = receive(generation, &params);
    let request = Request::context(params, TOKENS).unwrap();
    eventually(|| {
        context.face.prepare_context_requests([&request]).unwrap();
        (request.state() == RequestState::ContextInit).then_some(()).ok_or(request.error())
    });
    context.face.respond_and_send_async(&request, context.manager.allocate(TOKENS).unwrap()).unwrap();
    within(session).unwrap();
    assert_eq!(context.face.check_context_transfer_status(None).unwrap().completed, ONE);
}

#[test]
fn a_request_that_fails_in_mid_stream_is_released_and_can_be_prefilled_again() {
    let (mut context, generation, params) = pair(600_000);
    let request = Request::context(params.clone(), TOKENS).unwrap();
    let first = receive(&generation, &params);
    let slice = KvSlice::layer(0).pages(context.manager.allocate(TOKENS).unwrap());
    context.face.respond_and_send_async(&request, slice).unwrap();
    fail_once_it_has(SessionState::Transferring, &first);
    eventually(|| {
        context
            .face
            .check_context_transfer_status(Some(0))
            .map(|status| status.released == ONE)
            .unwrap()
            .then_some(())
            .ok_or("held")
    });
    prefill_to_the_end(&mut context, &generation, params.next_attempt());
}

#[test]
fn a_retry_does_not_wait_for_ever_on_a_prefill_that_was_told_of_the_failure() {
    let (context, generation, params) = pair(1500);
    let session = context.transceiver().send(&params, &context.manager.allocate(TOKENS).unwrap()).unwrap();
    session.send(KvSlice::layer(0)).unwrap();
    fail_once_it_has(SessionState::Transferring, &receive(&generation, &params));
    assert_eq!(within(receive(&generation, &params.next_attempt())).unwrap_err().kind(), ErrorKind::Missing);
    within(session.released()).unwrap();
}

#[test]
fn an_attempt_that_ends_before_the_context_side_opens_does_not_fail_the_next() {
    let (mut context, generation, params) = pair(600_000);
    fail_once_it_has(SessionState::Ready, &receive(&generation, &params));
    prefill_to_the_end(&mut context, &generation, params.next_attempt());
}

#[test]
fn an_id_cannot_be_opened_again_until_its_release_has_been_listed() {
    let (mut context, generation, params) = pair(600_000);
    assert!(context.face.cancel_request(&Request::context(params.clone(), TOKENS).unwrap()));
    context.face.prepare_context_requests([]).unwrap();
    let early = Request::context(params.clone().next_attempt(), TOKENS).unwrap();
    let refusal = context.face.respond_and_send_async(&early, context.manager.allocate(TOKENS).unwrap());
    assert_error(&refusal.unwrap_err(), ErrorKind::Duplicate, &["has not been listed"]);
    assert_eq!(context.face.check_context_transfer_status(Some(0)).unwrap().cancelled, ONE);
    prefill_to_the_end(&mut context, &generation, params.next_attempt());
}

#[test]
fn a_rank_that_comes_late_to_a_released_request_neither_sends_it_nor_lists_it_again() {
    concurrently(engines(&spec("pp2"), None).into_iter().enumerate(), |(rank, mut engine)| {
        let request = Request::context(engine.face.get_disaggregated_params().with_id(1), TOKENS).unwrap();
        let was_freed = rank == 0 && engine.face.cancel_request(&request);
        let status = engine.face.check_context_transfer_status(Some(0)).unwrap();
        assert_eq!(status.released.len() + usize::from(was_freed), 1);
        let refusal = engine.face.respond_and_send_async(&request, engine.manager.allocate(TOKENS).unwrap());
        assert_eq!(
            (refusal.unwrap_err().kind(), request.state()),
            (ErrorKind::Cancelled, RequestState::Cancelled)
        );
        // The late rank's pages came after the listed release, so they have yet to be handed back.
        assert_eq!(engine.face.cancel_request(&request), rank == 1);
        assert_eq!(engine.face.check_context_transfer_status(Some(0)).unwrap(), Default::default());
        assert_eq!(engine.transceiver().census(), Default::default());
    });
}

#[test]
fn a_rank_whose_own_receiver_had_finished_still_serves_a_retry_by_another_topology() {
    let sim = SimTransport::one_sided(0);
    let [mut context, mut first, mut second] = Instance::start(
        ["tp2", "tp2", "pp2"].map(|name| spec(name).over("sim")),
        &Hosting::Threads(sim.clone()),
    );
    let job = context.admit(&mut first, 1, TOKENS);
    context.run(&Command::Prefill(1, Part::ALL));
    first.ranks[0].run(&Command::Receive(1));
    eventually(|| (first.ranks[0].run(&Command::Look).sessions == 0).then_some(()).ok_or("not yet received"));
    sim.fail_next(3, Error::new(ErrorKind::Device, "a bad cable"));
    first.ranks[1].run(&Command::Receive(1));
    first.wait_for_release(Command::GenerationStatus, 1);
    assert_listed(&context.wait_for_error(Command::ContextStatus, 1), [&[], &[1], &[], &[]]);

    second.run(&Command::Expect(Job { params: job.params.next_attempt(), ..job }));
    second.run(&Command::ReceiveSync(1));
    second.run(&Command::Verify);
    assert_listed(&context.wait_for_release(Command::ContextStatus, 1), [&[], &[1], &[], &[1]]);
    [context, first, second].into_iter().for_each(Instance::stop);
}
