//! A receiver never gets another prompt's cache because an id was used twice.

use disagg_tests::{Engine, assert_error, aux, concurrently, engines, eventually, for_case, within};
use disagg_transceiver::{Error, ErrorKind, KvSlice, RequestParams, Result, RxSession, TxSession};

use super::{TOKENS, ranks, spec};

const FIRST: u64 = 101;
const SECOND: u64 = 102;

/// Opens a request whose pages have `prompt` in them, and sends nothing yet.
fn open(context: &Engine, params: &RequestParams, prompt: u64) -> Result<TxSession> {
    context.transceiver().send(params, &context.prefill(prompt, TOKENS).pages)
}

fn finish(session: &TxSession) {
    session.send(KvSlice::all()).unwrap();
    session.finish(aux(0));
}

fn offer(context: &Engine, params: &RequestParams, prompt: u64) -> TxSession {
    let session = open(context, params, prompt).unwrap();
    finish(&session);
    session
}

fn ask(generation: &Engine, params: &RequestParams) -> RxSession {
    generation.transceiver().receive(params, generation.manager.allocate(TOKENS).unwrap()).unwrap()
}

#[track_caller]
fn assert_gets(generation: &Engine, params: &RequestParams, prompt: u64) {
    generation.wipe(disagg_testkit::oracle::MARKER);
    let request = generation.allocate(prompt, TOKENS);
    within(generation.transceiver().receive(params, request.pages.clone()).unwrap()).unwrap();
    generation.check(&[request]).unwrap();
}

#[track_caller]
fn refusal(generation: &Engine, params: &RequestParams) -> Error {
    within(ask(generation, params)).unwrap_err()
}

fn one(context: &Engine) -> RequestParams {
    context.transceiver().params().with_id(1)
}

#[test]
fn the_parameters_of_a_cancelled_offer_neither_get_nor_cancel_the_next() {
    let [context, generation] = ranks();
    let first = offer(&context, &one(&context), FIRST);
    first.cancel();
    let second = offer(&context, &first.params().clone().next_attempt(), SECOND);
    for stale in [first.params().clone(), first.params().clone().next_attempt(), one(&context)] {
        assert_error(&refusal(&generation, &stale), ErrorKind::Missing, &["another offer"]);
        generation.transceiver().decline(&stale).unwrap();
        generation.wait_until_idle();
    }
    assert_gets(&generation, second.params(), SECOND);
    within(&second).unwrap();
}

#[test]
fn an_id_is_offered_again_only_under_a_higher_attempt_or_another_nonce() {
    let [context, generation] = ranks();
    let first = offer(&context, &one(&context), FIRST);
    assert_gets(&generation, first.params(), FIRST);
    within(first.released()).unwrap();
    for again in [one(&context), one(&context).generation_first(), first.params().clone()] {
        assert_error(&open(&context, &again, SECOND).unwrap_err(), ErrorKind::Duplicate, &["offered before"]);
    }
    for again in [one(&context).next_attempt(), one(&context).with_nonce(1), one(&context).with_nonce(2)] {
        let session = offer(&context, &again, SECOND);
        assert_gets(&generation, session.params(), SECOND);
        within(session.released()).unwrap();
        assert_eq!(open(&context, &again, FIRST).unwrap_err().kind(), ErrorKind::Duplicate);
    }
}

#[test]
fn an_answer_from_another_incarnation_or_for_another_id_is_refused_at_once() {
    let [departed, context, generation] = ranks();
    let mut stale = offer(&departed, &one(&departed), FIRST).params().clone();
    stale.ctx_info_endpoint = one(&context).ctx_info_endpoint;
    assert_error(&refusal(&generation, &stale), ErrorKind::Missing, &["restarted"]);
    let current = offer(&context, &one(&context), SECOND);
    assert_error(&refusal(&generation, &stale), ErrorKind::Missing, &["restarted"]);

    let mut altered = offer(&context, &one(&context).with_id(2), FIRST).params().clone();
    altered.ctx_request_id = Some(1.into());
    assert_error(&refusal(&generation, &altered), ErrorKind::Missing, &["another request's"]);
    assert_gets(&generation, current.params(), SECOND);
}

