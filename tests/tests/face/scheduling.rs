//! When requests move on, and how long the status calls wait for them.

use disagg_tests::Command::*;
use disagg_tests::{Engine, Job, Part, assert_error, aux, eventually, within};
use disagg_transceiver::RequestState::*;
use disagg_transceiver::{Aux, ErrorKind, KvSlice, Request, RequestId, SessionState, TransferStatus};

use super::{assert_listed, spec, start};

#[test]
fn prefill_is_held_until_every_generation_rank_has_granted_pages() {
    let (mut context, mut generation, _) = start(spec("tp2"), spec("tp4"));
    for id in [1, 2] {
        let job = Job::new(context.params().with_id(id).generation_first(), 30);
        context.run(&Admit(job.clone()));
        generation.run(&Expect(job));
    }
    generation.ranks[..3].iter_mut().for_each(|rank| _ = rank.run(&Receive(1)));
    // Grants arrive in order, so once the second request is let through, the first has all that were made.
    generation.run(&Receive(2));
    for view in context.until(&Prepare, |view| view.is(2, ContextInit)) {
        assert!(view.is(1, ContextWaitScheduler), "{view:?}");
    }
    generation.ranks[3].run(&Receive(1));
    context.until(&Prepare, |view| view.all_are(ContextInit));
    for id in [1, 2] {
        context.run(&Prefill(id, Part::ALL));
        generation.wait_for_release(GenerationStatus, id);
        context.wait_for_release(ContextStatus, id);
    }
    assert_listed(&generation.run(&Verify), [&[1, 2], &[], &[], &[1, 2]]);
    context.stop();
    generation.stop();
}

#[test]
fn attention_dp_groups_that_were_asked_in_vain_keep_nothing() {
    let (mut context, mut generation, _) = start(spec("dp3tp2"), spec("pp2"));
    let job = Job::new(context.params().with_id(1).generation_first(), 30);
    generation.run(&Expect(job.clone()));
    generation.run(&Receive(1));
    context.until(&Look, |view| view.sessions == 1);
    context.run(&Admit(Job { dp_rank: 1, ..job }));
    context.until(&Prepare, |view| view.all_are(ContextInit) && view.sessions == view.requests.len());
    context.run(&Prefill(1, Part::ALL));
    generation.wait_for_release(GenerationStatus, 1);
    assert_listed(&generation.run(&Verify), [&[1], &[], &[], &[1]]);
    let views = context.until(&ContextStatus(None), |view| view.all_are_released());
    assert_listed(&views[2..4], [&[1], &[], &[], &[1]]);
    assert_listed(&[&views[..2], &views[4..]].concat(), [&[]; 4]);
    context.stop();
    generation.stop();
}

