//! Success means every wanted byte, of the right request, and nothing less.

use std::cell::RefCell;
use std::rc::Rc;

use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::planner::{Area, Wanted};
use disagg_core::request::RequestId;
use disagg_core::session::{Awaited, SessionState};
use disagg_core::wire::{Message, ToReceiver};
use disagg_core::{ErrorKind, error};
use disagg_testkit::simulator::{Conditions, Link, Request, Step};

use crate::scene::{BYTES_PER_TOKEN, PROMPT, SECOND, Scene, case, model};

fn layer(layer: u32) -> Area {
    Area { layers: layer..layer + 1, ..Area::ALL }
}

fn is_written(message: &Message) -> bool {
    matches!(message, Message::ToReceiver(_, ToReceiver::Written(_)))
}

#[test]
fn the_sides_meet_by_the_context_sides_id_whatever_else_they_call_the_request() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let tx = scene.send(&scene.request(0xaa))[0];
    let mut request = scene.request(0xbb);
    request.params.ctx_request_id = Some(RequestId(0xaa));
    request.prompt = 0xaa;
    let rx = scene.receive(&request)[0];
    scene.pause();
    scene.assert_complete([tx, rx]);
}

#[test]
fn one_sender_reporting_four_times_does_not_stand_in_for_four() {
    let mut scene = Scene::new(Conditions::over(Link::Mapped), ["tp4", "tp1"]);
    let first = scene.sender;
    scene.world.tamper(move |from, message| if from == first && is_written(message) { 4 } else { 1 });
    let hold = scene.world.hold(move |label| label.step == Step::Piece && label.rank != Some(first));
    let (tx, rx) = scene.run(&scene.request(1));
    assert_eq!(scene.world.status(rx).state, SessionState::Transferring);
    scene.release(hold);
    scene.assert_complete([tx, rx]);
}

#[test]
fn the_messages_of_an_earlier_attempt_count_for_nothing() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let stolen = Rc::new(RefCell::new(Vec::new()));
    let thief = stolen.clone();
    scene.world.tamper(move |_, message| match message {
        Message::ToReceiver(transfer, _) if transfer.attempt == 0 => {
            thief.borrow_mut().push(message.clone());
            usize::from(!is_written(message))
        }
        _ => 1,
    });
    let request = scene.request(1);
    let (_, rx) = scene.run(&request);
    scene.world.abort(rx, &error!(Timeout, "too slow"));
    scene.pause();

    let hold = scene.hold(Step::Piece);
    let retry = scene.receive(&request.next_attempt())[0];
    scene.pause();
    scene.world.tamper(|_, _| 1);
    assert!(stolen.borrow().iter().any(is_written));
    stolen.take().into_iter().for_each(|message| scene.world.inject(scene.sender, scene.receiver, message));
    scene.pause();
    assert_eq!(scene.world.status(retry).state, SessionState::Ready);
    scene.release(hold);
    scene.assert_complete([retry]);
}

#[test]
fn only_the_blocks_after_a_cached_prefix_move() {
    for link in Link::ALL {
        for (cached_tokens, moved) in [(1984, 64), (2047, 64), (2048, 0)] {
            let mut scene = Scene::of(Conditions::over(link), case([&model(); 2], ["tp1"; 2], 64, &[2048]));
            let (tx, rx) =
                scene.run(&Request::new(1, &scene.context, Wanted { prompt_tokens: 2048, cached_tokens }));
            scene.assert_complete([tx, rx]);
            assert_eq!(scene.world.traffic().bytes, moved * BYTES_PER_TOKEN);
        }
    }
}

#[test]
fn a_request_waits_for_its_recurrent_state() {
    let state = Buffer::new(1, Role::SSM_STATE, DType::Fp32, 16).by_head(4).life(LifeCycle::PerRequest);
    let model = Model::new(2, Buffer::attention(0, 4, 8, DType::Bf16).into_iter().chain([state])).unwrap();
    let mut scene =
        Scene::of(Conditions::over(Link::Mapped), case([&model; 2], ["tp1"; 2], 16, &[PROMPT; 6]));
    let tx = scene.world.offer(scene.sender, &scene.request(1)).unwrap();
    let rx = scene.receive(&scene.request(1))[0];
    scene.world.prefill(tx, &layer(0));
    scene.pause();
    let hold = scene.hold(Step::Piece);
    scene.world.prefill(tx, &layer(1));
    scene.world.finish(tx);
    scene.pause();
    assert_eq!(scene.world.status(rx).state, SessionState::Transferring);
    scene.release(hold);
    scene.assert_complete([tx, rx]);
}