#[test]
fn all_ranks_answer_alike_and_a_retry_keeps_the_nonce() {
    let context = engines(&spec("tp2"), None);
    let [generation] = ranks();
    let offers = concurrently(&context, |rank| offer(rank, &one(rank), FIRST));
    let answer = offers[0].params();
    assert!(answer.nonce.is_some() && answer == offers[1].params());
    let abandoned = generation.transceiver().claim(answer).unwrap();
    abandoned.abort(&Error::new(ErrorKind::Timeout, "the first attempt"));
    assert_gets(&generation, &RequestParams::from_json(&answer.to_json()).unwrap().next_attempt(), FIRST);
}

#[test]
fn another_id_on_an_answer_names_that_other_request() {
    let [context, generation] = ranks();
    let first = offer(&context, &one(&context).with_prompt(&[1]), FIRST);
    let _second = offer(&context, &one(&context).with_id(2), SECOND);
    assert_gets(&generation, &first.params().clone().with_id(2), SECOND);
    assert_gets(&generation, &first.params().clone().with_id(1), FIRST);
}

#[test]
fn rival_claims_that_have_only_an_id_fail_their_attempt_but_not_the_next() {
    for is_open_first in [false, true] {
        for_case(is_open_first, || {
            let [context, ours, theirs] = ranks();
            let params = one(&context).generation_first();
            let early = is_open_first.then(|| open(&context, &params, FIRST).unwrap());
            let claims = [&ours, &theirs].map(|generation| ask(generation, &params));
            let session = early.unwrap_or_else(|| {
                for claim in &claims {
                    within(claim.reached(disagg_transceiver::SessionState::Ready)).unwrap();
                }
                // A later message on each connection shows that its claim has arrived.
                for generation in [&ours, &theirs] {
                    let id = 10 + u64::from(std::ptr::eq(generation, &ours));
                    assert_gets(generation, offer(&context, &params.clone().with_id(id), id).params(), id);
                }
                open(&context, &params, FIRST).unwrap()
            });
            for claim in claims {
                assert_error(&within(claim).unwrap_err(), ErrorKind::Duplicate, &["two instances"]);
            }
            finish(&session);
            assert_gets(&ours, &params.next_attempt(), FIRST);
        });
    }
}

#[test]
fn several_receivers_are_served_when_they_were_asked_for() {
    let [context, ours, theirs] = ranks();
    let params = one(&context).generation_first();
    let session =
        context.transceiver().send_and_keep(&params, &context.prefill(FIRST, TOKENS).pages).unwrap();
    finish(&session);
    concurrently([&ours, &theirs], |generation| assert_gets(generation, &params, FIRST));
}

#[test]
fn a_refused_second_offer_fails_only_the_claims_that_could_be_its_own() {
    let [context, generation] = ranks();
    let params = one(&context).generation_first();
    let first = offer(&context, &params, FIRST);
    assert_eq!(open(&context, &params, SECOND).unwrap_err().kind(), ErrorKind::Duplicate);
    assert_error(&refusal(&generation, &params), ErrorKind::Duplicate, &["offered twice"]);
    assert_gets(&generation, &first.params().clone().next_attempt(), FIRST);

    // The same call made twice, and a prompt of another length, cannot be taken for another prompt.
    let params = params.with_id(2);
    let pages = context.prefill(FIRST, TOKENS).pages;
    let session = context.transceiver().send(&params, &pages).unwrap();
    for again in [pages, context.manager.allocate(TOKENS - 1).unwrap()] {
        assert_eq!(context.transceiver().send(&params, &again).unwrap_err().kind(), ErrorKind::Duplicate);
    }
    finish(&session);
    assert_gets(&generation, &params, FIRST);
}