#[test]
fn a_request_completes_only_with_its_cache_and_its_aux() {
    let [context, mut generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let params = context.transceiver().params().with_id(1).generation_first();
    let request = Request::generation(params.clone()).unwrap();
    let pages = generation.allocate(1, 30);
    generation.face.request_and_receive_async(&request, pages.pages.clone()).unwrap();
    let tx = context.transceiver().send(&params, &context.prefill(1, 30).pages).unwrap();
    tx.send(KvSlice::all().last()).unwrap();
    within(tx.reached(SessionState::KvTransferred)).unwrap();
    generation.check(&[pages]).unwrap();
    assert_eq!(generation.face.check_gen_transfer_status(Some(0)), Ok(TransferStatus::default()));
    assert_eq!((request.state(), request.aux()), (GenerationTransInProgress, Aux::default()));
    assert!(!generation.face.check_gen_transfer_complete());

    tx.finish(aux(1));
    eventually(|| {
        generation.face.check_gen_transfer_status(Some(0)).unwrap().completed.pop().ok_or("pending")
    });
    assert_eq!((request.state(), request.aux()), (GenerationTransComplete, aux(1)));
    assert!(generation.face.check_gen_transfer_complete());
}

#[test]
fn a_status_call_waits_for_none_some_or_all() {
    let (mut context, mut generation, _) = start(spec("tp2"), spec("pp2"));
    for id in 1..=4 {
        context.admit(&mut generation, id, 30);
        generation.run(&Receive(id));
    }
    assert_listed(&generation.run(&GenerationStatus(Some(0))), [&[]; 4]);
    for (count, ids) in [(Some(1), 1..=1), (Some(2), 2..=3), (None, 4..=4)] {
        generation.tell(&GenerationStatus(count));
        for id in ids.clone() {
            context.run(&Prefill(id, Part::ALL));
            // It asks for more than there are, and has no other request to wait for.
            assert!(
                context.run(&ContextStatus(Some(9))).iter().all(|view| view.completed.last() == Some(&id))
            );
        }
        let so_far = Vec::from_iter(1..=*ids.end());
        assert_listed(&generation.views(), [&so_far, &[], &[], &so_far]);
    }
    generation.run(&Verify);
    context.wait_for_release(ContextStatus, 4);
    context.stop();
    generation.stop();
}

#[test]
fn a_status_call_does_not_wait_for_prefill_or_beyond_its_budget() {
    let (mut context, mut generation, _) = start(spec("tp2"), spec("tp2").set("status_wait_ms", 20));
    context.admit(&mut generation, 1, 30);
    generation.run(&Receive(1));
    context.run(&Prefill(1, Part::FIRST_LAYER));
    context.ranks[0].run(&Prefill(1, Part::OTHER_LAYERS));
    assert_listed(&context.run(&ContextStatus(None)), [&[]; 4]);
    assert_listed(&generation.run(&GenerationStatus(Some(1))), [&[]; 4]);
    context.ranks[1].run(&Prefill(1, Part::OTHER_LAYERS));
    assert_listed(&generation.run(&GenerationStatus(None)), [&[1], &[], &[], &[1]]);
    assert_listed(&context.wait_for_release(ContextStatus, 1), [&[1], &[], &[], &[1]]);
    context.stop();
    generation.stop();
}

#[test]
fn a_duplicate_id_is_refused_and_the_first_request_is_unharmed() {
    let [mut context, mut generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let params = context.face.get_disaggregated_params().with_id(1);
    let [first, second, third] = [(); 3].map(|()| Request::generation(params.clone()).unwrap());
    let kept = generation.allocate(1, 30);
    let spare = generation.allocate(1, 30).pages;
    let face = &mut generation.face;
    face.request_and_receive_async(&first, kept.pages.clone()).unwrap();
    for refusal in [
        face.request_and_receive_async(&first, spare.clone()),
        face.request_and_receive_sync(&first, spare.clone()),
        face.request_and_receive_async(&second, spare.clone()),
        face.request_and_receive_sync(&third, spare.clone()),
        face.transceiver().receive(&params, spare).map(drop),
    ] {
        assert_error(&refusal.unwrap_err(), ErrorKind::Duplicate, &["request 1"]);
    }
    assert!(face.cancel_request(&second) && face.has_inflight_transfer(&first));

    let [sent, twin] = [(); 2].map(|()| Request::context(params.clone(), 30).unwrap());
    let pages = context.prefill(1, 30).pages;
    context.face.respond_and_send_async(&sent, KvSlice::layer(0).pages(pages.clone())).unwrap();
    let refusal = context.face.respond_and_send_async(&twin, pages.clone()).unwrap_err();
    assert_error(&refusal, ErrorKind::Duplicate, &["request 1"]);
    context.face.respond_and_send_async(&sent, KvSlice::from(pages).layers(1..4)).unwrap();

    assert_eq!(context.face.check_context_transfer_status(None).unwrap().completed, [RequestId(1)]);
    assert_eq!(face.check_gen_transfer_status(None).unwrap().completed, [RequestId(1)]);
    let states = [&first, &second, &third, &sent, &twin].map(Request::state);
    assert_eq!(states, [GenerationTransComplete, TransError, TransError, ContextComplete, TransError]);
    generation.check(&[kept]).unwrap();
}
