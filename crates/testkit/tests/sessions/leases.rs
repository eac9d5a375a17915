//! Every wait ends, and what waits legitimately is left alone.

use disagg_core::planner::Area;
use disagg_core::wire::{Message, ToReceiver};
use disagg_core::{ErrorKind, error};
use disagg_testkit::simulator::{Conditions, Link, Step};

use crate::scene::{SECOND, Scene};

#[test]
fn offers_that_nobody_claims_are_released_after_the_lease_without_any_traffic() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    (1..=4).for_each(|id| drop(scene.send(&scene.request(id))));
    scene.world.run_for(29 * SECOND);
    assert_eq!(scene.world.pages_in_use(scene.sender), 8);
    scene.world.run_for(2 * SECOND);
    scene.assert_nothing_is_kept();
}

#[test]
fn a_receiver_that_comes_after_the_lease_hears_that_it_ended() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    scene.send(&scene.request(1));
    scene.world.run_for(31 * SECOND);
    scene.send(&scene.request(2));
    let rx = scene.receive(&scene.request(1))[0];
    scene.pause();
    scene.assert_failed(rx, ErrorKind::Missing, &["lease of request 1 ended"]);
    assert!(scene.is_released(rx));
}

#[test]
fn a_read_that_begins_within_the_lease_may_end_after_it() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let tx = scene.send(&scene.request(1))[0];
    scene.world.run_for(29 * SECOND);
    let hold = scene.hold_after_first(Step::Piece);
    let rx = scene.receive(&scene.request(1))[0];
    scene.world.run_for(3 * SECOND);
    scene.release(hold);
    scene.assert_complete([tx, rx]);
}

#[test]
fn a_claim_outlives_many_leases_and_keeps_only_its_own_request() {
    let mut scene = Scene::one_to_one(Link::Staged);
    let [claimed, unclaimed] = [1, 2].map(|id| scene.send(&scene.request(id))[0]);
    let rx = scene.world.claim(scene.receiver, &scene.request(1)).unwrap();
    scene.world.run_for(31 * SECOND);
    assert!(scene.is_released(unclaimed) && !scene.is_released(claimed));
    scene.world.run_for(600 * SECOND);
    scene.world.grant(rx).unwrap();
    scene.pause();
    scene.assert_complete([claimed, rx]);
}

#[test]
fn a_lost_done_message_fails_both_sides_by_the_deadline_and_names_the_peer_and_the_stage() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    scene
        .world
        .tamper(|_, message| usize::from(!matches!(message, Message::ToReceiver(_, ToReceiver::Written(_)))));
    let (tx, rx) = scene.run(&scene.request(1));
    assert!(scene.is_pending(rx));
    scene.world.run_for(5 * SECOND);
    scene.assert_failed(tx, ErrorKind::Timeout, &["not confirmed by generation rank 0"]);
    scene.assert_failed(rx, ErrorKind::Timeout, &["context rank 0", "all was sent"]);
    scene.world.settle();
}

#[test]
fn the_receiver_hears_at_once_why_prefill_failed() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let tx = scene.world.offer(scene.sender, &scene.request(1)).unwrap();
    let gate = scene.world.prefill_later(tx, &Area::ALL);
    let rx = scene.receive(&scene.request(1))[0];
    scene.pause();
    scene.world.fire(gate, Err(error!(Device, "an illegal address")));
    scene.pause();
    scene.assert_failed(rx, ErrorKind::Device, &["context rank 0", "an illegal address"]);
    scene.assert_nothing_is_kept();
}

#[test]
fn after_a_failed_attempt_an_instance_of_another_topology_gets_the_request() {
    let mut scene = Scene::new(Conditions::over(Link::OneSided), ["tp2pp2", "tp4"]);
    let hold = scene.hold_after_first(Step::Piece);
    let request = scene.request(1);
    scene.run(&request);
    scene.generation.ranks.iter().for_each(|&rank| scene.world.crash(rank));
    scene.release(hold);
    scene.generation = scene.world.start(&scene.case.context);
    let retry = scene.receive(&request.next_attempt());
    scene.pause();
    scene.assert_complete(retry);
    scene.assert_nothing_is_kept();
}

#[test]
fn full_aux_slots_refuse_a_session_until_one_ends() {
    let mut conditions = Conditions::over(Link::Mapped);
    conditions.limits.aux_slots = 2;
    let mut scene = Scene::new(conditions, ["tp1", "tp1"]);
    let [first, _] = [1, 2].map(|id| scene.send(&scene.request(id))[0]);
    let refusal = scene.world.send(scene.sender, &scene.request(3)).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Exhausted && refusal.to_string().contains("all 2 aux slots"));
    assert_eq!(scene.world.pages_in_use(scene.sender), 4);
    let rx = scene.receive(&scene.request(1))[0];
    scene.pause();
    let (third_tx, third_rx) = scene.run(&scene.request(3));
    scene.assert_complete([first, rx, third_tx, third_rx]);
}

#[test]
fn the_aux_is_replayed_to_a_rank_that_comes_late() {
    let mut scene = Scene::new(Conditions::over(Link::Staged), ["pp2", "tp2"]);
    let request = scene.request(1);
    let sent = scene.send(&request);
    for rank in scene.generation.ranks.clone() {
        assert!(sent.iter().all(|&tx| scene.is_pending(tx)));
        let rx = scene.world.receive(rank, &request).unwrap();
        scene.world.run_for(20 * SECOND);
        scene.assert_complete([rx]);
    }
    scene.assert_complete(sent);
}

#[test]
fn groups_that_do_not_have_the_request_keep_nothing() {
    let mut scene = Scene::new(Conditions::over(Link::Mapped), ["tp2dp3", "tp2"]);
    let mut request = scene.request(1);
    request.params = request.params.generation_first();
    request.params.ctx_dp_rank = None;
    let received = scene.receive(&request);
    scene.pause();
    assert!(scene.context.ranks.iter().all(|&rank| scene.world.node(rank).census().unoffered == 1));
    request.params.ctx_dp_rank = Some(1);
    let sent = scene.send(&request);
    scene.pause();
    scene.assert_complete([sent, received].concat());
    scene.assert_nothing_is_kept();
}

#[test]
fn a_pause_of_both_ends_is_not_silence_but_a_pause_of_one_is() {
    let mut scene = Scene::one_to_one(Link::Staged);
    let hold = scene.hold(Step::Piece);
    let (tx, rx) = scene.run(&scene.request(1));
    scene.world.pause_all(100 * SECOND);
    scene.pause();
    scene.release(hold);
    scene.assert_complete([tx, rx]);

    let waiting = scene.receive(&scene.request(2))[0];
    scene.world.stall(scene.sender);
    scene.world.run_for(11 * SECOND);
    scene.assert_failed(waiting, ErrorKind::PeerLost, &["silent"]);
}

#[test]
fn a_request_ends_with_its_sixty_fourth_failed_attempt() {
    let mut scene = Scene::one_to_one(Link::Staged);
    let mut request = scene.request(1);
    let tx = scene.send(&request)[0];
    for _ in 0..64 {
        assert!(!scene.is_released(tx));
        let claim = scene.world.claim(scene.receiver, &request).unwrap();
        scene.world.abort(claim, &error!(Timeout, "the router gave up"));
        scene.pause();
        request = request.next_attempt();
    }
    assert!(scene.is_released(tx));
}