#[test]
fn routers_that_choose_nonces_may_use_one_id_at_once() {
    let [context, generation] = ranks();
    let [ours, theirs] = [1, 2].map(|nonce| one(&context).generation_first().with_nonce(nonce));
    let prompts = [FIRST, SECOND].map(|prompt| generation.allocate(prompt, TOKENS));
    let claims = [(&ours, &prompts[0]), (&theirs, &prompts[1])]
        .map(|(params, prompt)| generation.transceiver().receive(params, prompt.pages.clone()).unwrap());
    let offers = [offer(&context, &theirs, SECOND), offer(&context, &ours, FIRST)];
    assert_eq!(offers[1].params().nonce, ours.nonce);
    claims.into_iter().for_each(|claim| drop(within(claim).unwrap()));
    generation.check(&prompts).unwrap();
}

#[test]
fn a_request_that_is_tied_to_its_prompt_goes_only_to_a_receiver_with_that_prompt() {
    let [context, ours, theirs] = ranks();
    let params = one(&context).generation_first();
    let tied = params.clone().with_prompt(&[5, 6, 7]).with_tag("lora");
    let _session = offer(&context, &tied, FIRST);
    let other = params.clone().with_tag("lora").with_prompt(&[5, 6, 8]);
    assert_error(&refusal(&theirs, &other), ErrorKind::Mismatch, &["prompt hash"]);
    assert_gets(&ours, &params.with_tag("lora").with_prompt(&[5, 6, 7]), FIRST);
}

#[test]
fn two_context_instances_may_use_one_id_at_one_receiver() {
    let [first, second, generation] = ranks();
    let prompts = [FIRST, SECOND].map(|prompt| generation.allocate(prompt, TOKENS));
    let claims = [(&first, &prompts[0]), (&second, &prompts[1])].map(|(context, prompt)| {
        generation.transceiver().receive(&one(context), prompt.pages.clone()).unwrap()
    });
    assert_eq!(generation.transceiver().claim(&one(&first)).unwrap_err().kind(), ErrorKind::Duplicate);
    let _offers = [offer(&second, &one(&second), SECOND), offer(&first, &one(&first), FIRST)];
    claims.into_iter().for_each(|claim| drop(within(claim).unwrap()));
    generation.check(&prompts).unwrap();
    eventually(|| (generation.transceiver().census().receiving == 0).then_some(()).ok_or("open"));
}

#[test]
fn a_slice_must_lie_within_the_prompt() {
    let [context, generation] = ranks();
    let session = open(&context, &one(&context), FIRST).unwrap();
    for tokens in [TOKENS..TOKENS + 5, 16..TOKENS + 1, TOKENS + 1..u32::MAX] {
        let refusal = session.send(KvSlice::chunk(tokens)).unwrap_err();
        assert_error(&refusal, ErrorKind::Invalid, &["within the prompt, which has 32"]);
    }
    for tokens in [0..16, 16..TOKENS, TOKENS..TOKENS] {
        session.send(KvSlice::chunk(tokens)).unwrap();
    }
    session.finish(aux(0));
    assert_gets(&generation, session.params(), FIRST);
}

#[test]
fn an_id_that_two_attention_dp_groups_have_had_is_served_only_under_a_higher_attempt() {
    let groups = engines(&spec("dp2"), None);
    let [generation] = ranks();
    let params = one(&groups[0]).generation_first();
    let both = [offer(&groups[0], &params, FIRST), offer(&groups[1], &params, SECOND)];
    assert_error(&refusal(&generation, &params), ErrorKind::Duplicate, &["two attention-DP groups"]);
    drop(both);

    let params = params.with_id(2);
    let first = offer(&groups[0], &params, FIRST);
    assert_gets(&generation, &params, FIRST);
    within(first.released()).unwrap();
    let second = offer(&groups[1], &params, SECOND);
    let retry = params.next_attempt();
    assert_error(&refusal(&generation, &retry), ErrorKind::Duplicate, &["two attention-DP groups"]);
    second.cancel();

    let again = retry.next_attempt();
    let _prefilled_again = offer(&groups[1], &again, FIRST);
    assert_gets(&generation, &again, FIRST);
}
