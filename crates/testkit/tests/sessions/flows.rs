//! One prefill for several decoders, and a decoder's history for the next prefill.

use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::planner::Area;
use disagg_core::session::ReceiverState::{self, Declined, Failed, Received, Receiving};
use disagg_core::{ErrorKind, error};
use disagg_testkit::simulator::{Conditions, Link, Rank, Request, Session};

use crate::scene::{BYTES_PER_TOKEN, PROMPT, SECOND, Scene, case, model};

/// A request for two decoders of one rank each.
fn two_decoders() -> (Scene, Request, [Rank; 2]) {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let decoders = [scene.receiver, scene.world.start(&scene.case.generation).ranks[0]];
    let mut request = scene.request(1);
    request.params = request.params.for_receivers(2);
    (scene, request, decoders)
}

fn states(scene: &Scene, tx: Session) -> Vec<ReceiverState> {
    scene.world.status(tx).receivers().iter().map(|receiver| receiver.state).collect()
}

#[test]
fn a_shared_request_stays_until_each_decoder_has_it() {
    let (mut scene, request, decoders) = two_decoders();
    let tx = scene.send(&request)[0];
    let first = scene.world.receive(decoders[0], &request).unwrap();
    let second = scene.world.claim(decoders[1], &request).unwrap();
    scene.world.run_for(60 * SECOND);
    scene.assert_complete([first]);
    assert!(scene.is_pending(tx));
    assert!(states(&scene, tx).contains(&Received) && states(&scene, tx).contains(&Receiving));
    scene.world.grant(second).unwrap();
    scene.pause();
    scene.assert_complete([tx, second]);
    let receivers = scene.world.status(tx).receivers();
    assert_ne!(receivers[0].endpoint, receivers[1].endpoint);
    assert_eq!(states(&scene, tx), [Received, Received]);
    scene.assert_nothing_is_kept();
}

#[test]
fn one_decoders_refusal_does_not_end_it_for_the_other_even_before_the_offer() {
    for is_offered_first in [true, false] {
        let (mut scene, request, decoders) = two_decoders();
        let early = is_offered_first.then(|| scene.send(&request)[0]);
        scene.world.decline(decoders[0], &request).unwrap();
        scene.pause();
        let rx = scene.world.receive(decoders[1], &request).unwrap();
        scene.pause();
        let tx = early.unwrap_or_else(|| scene.send(&request)[0]);
        scene.pause();
        scene.assert_complete([tx, rx]);
        assert_eq!(states(&scene, tx), [Declined, Received]);
    }
}

#[test]
fn a_shared_request_is_cancelled_once_all_have_declined() {
    let (mut scene, request, decoders) = two_decoders();
    let tx = scene.send(&request)[0];
    for decoder in decoders {
        scene.world.decline(decoder, &request).unwrap();
    }
    scene.pause();
    scene.assert_failed(tx, ErrorKind::Cancelled, &["all 2 receivers"]);
    scene.assert_nothing_is_kept();
}

#[test]
fn a_decoder_that_fails_for_good_costs_a_lease_and_not_the_outcome() {
    let (mut scene, request, decoders) = two_decoders();
    let tx = scene.send(&request)[0];
    let failing = scene.world.claim(decoders[0], &request).unwrap();
    scene.pause();
    scene.world.abort(failing, &error!(Device, "it broke"));
    scene.pause();
    let rx = scene.world.receive(decoders[1], &request).unwrap();
    scene.pause();
    assert!(scene.is_pending(tx));
    scene.world.run_for(31 * SECOND);
    scene.assert_complete([tx, rx]);
    assert_eq!(states(&scene, tx), [Failed, Received]);
}

#[test]
fn the_declines_of_an_earlier_attempt_do_not_count_against_a_later_offer() {
    let (mut scene, mut request, decoders) = two_decoders();
    request.params = request.params.generation_first();
    for decoder in decoders {
        scene.world.decline(decoder, &request).unwrap();
    }
    scene.pause();
    request.params = request.params.next_attempt();
    let tx = scene.send(&request)[0];
    for decoder in decoders {
        assert!(scene.is_pending(tx));
        let rx = scene.world.receive(decoder, &request).unwrap();
        scene.pause();
        scene.assert_complete([rx]);
    }
    scene.assert_complete([tx]);
}

