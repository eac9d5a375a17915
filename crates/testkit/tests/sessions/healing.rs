//! A link breaks between two live ranks, and their request goes on over the next.

use disagg_core::ErrorKind;
use disagg_core::planner::Area;
use disagg_core::session::Awaited;
use disagg_core::staging::RingShape;
use disagg_testkit::simulator::{Conditions, Link, Step};

use crate::scene::{BYTES_PER_TOKEN, PROMPT, SECOND, Scene};

#[test]
fn a_request_outlives_two_failed_writes_on_any_link() {
    for link in Link::ALL {
        let mut scene = Scene::one_to_one(link);
        scene.world.fail_writes(scene.sender, 2);
        let (tx, rx) = scene.run(&scene.request(1));
        scene.assert_complete([tx, rx]);
        assert_eq!(scene.world.traffic().connections, 3);
        scene.assert_nothing_is_kept();
    }
}

#[test]
fn either_end_may_notice_the_break_of_a_link_whose_request_waits_for_prefill() {
    for (link, sender_notices) in Link::ALL.into_iter().flat_map(|link| [(link, true), (link, false)]) {
        let mut scene = Scene::one_to_one(link);
        let request = scene.request(1);
        let tx = scene.world.offer(scene.sender, &request).unwrap();
        let rx = scene.receive(&request)[0];
        scene.pause();
        if sender_notices {
            scene.world.break_link(scene.sender, scene.receiver);
        } else {
            scene.world.break_link(scene.receiver, scene.sender);
        }
        // Longer than any deadline, since prefill has none.
        scene.world.run_for(60 * SECOND);
        scene.world.prefill(tx, &Area::ALL);
        scene.world.finish(tx);
        scene.pause();
        scene.assert_complete([tx, rx]);
        scene.assert_nothing_is_kept();
    }
}

#[test]
fn a_slice_that_has_arrived_is_not_sent_again() {
    for link in Link::ALL {
        let mut conditions = Conditions::over(link);
        conditions.ring = RingShape::new(1, 1, 1024);
        let mut scene = Scene::new(conditions, ["tp1", "tp1"]);
        let request = scene.request(1);
        let tx = scene.world.offer(scene.sender, &request).unwrap();
        let rx = scene.receive(&request)[0];
        let layer = |layer| Area { tokens: 0..PROMPT, layers: layer..layer + 1 };
        scene.world.prefill(tx, &layer(0));
        scene.pause();
        scene.world.break_link(scene.receiver, scene.sender);
        scene.pause();
        scene.world.prefill(tx, &layer(1));
        scene.world.finish(tx);
        scene.pause();
        scene.assert_complete([tx, rx]);
        assert_eq!(scene.world.traffic().bytes, u64::from(PROMPT) * BYTES_PER_TOKEN);
    }
}

#[test]
fn pages_are_not_granted_again_before_the_fence_and_a_fence_that_never_comes_fails_the_request() {
    for fence_comes in [true, false] {
        let mut scene = Scene::one_to_one(Link::OneSided);
        let fence = scene.hold(Step::Fence);
        scene.world.fail_writes(scene.sender, 1);
        let (tx, rx) = scene.run(&scene.request(1));
        assert_eq!(scene.awaited(scene.receiver), [Awaited::Fence]);
        assert_eq!(scene.awaited(scene.sender), [Awaited::Grant]);
        if !fence_comes {
            scene.world.run_for(6 * SECOND);
            scene.assert_failed(rx, ErrorKind::Timeout, &["not fenced"]);
            assert!(!scene.is_released(rx));
        }
        scene.release(fence);
        assert!(scene.is_released(rx));
        if fence_comes {
            scene.assert_complete([tx, rx]);
        }
    }
}

#[test]
fn a_sender_whose_receiver_dies_between_two_links_gives_up_in_time() {
    let mut scene = Scene::one_to_one(Link::Staged);
    let request = scene.request(1);
    let tx = scene.world.offer(scene.sender, &request).unwrap();
    scene.receive(&request);
    scene.pause();
    let _handshakes = scene.hold(Step::Handshake);
    scene.world.break_link(scene.sender, scene.receiver);
    scene.pause();
    scene.world.crash(scene.receiver);
    assert_eq!(scene.awaited(scene.sender), [Awaited::Connection]);
    scene.world.run_for(6 * SECOND);
    scene.assert_failed(tx, ErrorKind::PeerLost, &["no new link was made", "the link has broken"]);
}
