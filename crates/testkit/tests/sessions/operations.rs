//! Retries across ranks, draining, idle connections, and what an operator sees.

use disagg_core::model::{DType, Model};
use disagg_core::planner::Area;
use disagg_core::session::Awaited::*;
use disagg_core::{ErrorKind, error};
use disagg_testkit::simulator::{Conditions, Link, Step, World};

use crate::scene::{PROMPT, SECOND, Scene, case};

#[test]
fn a_rank_that_has_delivered_serves_a_retry_only_if_it_was_asked_to_keep_the_request() {
    for keeps in [true, false] {
        let mut scene = Scene::new(Conditions::over(Link::Mapped), ["tp2", "tp2"]);
        let request = scene.request(1);
        let offer = if keeps { World::offer_and_keep } else { World::offer };
        let senders =
            [0, 1].map(|rank| offer(&mut scene.world, scene.context.ranks[rank], &request).unwrap());
        for tx in senders {
            scene.world.prefill(tx, &Area::ALL);
            scene.world.finish(tx);
        }
        scene.world.fail_writes(scene.context.ranks[1], 3);
        let first = scene.receive(&request);
        scene.pause();
        scene.assert_complete([first[0]]);
        scene.assert_failed(senders[1], ErrorKind::Device, &[]);
        assert_eq!(scene.is_released(senders[0]), !keeps);

        let second = scene.receive(&request.next_attempt());
        scene.pause();
        if !keeps {
            scene.assert_failed(second[0], ErrorKind::Missing, &["transferred already"]);
            continue;
        }
        scene.assert_complete(second);
        assert!(senders.iter().all(|&tx| scene.world.status(tx).delivered == Some(1)));
        scene.world.cancel(senders[0]);
        scene.assert_complete([senders[0]]);
        scene.world.run_for(36 * SECOND);
        scene.assert_nothing_is_kept();
    }
}

#[test]
fn a_kept_request_outlasts_another_ranks_timeout_even_if_its_receiver_was_done_before_the_offer() {
    let mut conditions = Conditions::over(Link::OneSided);
    conditions.limits.lease = 2 * SECOND;
    // Two of the context ranks hold duplicated heads, and so owe nothing.
    let model = Model::attention(2, 2, 8, DType::Bf16).unwrap();
    let mut scene = Scene::of(conditions, case([&model; 2], ["tp4", "tp2"], 16, &[PROMPT; 2]));
    let request = scene.request(1);
    let late = scene.generation.ranks[1];
    let stall = scene.world.hold(move |label| label.step == Step::Piece && label.peer == Some(late));
    let first = scene.receive(&request);
    scene.pause();
    for rank in scene.context.ranks.clone() {
        let tx = scene.world.offer_and_keep(rank, &request).unwrap();
        scene.world.prefill(tx, &Area::ALL);
        scene.world.finish(tx);
    }
    scene.world.run_for(5 * SECOND);
    scene.release(stall);
    scene.assert_complete([first[0]]);
    scene.assert_failed(first[1], ErrorKind::Timeout, &[]);
    let second = scene.receive(&request.next_attempt());
    scene.pause();
    scene.assert_complete(second);
}

#[test]
fn a_finish_after_the_delivery_does_not_shorten_the_wait_for_a_retry() {
    let conditions = Conditions::over(Link::Mapped);
    let limits = conditions.limits;
    let mut scene = Scene::new(conditions, ["pp2", "tp1"]);
    let request = scene.request(1);
    let first_stage = scene.world.offer_and_keep(scene.sender, &request).unwrap();
    scene.world.prefill(first_stage, &Area::ALL);
    scene.world.send(scene.context.ranks[1], &request).unwrap();
    let received = scene.receive(&request);
    scene.pause();
    scene.assert_complete(received);
    scene.world.finish(first_stage);
    scene.world.run_for(limits.lease + limits.transfer_timeout - SECOND);
    assert!(!scene.is_released(first_stage));
    scene.world.run_for(2 * SECOND);
    assert!(scene.is_released(first_stage));
}

#[test]
fn a_draining_rank_finishes_what_is_offered_or_claimed_and_refuses_the_rest() {
    let mut scene = Scene::one_to_one(Link::Staged);
    let [offered, claimed, unknown, declined] = [1, 2, 3, 4].map(|id| scene.request(id));
    let mut sessions = [scene.send(&offered), scene.receive(&claimed)].concat();
    let unwanted = scene.send(&declined)[0];
    scene.pause();
    scene.world.drain(scene.sender);
    assert_eq!(scene.world.send(scene.sender, &unknown).unwrap_err().kind(), ErrorKind::Shutdown);
    let refused = scene.receive(&unknown)[0];
    sessions.extend([scene.receive(&offered), scene.send(&claimed)].concat());

    scene.world.drain(scene.receiver);
    assert_eq!(scene.world.claim(scene.receiver, &declined).unwrap_err().kind(), ErrorKind::Shutdown);
    scene.world.decline(scene.receiver, &declined).unwrap();
    scene.pause();
    scene.assert_complete(sessions);
    scene.assert_failed(refused, ErrorKind::Shutdown, &["draining"]);
    scene.assert_failed(unwanted, ErrorKind::Cancelled, &["declined"]);
    scene.assert_nothing_is_kept();
}

