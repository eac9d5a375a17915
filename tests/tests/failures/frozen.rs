//! Peers that stop in mid-transfer with their sockets open, and may yet go on.

use std::time::Duration;

use disagg_testkit::oracle::MARKER;
use disagg_tests::Command::*;
use disagg_tests::{
    Hosting, Instance, Part, Spec, Traffic, Worker, Workflow, assert_error, concurrently, for_case, models,
};
use disagg_transceiver::{ErrorKind, RequestState};

/// Long enough that a busy machine does not look frozen.
const SILENCE_MS: u32 = 3000;

fn spec() -> Spec {
    Spec::new(&models::wide(), "tp1")
}

/// Freezes the context rank with request 1 partly sent, and the rest ready to go as soon as it resumes.
fn freeze_the_sender(specs: [Spec; 2]) -> ([Instance; 2], tempfile::TempDir) {
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    let folder = tempfile::tempdir().unwrap();
    context.admit(&mut generation, 1, 200);
    context.run(&Prefill(1, Part::FIRST_LAYER));
    context.run(&PrefillAfter(1, Part::OTHER_LAYERS, folder.path().join("computed")));
    generation.run(&Receive(1));
    generation.wait_for_first_bytes();
    context.ranks[0].freeze();
    std::fs::write(folder.path().join("computed"), "").unwrap();
    ([context, generation], folder)
}

/// Lets a resumed sender do its worst, and checks that the refilled pages stay as they are.
fn finish(mut context: Instance, mut generation: Instance) {
    context.wait_for_error(ContextStatus, 1);
    context.give_up(1);
    context.retire();
    generation.run(&Verify);
    generation.retire();
    Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.stop();
    generation.stop();
}

#[test]
fn pages_that_a_frozen_sender_has_mapped_stay_in_quarantine_until_it_resumes_or_exits() {
    concurrently(
        [(false, false), (false, true), (true, false), (true, true)],
        |case @ (cancels, resumes)| {
            for_case(case, || {
                let receiver = if cancels { spec() } else { spec().set("peer_timeout_ms", SILENCE_MS) };
                let ([mut context, mut generation], _folder) = freeze_the_sender([spec(), receiver]);
                if cancels {
                    assert!(!generation.run(&Cancel(1))[0].cancel_freed);
                }
                let view = generation.wait_for_error(GenerationStatus, 1).remove(0);
                if !cancels {
                    assert_error(view.error(1), ErrorKind::PeerLost, &["context rank 0", "silent"]);
                }
                for _ in 0..20 {
                    let view = generation.run(&GenerationStatus(Some(0))).remove(0);
                    assert_eq!((view.used_pages, view.quarantined_pages, view.released.len()), (25, 25, 0));
                }

                if resumes {
                    context.ranks[0].resume()
                } else {
                    context.ranks[0].kill()
                }
                generation.wait_for_release(GenerationStatus, 1);
                generation.run(&Wipe(MARKER));
                if resumes { finish(context, generation) } else { generation.stop() }
            });
        },
    );
}

#[test]
fn shutdown_reports_and_never_frees_what_a_frozen_sender_can_still_reach() {
    let ([_context, mut generation], _folder) =
        freeze_the_sender([spec(), spec().set("shutdown_timeout_ms", 20)]);
    assert_eq!(generation.run(&Shutdown)[0].quarantined_pages, 25);
    assert_eq!(generation.run(&GenerationStatus(None))[0].listed(), [&[][..], &[1], &[], &[]]);
    assert_eq!(generation.run(&Retire)[0].used_pages, 25);
}

#[test]
fn a_frozen_sender_holds_no_page_over_a_staged_link() {
    let links = [spec().over("tcp"), spec().over("local").set("force_staging", true)];
    concurrently(links, |link| {
        let ([context, mut generation], _folder) =
            freeze_the_sender([spec(), link.set("peer_timeout_ms", SILENCE_MS)]);
        let view = generation.wait_for_release(GenerationStatus, 1).remove(0);
        assert_error(view.error(1), ErrorKind::PeerLost, &["context rank 0", "silent"]);
        generation.run(&Wipe(MARKER));
        context.ranks[0].resume();
        finish(context, generation);
    });
}

#[test]
fn a_frozen_receiver_costs_the_sender_only_its_transfer_timeout() {
    for transport in ["local", "tcp"] {
        let specs = [spec().set("transfer_timeout_ms", 200), spec().over(transport)];
        let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
        let mut job = context.admit(&mut generation, 1, 200);
        job.params = job.params.generation_first();
        context.run(&Admit(job));
        generation.run(&Receive(1));
        context.until(&Prepare, |view| view.is(1, RequestState::ContextInit));
        generation.ranks[0].freeze();
        context.run(&Prefill(1, Part::ALL));
        assert_error(
            context.run(&ContextStatus(None))[0].error(1),
            ErrorKind::Timeout,
            &["200ms", "generation rank 0"],
        );
        context.give_up(1);
        generation.ranks[0].resume();
        generation.wait_for_release(GenerationStatus, 1);
        context.stop();
        generation.stop();
    }
}

#[test]
fn a_pause_of_every_rank_outlasts_no_deadline() {
    let deadline = Duration::from_millis(SILENCE_MS.into());
    let impatient = |topology| {
        let spec = Spec::new(&models::wide(), topology);
        spec.set("peer_timeout_ms", SILENCE_MS).set("lease_ms", SILENCE_MS)
    };
    let specs = [impatient("tp1"), impatient("tp2")];
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    context.admit(&mut generation, 1, 200);
    generation.run(&Receive(1));
    context.run(&Prefill(1, Part::FIRST_LAYER));
    generation.wait_for_first_bytes();

    let everyone = || context.ranks.iter().chain(&generation.ranks);
    everyone().for_each(Worker::freeze);
    std::thread::sleep(deadline * 3 / 2);
    everyone().for_each(Worker::resume);
    context.run(&Prefill(1, Part::OTHER_LAYERS));
    assert!(generation.wait_for_release(GenerationStatus, 1).iter().all(|view| view.completed == [1]));
    generation.run(&Verify);
    context.wait_for_release(ContextStatus, 1);
    context.stop();
    generation.stop();
}

#[test]
fn a_pause_in_the_middle_of_a_round_does_not_break_the_group() {
    let spec = Spec::new(&models::wide(), "tp2").set("group_timeout_ms", SILENCE_MS);
    let [mut instance] = Instance::start([spec], &Hosting::Processes);
    instance.ranks[0].tell(&GenerationStatus(Some(0)));
    // Nothing shows that it has begun to wait. If it has not, the test passes without proving anything new.
    std::thread::sleep(Duration::from_millis(100));
    instance.ranks.iter().for_each(Worker::freeze);
    std::thread::sleep(Duration::from_millis(SILENCE_MS.into()));
    instance.ranks.iter().for_each(Worker::resume);
    std::thread::sleep(Duration::from_millis(100));
    instance.ranks[1].run(&GenerationStatus(Some(0)));
    instance.ranks[0].answer().unwrap();
    instance.stop();
}
