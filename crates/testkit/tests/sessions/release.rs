//! Pages return once nothing can reach them, and no sooner.

use disagg_core::session::SessionState;
use disagg_core::{ErrorKind, error};
use disagg_testkit::simulator::{Conditions, Link, Step};

use crate::scene::{MOMENT, SECOND, Scene};

#[test]
fn a_cancel_is_reported_at_once_but_its_pages_wait_for_the_last_write() {
    for (link, write) in
        [(Link::Mapped, Step::Piece), (Link::OneSided, Step::Piece), (Link::Staged, Step::Scatter)]
    {
        let mut scene = Scene::one_to_one(link);
        let hold = scene.hold_after_first(write);
        let (_, rx) = scene.run(&scene.request(1));
        scene.world.cancel(rx);
        assert_eq!(scene.world.status(rx).state, SessionState::Cancelled);
        scene.world.run_for(100 * SECOND);
        assert!(!scene.is_released(rx), "{link:?}");
        assert_eq!(scene.world.node(scene.receiver).census().quarantined_pages, 2);

        scene.release(hold);
        scene.assert_nothing_is_kept();
        let (tx, rx) = scene.run(&scene.request(2));
        scene.assert_complete([tx, rx]);
    }
}

#[test]
fn shutdown_refuses_new_offers_and_keeps_the_pages_that_are_being_read() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let hold = scene.hold(Step::Piece);
    let (tx, rx) = scene.run(&scene.request(1));
    scene.world.shut_down(scene.sender);
    let refusal = scene.world.offer(scene.sender, &scene.request(2)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Shutdown);
    scene.world.run_for(100 * SECOND);
    for session in [tx, rx] {
        scene.assert_failed(session, ErrorKind::Shutdown, &[]);
        assert!(!scene.is_released(session));
    }
    scene.release(hold);
    scene.assert_nothing_is_kept();
}

#[test]
fn a_cancel_on_either_side_at_any_step_leaves_nothing_behind() {
    for link in Link::ALL {
        for sides in [[true, false], [false, true], [true, true]] {
            for steps in 0.. {
                let mut conditions = Conditions::over(link);
                conditions.repeats = 100;
                let mut scene = Scene::new(conditions, ["tp2", "pp2"]);
                let request = scene.request(1);
                let sessions = [scene.send(&request), scene.receive(&request)];
                let is_under_way = (0..steps).all(|_| scene.world.run_one(MOMENT));
                for (sessions, _) in sessions.iter().zip(sides).filter(|(_, cancels)| *cancels) {
                    sessions.iter().for_each(|&session| scene.world.cancel(session));
                }
                scene.pause();
                assert!(
                    sessions.concat().into_iter().all(|session| scene.is_released(session)),
                    "step {steps}"
                );
                scene.world.settle();
                if !is_under_way {
                    scene.assert_complete(sessions.concat());
                    break;
                }
            }
        }
    }
}

#[test]
fn pages_behind_a_stalled_mapped_sender_return_when_it_resumes_or_exits() {
    for resumes in [true, false] {
        let mut scene = Scene::one_to_one(Link::Mapped);
        let hold = scene.hold_after_first(Step::Piece);
        let (_, rx) = scene.run(&scene.request(1));
        scene.world.stall(scene.sender);
        scene.release(hold);
        scene.world.run_for(1000 * SECOND);
        scene.assert_failed(rx, ErrorKind::PeerLost, &["context rank 0", "silent"]);
        assert!(!scene.is_released(rx));
        if resumes {
            scene.world.resume(scene.sender)
        } else {
            scene.world.crash(scene.sender)
        }
        scene.pause();
        assert!(scene.is_released(rx));
        scene.world.settle();
    }
}

#[test]
fn a_link_with_a_fence_gives_the_pages_back_while_its_sender_is_still_stalled() {
    for link in [Link::OneSided, Link::Staged] {
        let mut scene = Scene::one_to_one(link);
        let hold = scene.hold_after_first(Step::Piece);
        let (_, rx) = scene.run(&scene.request(1));
        scene.world.stall(scene.sender);
        scene.release(hold);
        scene.world.run_for(11 * SECOND);
        assert!(scene.is_released(rx));
        scene.world.resume(scene.sender);
        scene.world.settle();
    }
}

#[test]
fn a_grant_that_crosses_the_failure_of_its_claim_is_never_served() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let request = scene.request(1);
    let rx = scene.world.claim(scene.receiver, &request).unwrap();
    let failure = scene.hold(Step::Message("failed"));
    scene.world.run_for(31 * SECOND);
    let grant = scene.hold(Step::Message("grant"));
    scene.world.grant(rx).unwrap();
    scene.release(failure);
    assert!(scene.is_released(rx));

    scene.send(&request);
    scene.release(grant);
    assert_eq!(scene.world.traffic().bytes, 0);
    let retry = scene.receive(&request.next_attempt());
    scene.pause();
    scene.assert_complete(retry);
    scene.assert_nothing_is_kept();
}

#[test]
fn a_grant_that_crosses_the_refusal_of_its_claim_is_never_served() {
    let mut conditions = Conditions::over(Link::Mapped);
    conditions.limits.aux_slots = 1;
    let mut scene = Scene::new(conditions, ["tp1", "tp1"]);
    let other = scene.world.start(&scene.case.generation);
    scene.world.claim(other.ranks[0], &scene.request(1)).unwrap();
    scene.pause();
    let refusal = scene.hold(Step::Message("failed"));
    let grant = scene.hold(Step::Message("grant"));
    let rx = scene.world.claim(scene.receiver, &scene.request(2)).unwrap();
    scene.pause();
    scene.world.grant(rx).unwrap();
    scene.release(refusal);
    scene.assert_failed(rx, ErrorKind::Exhausted, &["aux_slots"]);

    scene.send(&scene.request(2));
    scene.release(grant);
    assert_eq!(scene.world.traffic().bytes, 0);
    scene.world.settle();
}

#[test]
fn a_decline_releases_the_source_at_once() {
    let mut scene = Scene::new(Conditions::over(Link::Mapped), ["tp2", "tp1"]);
    let request = scene.request(1);
    let sent = scene.send(&request);
    scene.world.decline(scene.receiver, &request).unwrap();
    scene.pause();
    sent.into_iter().for_each(|tx| scene.assert_failed(tx, ErrorKind::Cancelled, &["declined"]));
    scene.assert_nothing_is_kept();
}

#[test]
fn a_decline_after_a_failed_attempt_releases_the_source_at_once() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let request = scene.request(1);
    let tx = scene.send(&request)[0];
    let rx = scene.world.claim(scene.receiver, &request).unwrap();
    scene.world.abort(rx, &error!(Exhausted, "no pages"));
    scene.pause();
    assert!(!scene.is_released(tx));
    scene.world.decline(scene.receiver, &request).unwrap();
    scene.pause();
    scene.assert_nothing_is_kept();
}

#[test]
fn a_cancel_that_crosses_a_timeout_releases_the_source_with_its_last_read() {
    let mut scene = Scene::one_to_one(Link::Mapped);
    let write = scene.hold(Step::Piece);
    let failure = scene.hold(Step::Message("failed"));
    let (_, rx) = scene.run(&scene.request(1));
    scene.world.run_for(6 * SECOND);
    scene.world.cancel(rx);
    scene.release(failure);
    scene.release(write);
    scene.assert_nothing_is_kept();
}
