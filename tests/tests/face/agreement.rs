//! What one rank knows, all come to know; and ranks that are out of step get errors.

use disagg_tests::Command::*;
use disagg_tests::{
    Instance, Job, Part, Traffic, Workflow, assert_error, aux, concurrently, engines, eventually, for_case,
    within,
};
use disagg_transceiver::{ErrorKind, Request, RequestId, RequestState};

use super::{assert_listed, spec, start};

#[test]
fn a_failure_or_cancel_on_one_rank_is_known_to_all_while_another_is_still_being_written() {
    for cancels in [false, true] {
        let (mut context, mut generation, sim) = start(spec("tp2"), spec("tp2"));
        let job = context.admit(&mut generation, 1, 30);
        sim.hold();
        generation.run(&Receive(1));
        context.ranks[0].run(&Prefill(1, Part::ALL));
        within(sim.holding());
        // A cancel frees the pages at once only if it comes before their grant has left.
        let mut freed_by_cancel = Vec::new();
        if cancels {
            freed_by_cancel = generation.ranks[1].run(&Cancel(1)).released;
        } else {
            context.ranks[1].run(&Admit(Job { prompt_tokens: 31, ..job }));
            context.ranks[1].run(&Prefill(1, Part::ALL));
        }
        let [failed, cancelled]: [&[u64]; 2] = if cancels { [&[], &[1]] } else { [&[1], &[]] };
        let views = generation.run(&GenerationStatus(None));
        assert_listed(&views[..1], [&[], failed, cancelled, &[]]);
        assert_listed(&views[1..], [&[], failed, cancelled, &freed_by_cancel]);
        let state = if cancels { RequestState::Cancelled } else { RequestState::TransError };
        assert!(
            views.iter().all(|view| view.is(1, state)
                && view.error(1) == views[0].error(1)
                && !view.receives_are_over)
        );
        assert!(!generation.ranks[0].run(&Cancel(1)).cancel_freed);
        assert_listed(&context.wait_for_error(ContextStatus, 1), [&[], failed, cancelled, &[]]);

        sim.release();
        generation.wait_for_release(GenerationStatus, 1);
        assert!(generation.run(&Cancel(1)).iter().all(|view| !view.cancel_freed));
        assert_listed(&generation.run(&GenerationStatus(None)), [&[], failed, cancelled, &[1]]);
        context.give_up(1);
        assert_listed(&context.run(&ContextStatus(None)), [&[], failed, cancelled, &[1]]);
        context.stop();
        generation.stop();
    }
}

#[test]
fn a_cancel_on_one_rank_reaches_all_ranks_of_both_sides_at_any_step() {
    let steps = [(0, Prepare), (1, Receive(1)), (0, Prefill(1, Part::FIRST_LAYER))];
    for case @ (canceller, taken) in (0..2).flat_map(|side| (0..=steps.len()).map(move |taken| (side, taken)))
    {
        for_case(case, || {
            let (context, generation, _) = start(spec("tp2"), spec("tp2"));
            let mut sides = [context, generation];
            let job = Job::new(sides[0].params().with_id(1).generation_first(), 30);
            sides[0].run(&Admit(job.clone()));
            sides[1].run(&Expect(job));
            steps[..taken].iter().for_each(|(side, step)| _ = sides[*side].run(step));
            sides[canceller].ranks[1].run(&Cancel(1));
            // The other side goes on unaware, as far as it is let.
            for (side, step) in steps[taken..].iter().filter(|(side, _)| *side != canceller) {
                sides[*side].attempt(step);
            }
            for side in [canceller, 1 - canceller] {
                let views = sides[side].wait_for_release([ContextStatus, GenerationStatus][side], 1);
                assert_listed(&views, [&[], &[], &[1], &[1]]);
            }
            sides.into_iter().for_each(Instance::stop);
        });
    }
}