#[test]
fn nothing_moves_until_the_producers_and_the_consumers_signals_have_both_fired() {
    for (link, producer_first) in
        [(Link::Mapped, true), (Link::Mapped, false), (Link::Armed, true), (Link::Armed, false)]
    {
        let mut scene = Scene::one_to_one(link);
        let tx = scene.world.offer(scene.sender, &scene.request(1)).unwrap();
        let rx = scene.world.claim(scene.receiver, &scene.request(1)).unwrap();
        let mut gates = [scene.world.grant_later(rx).unwrap(), scene.world.prefill_later(tx, &Area::ALL)];
        scene.world.finish(tx);
        gates.rotate_left(producer_first.into());
        for gate in gates {
            scene.world.run_for(60 * SECOND);
            assert_eq!(scene.world.traffic().bytes, 0);
            scene.world.fire(gate, Ok(()));
        }
        scene.pause();
        scene.assert_complete([tx, rx]);
    }
}

#[test]
fn one_slice_at_a_time_is_armed_and_its_wait_counts_as_prefills() {
    let mut scene = Scene::one_to_one(Link::Armed);
    let tx = scene.world.offer(scene.sender, &scene.request(1)).unwrap();
    let rx = scene.receive(&scene.request(1))[0];
    let layers = [0, 1].map(|number| scene.world.prefill_later(tx, &layer(number)));
    scene.world.finish(tx);
    scene.world.run_for(60 * SECOND);
    assert_eq!(scene.world.status(tx).state, SessionState::Ready);
    for (armed, work) in (1..).zip(layers) {
        scene.world.run_for(60 * SECOND);
        assert_eq!(scene.world.traffic().armed_copies, armed);
        assert_eq!(scene.awaited(scene.sender), [Awaited::Producer]);
        scene.world.fire(work, Ok(()));
    }
    scene.pause();
    scene.assert_complete([tx, rx]);
}

#[test]
fn a_cancel_frees_the_pages_of_an_armed_copy_whose_signal_never_fires() {
    let mut scene = Scene::one_to_one(Link::Armed);
    let tx = scene.world.offer(scene.sender, &scene.request(1)).unwrap();
    let rx = scene.receive(&scene.request(1))[0];
    let _work = scene.world.prefill_later(tx, &Area::ALL);
    scene.pause();
    assert_eq!(scene.world.traffic().armed_copies, 1);
    scene.world.cancel(rx);
    scene.pause();
    scene.assert_nothing_is_kept();
}

#[test]
fn a_request_waits_for_a_chunk_that_every_message_has_overtaken() {
    for late in [Step::Chunk, Step::Scatter] {
        let mut scene = Scene::one_to_one(Link::Staged);
        let hold = scene.hold_after_first(late);
        let (tx, rx) = scene.run(&scene.request(1));
        assert_eq!(scene.world.traffic().bytes, u64::from(PROMPT) * BYTES_PER_TOKEN);
        assert!(scene.is_pending(tx) && scene.is_pending(rx));
        scene.release(hold);
        scene.assert_complete([tx, rx]);
    }
}

#[test]
fn a_wanted_token_that_no_slice_covers_fails_naming_its_layer_and_block() {
    let mut scene = Scene::one_to_one(Link::Staged);
    let tx = scene.world.offer(scene.sender, &scene.request(1)).unwrap();
    scene.world.prefill(tx, &layer(0));
    scene.world.prefill(tx, &Area { tokens: 0..PROMPT - 1, ..layer(1) });
    scene.world.finish(tx);
    let rx = scene.receive(&scene.request(1))[0];
    scene.pause();
    for session in [tx, rx] {
        scene.assert_failed(session, ErrorKind::Missing, &["block 1 of layer 1"]);
    }
    scene.world.settle();
}

#[test]
fn a_different_tag_or_prompt_length_is_named_on_both_sides() {
    let cases = [("lora-8", PROMPT, ["\"lora-7\"", "\"lora-8\""]), ("lora-7", 31, ["32 tokens", "and 31"])];
    for (tag, prompt, words) in cases {
        let mut scene = Scene::one_to_one(Link::Mapped);
        let mut sent = scene.request(1);
        let mut asked = Request::new(1, &scene.context, Wanted::all(prompt));
        (sent.params.tag, asked.params.tag) = (Some("lora-7".into()), Some(tag.into()));
        let sessions = [scene.send(&sent)[0], scene.receive(&asked)[0]];
        scene.pause();
        sessions.into_iter().for_each(|session| scene.assert_failed(session, ErrorKind::Mismatch, &words));
        assert_eq!(scene.world.traffic().bytes, 0);
        scene.world.settle();
    }
}

#[test]
fn a_duplicate_request_id_does_not_harm_the_first() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let request = scene.request(1);
    let hold = scene.hold(Step::Piece);
    let (tx, rx) = scene.run(&request);
    let twins = [
        scene.world.send(scene.sender, &request),
        scene.world.receive(scene.receiver, &request),
        scene.world.decline(scene.receiver, &request),
    ];
    assert_eq!(twins.map(|twin| twin.unwrap_err().kind()), [ErrorKind::Duplicate; 3]);
    scene.release(hold);
    scene.assert_complete([tx, rx]);
    scene.assert_nothing_is_kept();
}
