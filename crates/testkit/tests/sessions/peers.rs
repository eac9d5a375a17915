//! A peer that is unlike us, fails or misbehaves costs only its own requests.

use disagg_core::ErrorKind;
use disagg_core::model::{Buffer, DType, Model};
use disagg_core::wire::{Claim, Message, ToSender};
use disagg_testkit::simulator::{Conditions, Link, Step};

use crate::scene::{PROMPT, Scene, case, model};

#[test]
fn an_unlike_model_is_refused_on_both_sides_before_any_byte_moves() {
    let fp16 = Model::attention(2, 4, 8, DType::Fp16).unwrap();
    let drafting = model().with_buffers(Buffer::attention(2, 4, 8, DType::Bf16)).unwrap();
    for (theirs, words) in [(fp16, &["element type", "bf16", "fp16"][..]), (drafting, &["layer 2"])] {
        let case = case([&model(), &theirs], ["tp1"; 2], 16, &[PROMPT]);
        let mut scene = Scene::of(Conditions::over(Link::Mapped), case);
        let (tx, rx) = scene.run(&scene.request(1));
        scene.assert_failed(tx, ErrorKind::Mismatch, words);
        scene.assert_failed(rx, ErrorKind::Mismatch, words);
        assert_eq!(scene.world.traffic().bytes, 0);
        scene.world.settle();
    }
}

#[test]
fn a_receiver_that_restarts_on_its_address_loses_only_what_was_under_way() {
    for link in Link::ALL {
        let mut scene = Scene::one_to_one(link);
        let other = scene.world.start(&scene.case.generation);
        let hold = scene.hold_after_first(Step::Piece);
        let (lost, _) = scene.run(&scene.request(1));
        let beside = [
            scene.send(&scene.request(2))[0],
            scene.world.receive(other.ranks[0], &scene.request(2)).unwrap(),
        ];
        scene.generation = scene.world.restart(&scene.generation);
        let (tx, rx) = scene.run(&scene.request(3));
        scene.release(hold);
        scene.assert_failed(lost, ErrorKind::PeerLost, &["generation rank 0"]);
        scene.assert_complete([tx, rx].into_iter().chain(beside));
        scene.world.settle();
    }
}

#[test]
fn a_sender_that_restarts_on_its_address_is_found_again() {
    for link in Link::ALL {
        let mut scene = Scene::new(Conditions::over(link), ["tp2", "tp1"]);
        let hold = scene.hold_after_first(Step::Piece);
        let (_, lost) = scene.run(&scene.request(1));
        scene.context = scene.world.restart(&scene.context);
        scene.release(hold);
        scene.assert_failed(lost, ErrorKind::PeerLost, &["context rank"]);
        let (tx, rx) = scene.run(&scene.request(2));
        scene.assert_complete([tx, rx]);
        assert_eq!(scene.is_released(lost), link != Link::Unfenced);
        scene.world.evict_the_silent(scene.receiver);
        scene.assert_nothing_is_kept();
    }
}

#[test]
fn the_transfer_after_three_send_errors_or_a_lost_connection_succeeds() {
    for link in Link::ALL {
        let mut scene = Scene::one_to_one(link);
        scene.world.fail_writes(scene.sender, 3);
        let (tx, rx) = scene.run(&scene.request(1));
        scene.assert_failed(tx, ErrorKind::Device, &["the link failed a write"]);
        scene.assert_failed(rx, ErrorKind::Device, &["the link failed a write"]);
        let retry = scene.receive(&scene.request(1).next_attempt());
        scene.pause();
        scene.assert_complete(retry);

        scene.world.sever(scene.sender, scene.receiver, &[scene.sender, scene.receiver]);
        scene.pause();
        let (tx, rx) = scene.run(&scene.request(2));
        scene.assert_complete([tx, rx]);
        scene.assert_nothing_is_kept();
    }
}

/// Request 1 is spoilt on its way, while request 2 runs from the same sender to another instance.
fn assert_closes_only_its_connection(kind: ErrorKind, cause: &str, spoil: fn(&mut Message)) {
    let mut scene = Scene::one_to_one(Link::Staged);
    let other = scene.world.start(&scene.case.generation).ranks[0];
    scene.world.tamper(move |_, message| {
        spoil(message);
        1
    });
    let beside = [scene.send(&scene.request(2))[0], scene.world.receive(other, &scene.request(2)).unwrap()];
    let (_, rx) = scene.run(&scene.request(1));
    assert!(!scene.world.are_connected(scene.sender, scene.receiver));
    assert!(scene.world.are_connected(scene.sender, other));
    scene.assert_failed(rx, kind, &[cause]);
    scene.assert_complete(beside);
    scene.world.settle();
}

#[test]
fn a_grant_outside_the_pool_closes_only_its_connection() {
    assert_closes_only_its_connection(ErrorKind::PeerLost, "no block 9", |message| {
        if let Message::ToSender(transfer, ToSender::Claim(Claim { grant: Some(grant), .. })) = message
            && transfer.request.0 == 1
        {
            grant.blocks = [vec![Some(0), Some(9)]].into();
        }
    });
}

#[test]
fn a_chunk_outside_the_grant_closes_only_its_connection() {
    assert_closes_only_its_connection(ErrorKind::Protocol, "bytes at", |message| {
        if let Message::Chunk(chunk) = message
            && chunk.transfer.request.0 == 1
            && chunk.offset > 0
        {
            chunk.offset += 1;
        }
    });
}

#[test]
fn connections_and_messages_follow_the_pairs_that_share_data_not_the_ranks_squared() {
    let model = Model::attention(8, 64, 2, DType::Bf16).unwrap();
    for (topologies, pairs) in
        [(["tp64", "tp64"], 64), (["tp32pp2", "tp64"], 128), (["tp8pp8", "tp16pp4"], 128)]
    {
        let mut scene =
            Scene::of(Conditions::over(Link::Mapped), case([&model; 2], topologies, 16, &[PROMPT]));
        // Each receiver may need one more connection, for the aux from the last stage.
        let most = pairs + if topologies[1].contains("pp") { 64 } else { 0 };
        for id in 1..=2 {
            let request = scene.request(id);
            let sessions = [scene.send(&request), scene.receive(&request)].concat();
            scene.pause();
            scene.assert_complete(sessions);
            let traffic = scene.world.traffic();
            assert!((pairs..=most).contains(&traffic.connections), "{topologies:?}: {traffic:?}");
            assert!(traffic.messages <= 5 * most * id as usize, "{topologies:?}: {traffic:?}");
        }
    }
}