#[test]
fn a_heavy_link_is_closed_long_before_the_idle_timeout_and_made_again() {
    for (link, stays) in [(Link::OneSided, true), (Link::Unfenced, false)] {
        let mut conditions = Conditions::over(link);
        conditions.limits.idle_timeout = 600 * SECOND;
        let mut scene = Scene::new(conditions, ["tp1", "tp1"]);
        scene.run(&scene.request(1));
        scene.world.run_for(15 * SECOND);
        assert!(scene.world.are_connected(scene.sender, scene.receiver));
        scene.world.run_for(10 * SECOND);
        assert_eq!(scene.world.are_connected(scene.sender, scene.receiver), stays);
        let (tx, rx) = scene.run(&scene.request(2));
        scene.assert_complete([tx, rx]);
    }
}

#[test]
fn a_connection_is_made_ahead_kept_by_an_open_request_closed_when_idle_and_made_again() {
    let mut conditions = Conditions::over(Link::Mapped);
    conditions.limits.idle_timeout = 5 * SECOND;
    let mut scene = Scene::new(conditions, ["tp1", "tp1"]);
    scene.world.connect_ahead(scene.receiver, &scene.request(1));
    scene.pause();
    assert!(scene.world.are_connected(scene.sender, scene.receiver));
    assert_eq!(scene.world.traffic().messages, 0);

    let tx = scene.send(&scene.request(1))[0];
    let rx = scene.world.claim(scene.receiver, &scene.request(1)).unwrap();
    scene.world.run_for(60 * SECOND);
    scene.world.grant(rx).unwrap();
    scene.pause();
    scene.assert_complete([tx, rx]);
    assert_eq!(scene.world.traffic().connections, 1);

    scene.world.run_for(6 * SECOND);
    assert_eq!([scene.sender, scene.receiver].map(|rank| scene.world.node(rank).pairings().count()), [0, 0]);
    let (tx, rx) = scene.run(&scene.request(2));
    scene.assert_complete([tx, rx]);
}

#[test]
fn each_step_of_a_request_says_what_it_waits_for() {
    let mut scene = Scene::one_to_one(Link::Unfenced);
    let expect = |scene: &mut Scene, sender: &[_], receiver: &[_]| {
        scene.pause();
        assert_eq!([scene.awaited(scene.sender), scene.awaited(scene.receiver)], [sender, receiver]);
    };
    let request = scene.request(1);
    let handshakes = scene.hold(Step::Handshake);
    let rx = scene.world.claim(scene.receiver, &request).unwrap();
    expect(&mut scene, &[], &[Connection]);
    scene.world.release(handshakes);
    expect(&mut scene, &[Offer], &[Grant]);
    let tx = scene.world.offer(scene.sender, &request).unwrap();
    expect(&mut scene, &[Grant], &[Grant]);
    let idle = scene.world.grant_later(rx).unwrap();
    expect(&mut scene, &[Grant], &[Consumer]);
    scene.world.fire(idle, Ok(()));
    expect(&mut scene, &[Producer], &[Sender]);
    let pieces = scene.hold(Step::Piece);
    scene.world.prefill(tx, &Area::ALL);
    scene.world.finish(tx);
    expect(&mut scene, &[Wire], &[Sender]);
    scene.world.abort(rx, &error!(Timeout, "the router gave up"));
    expect(&mut scene, &[Retry], &[Fence]);
    scene.world.cancel(tx);
    expect(&mut scene, &[Copies], &[Fence]);

    scene.world.run_for(3 * SECOND);
    let stuck = scene.world.node(scene.receiver).open_requests().next().unwrap();
    assert!(
        (3 * SECOND..4 * SECOND).contains(&stuck.waited) && stuck.peer.unwrap().starts_with("context rank 0")
    );
    scene.world.release(pieces);
    expect(&mut scene, &[], &[]);
    scene.send(&scene.request(2));
    expect(&mut scene, &[Claim], &[]);
    scene.world.run_for(30 * SECOND);
    assert_eq!(scene.world.traffic().expired_leases, 1);
}
