//! Rails, registrations and idleness, mostly on the shim's cards.

use std::time::Duration;

use disagg_core::ErrorKind;
use disagg_core::staging::RingShape;
use disagg_transport::{Direct, Relay, Transport};
use rustix::time::{ClockId, clock_gettime};

use crate::ends::{RING, check_write, connect, run, runtime, setup, until, wait};
use crate::{Shim, provider};

const MIB: u64 = 1 << 20;

#[test]
fn a_write_loads_all_cards_equally_though_the_ends_have_unequal_numbers() {
    let Some((two, three)) = Shim::build(&["CARDS=2"]).zip(Shim::build(&["CARDS=3"])) else { return };
    for (sender, receiver, expected) in [(&two, &three, [6, 6, 0]), (&three, &two, [4, 4, 4])] {
        let setups = [(); 2].map(|()| setup(13 * MIB, RING));
        wait(&runtime(), async {
            let (outlet, _inlet) = connect([&sender.efa(), &receiver.efa()], &setups).await.unwrap();
            assert!(outlet.profile().lanes.ends_with("(6 rails)"));
            check_write(&*outlet, &setups, run(5, 77, 12 * MIB)).await;
        });
        assert_eq!(sender.counts(c"bytes_by_card").map(|bytes| bytes as u64 / MIB), expected);
        assert_eq!(sender.count(c"violations") + receiver.count(c"violations"), 0);
    }
}

#[test]
fn tcp_has_a_rail_for_each_stream() {
    let Some(efa) = provider("tcp") else { return };
    let setups = [(); 2].map(|()| setup(9 * MIB, RingShape::new(3, RING.depth, RING.slot_bytes)));
    wait(&runtime(), async {
        let (outlet, _inlet) = connect([&efa; 2], &setups).await.unwrap();
        assert!(outlet.profile().lanes.ends_with("(3 rails)"));
        check_write(&*outlet, &setups, run(1, 2, 8 * MIB + 1)).await;
    });
}

#[test]
fn a_write_crosses_the_registrations_of_a_very_large_pool() {
    let Some(shim) = Shim::build(&["CARDS=1"]) else { return };
    let efa = shim.efa();
    let setups = [(); 2].map(|()| setup(1025 * MIB, RING));
    wait(&runtime(), async {
        let (outlet, _inlet) = connect([&efa; 2], &setups).await.unwrap();
        check_write(&*outlet, &setups, run(1024 * MIB - 1000, 1024 * MIB - 70_000, 200_000)).await;
    });
}

#[test]
fn links_share_a_cards_registration_of_the_pools_wherever_the_provider_allows() {
    // Each of three links has two ends on two cards, with a ring of its own.
    for (macros, pools) in [
        (["MAJOR=2", "VERSION=2", "BINDS=0"], 2 + 2),
        (["MAJOR=2", "VERSION=1", "BINDS=0"], 2 + 6),
        (["MAJOR=2", "VERSION=2", "BINDS=1"], 12),
    ] {
        let Some(shim) = Shim::build(&[&macros[..], &["CARDS=2"]].concat()) else { return };
        let efa = shim.efa();
        let setups = [(); 2].map(|()| setup(5 * MIB, RING));
        wait(&runtime(), async {
            let mut links = Vec::new();
            for _ in 0..3 {
                links.push(connect([&efa; 2], &setups).await.unwrap());
            }
            assert_eq!(shim.count(c"ever_registered"), pools + 12, "{macros:?}");
            while let Some((outlet, _inlet)) = links.pop() {
                check_write(&*outlet, &setups, run(0, 1, 4 * MIB)).await;
            }
            drop(efa);
            until(|| shim.count(c"registered") == 0).await;
        });
        assert_eq!(shim.count(c"violations"), 0);
    }
}

#[test]
fn pools_are_registered_at_the_start_and_outlast_their_links() {
    let Some(shim) = Shim::build(&["MAJOR=2", "VERSION=2", "CARDS=4"]) else { return };
    let efas = [shim.efa(), shim.efa()];
    let setups = [(); 2].map(|()| setup(5 * MIB, RING));
    for (efa, setup) in efas.iter().zip(&setups) {
        efa.prepare(setup).unwrap();
    }
    assert_eq!(shim.count(c"ever_registered"), 8);
    wait(&runtime(), async {
        for _ in 0..8 {
            drop(connect(efas.each_ref(), &setups).await.unwrap());
            until(|| shim.count(c"registered") == 8).await;
        }
    });
    // Only the rings came on top, one for each end on each card.
    assert_eq!(shim.count(c"ever_registered"), 8 + 8 * 8);
}

