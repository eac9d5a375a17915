//! Receiving without overlap.

use disagg_tests::Command::*;
use disagg_tests::{Instance, Job, Part, Traffic, Workflow, assert_error, for_case, within};
use disagg_transceiver::{ErrorKind, RequestState};

use super::{assert_listed, spec, start};

#[test]
fn every_failure_of_a_synchronous_receive_is_the_same_on_all_ranks_and_leaves_nothing() {
    type Spoil = fn(&mut Instance, &mut Instance, Job);
    let cases: [(Spoil, ErrorKind, &str); 4] = [
        (|context, _, _| context.give_up(1), ErrorKind::Cancelled, "cancelled"),
        (
            |_, generation, job| _ = generation.ranks[1].run(&Expect(Job { prompt_tokens: 31, ..job })),
            ErrorKind::Mismatch,
            "30 tokens on the context side and 31",
        ),
        (
            |_, generation, mut job| {
                job.params.ctx_info_endpoint = None;
                generation.ranks[0].run(&Expect(job));
            },
            ErrorKind::Invalid,
            "no ctx_info_endpoint",
        ),
        (
            |_, generation, mut job| {
                job.params.ctx_dp_rank = Some(7);
                generation.run(&Expect(job));
            },
            ErrorKind::Invalid,
            "ctx_dp_rank is 7",
        ),
    ];
    for (spoil, kind, words) in cases {
        for_case(words, || {
            let (mut context, mut generation, _) = start(spec("tp2"), spec("tp2"));
            let job = context.admit(&mut generation, 1, 30);
            context.run(&Prefill(1, Part::ALL));
            spoil(&mut context, &mut generation, job);
            for answer in generation.attempt(&ReceiveSync(1)) {
                assert_error(&answer.unwrap_err(), kind, &[words]);
            }
            assert!(generation.run(&Look).iter().all(|view| view.all_are_released() && view.used_pages == 0));
            assert_listed(&generation.run(&GenerationStatus(None)), [&[]; 4]);
            context.give_up(1);
            context.retire();
            generation.retire();
            Traffic::default().run(Workflow::Synchronous, &mut context, &mut generation);
            context.stop();
            generation.stop();
        });
    }
}

#[test]
fn a_synchronous_timeout_returns_while_its_pages_are_in_quarantine_and_a_status_call_lists_their_release() {
    let receiver = spec("tp2").set("transfer_timeout_ms", 1500).set("status_wait_ms", 20);
    let (mut context, mut generation, sim) = start(spec("tp1"), receiver);
    context.admit(&mut generation, 1, 30);
    context.run(&Prefill(1, Part::ALL));
    sim.hold();
    // The link that stands still is closed, and its fence would free the pages at once.
    sim.hold_fences();
    generation.tell(&ReceiveSync(1));
    within(sim.holding());
    for answer in generation.answers() {
        assert_error(&answer.unwrap_err(), ErrorKind::Timeout, &["1.5s"]);
    }
    assert!(
        generation
            .run(&Look)
            .iter()
            .all(|view| view.is(1, RequestState::TransError) && !view.all_are_released())
    );
    sim.release();
    assert_listed(&generation.wait_for_release(GenerationStatus, 1), [&[], &[], &[], &[1]]);
    context.give_up(1);
    context.stop();
    generation.stop();
}

#[test]
fn ranks_that_block_for_different_requests_get_errors() {
    let (mut context, mut generation, _) = start(spec("tp2"), spec("tp2"));
    for id in [1, 2] {
        context.admit(&mut generation, id, 30);
    }
    (1..).zip(&mut generation.ranks).for_each(|(id, rank)| rank.tell(&ReceiveSync(id)));
    for answer in generation.answers() {
        assert_error(&answer.unwrap_err(), ErrorKind::Invalid, &["not every rank is receiving"]);
    }
    generation.until(&GenerationStatus(Some(0)), |view| view.all_are_released());
    for id in [1, 2] {
        context.give_up(id);
    }
    context.stop();
    generation.stop();
}

#[test]
fn a_rank_that_blocks_while_another_polls_ends_its_request_in_error() {
    let (mut context, mut generation, _) = start(spec("tp1"), spec("tp2"));
    context.admit(&mut generation, 1, 30);
    generation.ranks[0].tell(&ReceiveSync(1));
    generation.ranks[1].tell(&GenerationStatus(Some(0)));
    for answer in generation.answers() {
        assert_error(&answer.unwrap_err(), ErrorKind::Invalid, &["rank 0 called request_and_receive_sync"]);
    }
    assert!(generation.ranks[0].run(&Look).is(1, RequestState::TransError));
    assert_listed(&generation.wait_for_release(GenerationStatus, 1), [&[], &[1], &[], &[1]]);
    context.give_up(1);
    context.stop();
    generation.stop();
}

#[test]
fn without_overlap_an_asynchronous_receive_returns_complete_and_is_listed_as_usual() {
    let (mut context, mut generation, _) = start(spec("pp2"), spec("tp2").set("overlap", false));
    context.admit(&mut generation, 1, 80);
    generation.tell(&Receive(1));
    context.until(&Look, |view| view.sessions == 1);
    context.run(&Prefill(1, Part::ALL));
    assert!(generation.views().iter().all(|view| view.is(1, RequestState::GenerationTransComplete)));
    generation.run(&Verify);
    assert_listed(&generation.run(&GenerationStatus(Some(0))), [&[1], &[], &[], &[1]]);
    context.wait_for_release(ContextStatus, 1);
    context.stop();
    generation.stop();
}