#[test]
fn a_shared_request_that_is_kept_serves_a_retry_after_all_have_it() {
    let (mut scene, mut request, decoders) = two_decoders();
    let tx = scene.world.offer_and_keep(scene.sender, &request).unwrap();
    scene.world.prefill(tx, &Area::ALL);
    scene.world.finish(tx);
    for decoder in decoders {
        assert_eq!(scene.world.status(tx).delivered, None);
        scene.world.receive(decoder, &request).unwrap();
        scene.pause();
    }
    assert_eq!((scene.world.status(tx).delivered, scene.world.status(tx).released), (Some(0), false));
    request.params = request.params.next_attempt();
    for (retries, decoder) in (1..).zip(decoders) {
        let rx = scene.world.receive(decoder, &request).unwrap();
        scene.pause();
        scene.assert_complete([rx]);
        assert_eq!(scene.world.status(tx).delivered, Some(retries));
    }
}

#[test]
fn a_shared_request_that_all_have_failed_says_why_at_once() {
    let (mut scene, request, decoders) = two_decoders();
    let tx = scene.send(&request)[0];
    for decoder in decoders {
        assert!(scene.is_pending(tx));
        let rx = scene.world.claim(decoder, &request).unwrap();
        scene.pause();
        scene.world.abort(rx, &error!(Device, "it broke"));
        scene.pause();
    }
    scene.assert_failed(tx, ErrorKind::Device, &["it broke"]);
}

fn history(scene: &Scene) -> Request {
    let mut history = scene.request(1);
    history.is_history = true;
    history
}

#[test]
fn a_receiver_takes_a_prefix_of_a_history_and_the_sender_learns_what_it_had() {
    let mut scene = Scene::new(Conditions::over(Link::Staged), ["tp2", "tp1"]);
    let history = history(&scene);
    let tx = scene.send(&history)[0];
    let mut prefix = history.prefix(21);
    prefix.wanted.cached_tokens = 16;
    let rx = scene.receive(&prefix)[0];
    scene.pause();
    scene.assert_complete([tx, rx]);
    assert_eq!(scene.world.traffic().bytes, 5 * BYTES_PER_TOKEN);
    let receiver = &scene.world.status(tx).receivers()[0];
    assert_eq!((receiver.prompt_tokens, receiver.cached_tokens), (21, 16));
}

#[test]
fn a_prefix_that_is_not_the_historys_is_refused_before_a_byte_moves() {
    type Ask = fn(Request) -> Request;
    let cases: [(Ask, &str); 3] = [
        (|history| history, "must say which tokens"),
        (|history| history.prefix(PROMPT + 1), "the history has 32 tokens"),
        (
            |mut history| {
                history.prompt = 2;
                history.prefix(20)
            },
            "does not begin with the 20 tokens",
        ),
    ];
    for (ask, words) in cases {
        let mut scene = Scene::one_to_one(Link::Mapped);
        scene.send(&history(&scene));
        let rx = scene.receive(&ask(history(&scene)))[0];
        scene.pause();
        scene.assert_failed(rx, ErrorKind::Mismatch, &[words]);
        assert_eq!(scene.world.traffic().bytes, 0);
    }
}

#[test]
fn a_state_or_a_window_that_has_moved_on_gives_all_of_a_history_or_nothing() {
    for life in [LifeCycle::PerRequest, LifeCycle::Window { tokens: 8, sinks: 0 }] {
        let extra = Buffer::new(1, Role::new("extra"), DType::Byte, 4).life(life);
        let model: Model = model().with_buffers([extra]).unwrap();
        for tokens in [PROMPT - 1, PROMPT] {
            let case = case([&model; 2], ["tp1"; 2], 16, &[PROMPT]);
            let mut scene = Scene::of(Conditions::over(Link::Mapped), case);
            scene.send(&history(&scene));
            let rx = scene.receive(&history(&scene).prefix(tokens))[0];
            scene.pause();
            if tokens == PROMPT {
                scene.assert_complete([rx]);
            } else {
                scene.assert_failed(rx, ErrorKind::Missing, &["has moved on from token 31"]);
            }
        }
    }
}