#[test]
fn a_later_turn_passes_over_a_dead_card_and_a_narrow_link_takes_one_card() {
    let Some(shim) = Shim::build(&["MAJOR=2", "VERSION=2", "CARDS=2", "ISOLATED"]) else { return };
    let efa = shim.efa();
    let mut setups = [(); 2].map(|()| setup(5 * MIB, RING));
    wait(&runtime(), async {
        assert!(connect([&efa; 2], &setups).await.is_err());
        setups.iter_mut().for_each(|setup| setup.card_turn = 1);
        let (outlet, _inlet) = connect([&efa; 2], &setups).await.unwrap();
        assert!(outlet.profile().is_on_spare_card && outlet.profile().lanes == "efa on card1-rdm");
        check_write(&*outlet, &setups, run(0, 1, 4 * MIB)).await;
        drop((outlet, _inlet));
        // Only each end's pool on the two best cards stays.
        until(|| shim.count(c"registered") == 4).await;
    });
    let Some(shim) = Shim::build(&["CARDS=4"]) else { return };
    let mut setups = [(); 2].map(|()| setup(5 * MIB, RING));
    setups.iter_mut().for_each(|setup| setup.is_narrow = true);
    wait(&runtime(), async {
        let (outlet, _inlet) = connect([&shim.efa(); 2], &setups).await.unwrap();
        check_write(&*outlet, &setups, run(0, 1, 4 * MIB)).await;
    });
    assert_eq!(shim.counts::<4>(c"bytes_by_card").iter().filter(|&&bytes| bytes > 0).count(), 1);
}

#[test]
fn pools_that_one_end_cannot_register_are_staged_and_both_ends_say_why() {
    let Some((able, unable)) = Shim::build(&["CARDS=1"]).zip(Shim::build(&["CARDS=1", "PINS=4096"])) else {
        return;
    };
    let efas = [able.efa(), unable.efa()];
    let setups = [(); 2].map(|()| setup(MIB, RING));
    for efas in [[&efas[0], &efas[1]], [&efas[1], &efas[0]]] {
        let runtime = runtime();
        let (outlet, inlet) = wait(&runtime, connect(efas, &setups)).unwrap();
        for profile in [outlet.profile(), inlet.profile()] {
            assert_eq!(profile.direct, Direct::Never);
            assert!(profile.fallback.as_ref().unwrap().contains("registering 1048576 bytes"));
        }
    }
}

#[test]
fn a_write_outside_the_peers_pools_ends_the_link() {
    let Some(efa) = provider("tcp") else { return };
    wait(&runtime(), async {
        let (outlet, _inlet) = connect([&efa; 2], &[setup(MIB, RING), setup(100, RING)]).await.unwrap();
        for run in [run(0, 50, 51), run(0, 0, 1)] {
            assert_eq!(outlet.write(&[run]).await.unwrap_err().kind(), ErrorKind::Protocol);
        }
    });
}

#[test]
fn a_card_that_cannot_reach_its_peer_fails_the_link_with_its_reason() {
    let Some(shim) = Shim::build(&["CARDS=1", "ISOLATED"]) else { return };
    let efa = shim.efa();
    let setups = [(); 2].map(|()| setup(MIB, RING));
    let (here, there) = Relay::pair();
    let ends = async { tokio::join!(efa.outlet(&setups[0], here), efa.inlet(&setups[1], there)) };
    let (outlet, inlet) = wait(&runtime(), ends);
    assert!(inlet.is_err());
    let error = outlet.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    assert!(error.to_string().contains("provider error 15"), "{error}");
    assert_eq!(shim.count(c"violations"), 0);
}

#[test]
fn a_close_that_fails_is_not_tried_again() {
    let Some(shim) = Shim::build(&["CARDS=1", "STUCK"]) else { return };
    let efa = shim.efa();
    let setups = [(); 2].map(|()| setup(MIB, RING));
    wait(&runtime(), async {
        drop(connect([&efa; 2], &setups).await.unwrap());
        drop(efa);
        // An endpoint, a ring and a pool at each end.
        until(|| shim.count(c"failed_closes") == 6).await;
    });
    assert_eq!(shim.count(c"violations"), 0);
}

#[test]
fn an_idle_link_uses_under_a_hundredth_of_a_core_and_then_carries_on() {
    let Some((tcp, shim)) = provider("tcp").zip(Shim::build(&["CARDS=4"])) else { return };
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    for efa in [tcp, shim.efa()] {
        let setups = [(); 2].map(|()| setup(9 * MIB, RingShape::new(4, RING.depth, RING.slot_bytes)));
        // Both ends run on this thread.
        wait(&runtime(), async {
            let (outlet, _inlet) = connect([&efa; 2], &setups).await.unwrap();
            check_write(&*outlet, &setups, run(0, 1, 8 * MIB)).await;
            let before = used();
            let idle = Duration::from_millis(1500);
            tokio::time::sleep(idle).await;
            let used = used() - before;
            assert!(used < idle / 100, "{} used {used:?}", outlet.profile().lanes);
            check_write(&*outlet, &setups, run(0, 1, 8 * MIB)).await;
        });
    }
}