#[test]
fn a_cancel_on_one_rank_ends_the_lease_of_a_failed_request_on_all() {
    let (mut context, mut generation, _) = start(spec("tp2"), spec("tp1"));
    let job = context.admit(&mut generation, 1, 30);
    context.run(&Prefill(1, Part::ALL));
    generation.run(&Expect(Job { prompt_tokens: 31, ..job }));
    generation.attempt(&ReceiveSync(1));
    assert_listed(&context.wait_for_error(ContextStatus, 1), [&[], &[1], &[], &[]]);
    context.ranks[1].run(&Cancel(1));
    assert_listed(&context.wait_for_release(ContextStatus, 1), [&[], &[1], &[], &[1]]);
    context.stop();
    generation.stop();
}

#[test]
fn ranks_in_different_calls_are_told_so_and_can_go_on() {
    let (mut context, mut generation, _) = start(spec("tp2"), spec("tp2"));
    generation.ranks[0].tell(&ContextStatus(None));
    generation.ranks[1].tell(&GenerationStatus(None));
    for answer in generation.answers() {
        let calls = ["check_context_transfer_status", "check_gen_transfer_status"];
        assert_error(&answer.unwrap_err(), ErrorKind::Invalid, &calls);
    }
    Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.stop();
    generation.stop();
}

#[test]
fn a_rank_that_stays_away_is_named_after_the_group_timeout() {
    let (mut context, generation, _) = start(spec("tp4").set("group_timeout_ms", 2000), spec("tp1"));
    context.ranks[..3].iter_mut().for_each(|rank| rank.tell(&ContextStatus(Some(0))));
    for rank in &mut context.ranks[..3] {
        assert_error(&rank.answer().unwrap_err(), ErrorKind::Timeout, &["rank 3"]);
    }
    assert_error(&context.ranks[3].attempt(&Prepare).unwrap_err(), ErrorKind::Timeout, &["rank 3"]);
    context.stop();
    generation.stop();
}

#[test]
fn the_ranks_can_agree_over_the_engines_own_group() {
    let [mut context, mut generation] = ["pp2", "tp4"].map(|topology| engines(&spec(topology), None));
    let offers: Vec<_> = context.iter().map(|rank| rank.offer(1, 30)).collect();
    concurrently(&mut generation, |rank| {
        let request = Request::generation(offers[0].params().clone()).unwrap();
        let pages = rank.allocate(1, 30);
        rank.face.request_and_receive_async(&request, pages.pages.clone()).unwrap();
        assert_eq!(rank.face.check_gen_transfer_status(None).unwrap().completed, [RequestId(1)]);
        assert_eq!(request.aux(), aux(1));
        rank.check(&[pages]).unwrap();
    });
    context.pop();
    assert_error(
        &context[0].face.check_context_transfer_status(None).unwrap_err(),
        ErrorKind::PeerLost,
        &["the engine's rank 1"],
    );
}

#[test]
fn ranks_that_poll_unequally_often_never_block_and_agree_on_a_failure_while_one_is_late() {
    let (mut context, mut generation, sim) = start(spec("tp4"), spec("tp4"));
    let job = context.admit(&mut generation, 1, 30);
    generation.run(&Receive(1));
    for rank in [0, 1] {
        context.ranks[rank].run(&Prefill(1, Part::ALL));
        eventually(|| {
            (generation.ranks[rank].run(&Look).sessions == 0).then_some(()).ok_or("not yet received")
        });
    }
    sim.hold();
    context.ranks[3].run(&Prefill(1, Part::ALL));
    within(sim.holding());
    context.ranks[2].run(&Admit(Job { prompt_tokens: 31, ..job }));
    context.ranks[2].run(&Prefill(1, Part::ALL));
    for (rank, polls) in generation.ranks.iter_mut().zip([1, 5, 2, 9]) {
        (0..polls).for_each(|_| assert!(rank.run(&Look).requests[&1].in_flight));
    }
    assert_listed(&generation.wait_for_error(GenerationStatus, 1), [&[], &[1], &[], &[]]);
    assert_eq!(Vec::from_iter(generation.run(&Look).iter().map(|view| view.quarantined_pages))[3], 4);

    sim.release();
    assert_listed(&generation.wait_for_release(GenerationStatus, 1), [&[], &[1], &[], &[1]]);
    context.give_up(1);
    context.stop();
    generation.stop();
}
