//! Bytes that are spoilt on their way.

use disagg_core::ErrorKind;
use disagg_core::session::Awaited;
use disagg_core::wire::{Message, ToSender};
use disagg_testkit::simulator::{Conditions, Link, Step};

use crate::scene::Scene;

fn scene(link: Link, topologies: [&str; 2]) -> Scene {
    let mut conditions = Conditions::over(link);
    conditions.checksums = true;
    Scene::new(conditions, topologies)
}

#[test]
fn a_flipped_bit_fails_the_attempt_and_the_next_succeeds() {
    for link in Link::ALL {
        let mut scene = scene(link, ["tp1", "tp1"]);
        scene.world.spoil_next_write(scene.sender, |bytes| bytes[7] ^= 4);
        let (tx, rx) = scene.run(&scene.request(1));
        [tx, rx].into_iter().for_each(|session| {
            scene.assert_failed(session, ErrorKind::Corrupt, &["of layer", "context rank 0"])
        });
        let retry = scene.receive(&scene.request(1).next_attempt());
        scene.pause();
        scene.assert_complete(retry);
        assert_eq!(scene.world.status(tx).delivered, Some(1));
        scene.assert_nothing_is_kept();
    }
}

#[test]
fn swapped_blocks_are_named_by_layer_and_block() {
    let mut scene = scene(Link::Mapped, ["pp2", "tp1"]);
    let mut grants = 0;
    // Only the second stage is told the wrong order.
    let second_stage = scene.context.ranks[1];
    scene.run(&scene.request(1));
    scene.world.tamper(move |_, message| {
        if let Message::ToSender(_, ToSender::Claim(claim)) = message {
            grants += 1;
            let grant = claim.grant.as_mut().filter(|_| grants == 2);
            grant
                .into_iter()
                .for_each(|grant| grant.blocks = [vec![grant.blocks[0][1], grant.blocks[0][0]]].into());
        }
        1
    });
    let (_, rx) = scene.run(&scene.request(2));
    scene.assert_failed(rx, ErrorKind::Corrupt, &["block 0 of layer 1", "context rank 1"]);
    assert_eq!(scene.world.node(second_stage).census().sending, 1, "it is kept for a retry");
}

#[test]
fn a_request_waits_for_its_check_and_a_cancel_keeps_the_pages_that_are_being_summed() {
    let mut scene = scene(Link::Staged, ["tp1", "tp1"]);
    let receiver = scene.receiver;
    let hold = scene.world.hold(move |label| label.step == Step::Checksum && label.rank == Some(receiver));
    let (_, rx) = scene.run(&scene.request(1));
    assert_eq!(scene.awaited(receiver), [Awaited::Checksum]);
    scene.world.cancel(rx);
    scene.pause();
    assert_eq!(scene.awaited(receiver), [Awaited::Copies]);
    scene.release(hold);
    scene.assert_nothing_is_kept();
}
