//! Checks that a transfer can stop at any point, and that its pages are then left alone.

use std::time::Duration;

use disagg_core::Halt;
use disagg_core::session::Delivery;
use disagg_core::staging::RingShape;
use disagg_transport::{Carriage, Direct, Payload};

use super::link::{Link, Started};
use super::rig::{Ends, Rig, Workload};
use super::wire::Record;

/// Less than either workload.
const RING: RingShape = RingShape::new(2, 2, 64 << 10);
/// A chunk of this is more than a socket buffers, so a stall catches it half sent.
const DEEP_RING: RingShape = RingShape::new(1, 1, 7 << 20);
/// How long a fence that ought to wait for the sender is given to resolve too early.
const GRACE: Duration = Duration::from_millis(30);

/// Who makes no progress when a write is stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stalled {
    Nobody,
    Sender,
    Receiver,
}

/// Starts a workload's large write, and returns in the midst of it. Direct writes are stalled in a check of their own.
fn start_stalled(rig: &Rig, link: &Link, workload: &Workload, stalled: Stalled) -> Started {
    rig.load(workload);
    let (ring, carriage) = match link.staging {
        Some(staging) if link.facts.direct.is_none() => staging,
        _ => return link.start(&workload.moves[0]),
    };
    if stalled == Stalled::Nobody {
        let before = link.read(|record| record.notices.len());
        let write = link.start(&workload.moves[0]);
        link.expect("a first chunk", |record| record.notices.len() > before);
        return write;
    }
    let gate = if stalled == Stalled::Sender { &link.operations } else { &link.notices };
    // What has not passed must be more than the ring holds, or the write would end.
    let two_may_pass = workload.moves[0].source.len() > u64::from(ring.slots() + 2) * ring.slot_bytes;
    gate.hold_after(if two_may_pass { 2 } else { 0 });
    let write = link.start(&workload.moves[0]);
    rig.wait("the link to stall", gate.holding());
    if stalled == Stalled::Sender && carriage != Carriage::OneSided {
        link.expect("a receive that waits for its send", |record| record.placing > 0);
    }
    write
}

fn resume(link: &Link) {
    link.operations.open();
    link.notices.open();
}

/// Each way to be in the midst of a write.
fn for_each_stall(rig: &Rig, mut check: impl FnMut(&Link, &Workload, Stalled)) {
    for link in rig.links(RING) {
        let stalls: &[Stalled] = if link.facts.direct.is_some() {
            &[Stalled::Nobody]
        } else {
            &[Stalled::Nobody, Stalled::Sender, Stalled::Receiver]
        };
        for workload in &rig.long_and_short {
            for &stalled in stalls {
                check(&link, workload, stalled);
            }
        }
    }
    // A link that adds slots must share the same bytes among them, so that the write still does not fit.
    let slots = rig.connect(DEEP_RING, false).ring().slots();
    let deep = RingShape::new(1, 1, DEEP_RING.slot_bytes / u64::from(slots));
    check(&rig.connect(deep, false), &rig.long_and_short[0], Stalled::Receiver);
}

/// Sends the small request to a receiver that was blanked, and finds nothing else there.
fn check_only_the_next_request_arrives(rig: &Rig, link: &Link, workload: &Workload) {
    link.carry([&workload.moves[1]]);
    rig.check(workload, [1]);
}

pub(super) fn a_write_halted_from_the_start_touches_nothing(rig: &Rig) {
    let halt = Halt::default();
    halt.set();
    for link in rig.links(RING) {
        for workload in &rig.long_and_short {
            rig.load(workload);
            assert_eq!(link.end_of(&link.start_with(&workload.moves[0], halt.clone())), Ok(Delivery::Halted));
            check_only_the_next_request_arrives(rig, &link, workload);
        }
    }
}

pub(super) fn a_halted_sender_lets_go_of_its_pages(rig: &Rig) {
    for_each_stall(rig, |link, workload, stalled| {
        let write = start_stalled(rig, link, workload, stalled);
        write.sender_halt.set();
        let delivery = link.end_of(&write).expect("a halted write");
        assert!(
            stalled == Stalled::Nobody || delivery == Delivery::Halted,
            "a stalled write ended as {delivery:?}"
        );

        // The receiver has not heard yet, and places what is on its way. That must be the request's bytes.
        rig.reuse_source();
        resume(link);
        link.expect("the chunks on their way", Record::is_drained);
        write.receiver_halt.set();
        link.expect("the receiver to let go", |record| record.placing == 0);
        assert!(rig.has_part_of(workload), "with {stalled:?} stalled, a halted write sent wrong bytes");
        rig.load(workload);
        check_only_the_next_request_arrives(rig, link, workload);
    });
}

/// A library cannot take a write back, so the sender must not say that it has stopped while one is under way.
pub(super) fn a_halted_direct_write_is_waited_for(rig: &Rig) {
    let link = rig.connect(RING, true);
    let workload = &rig.long_and_short[0];
    rig.load(workload);
    if link.direct == Direct::Mapped || link.carry([&workload.moves[0]]) != [Delivery::Direct] {
        return;
    }
    rig.load(workload);
    link.operations.hold_after(0);
    let write = link.start(&workload.moves[0]);
    rig.wait("the write to stall", link.operations.holding());
    write.sender_halt.set();
    std::thread::sleep(GRACE);
    assert_eq!(link.read(|record| record.slices[write.index].end.clone()), None, "a stalled write has ended");
    resume(&link);
    link.end_of(&write).expect("a halted write");
    assert!(rig.has_part_of(workload), "a halted write sent wrong bytes");
    rig.load(workload);
    check_only_the_next_request_arrives(rig, &link, workload);
}

pub(super) fn a_halted_receiver_lets_go_of_its_pages(rig: &Rig) {
    for_each_stall(rig, |link, workload, stalled| {
        let write = start_stalled(rig, link, workload, stalled);
        write.receiver_halt.set();
        link.expect("the receiver to let go", |record| record.placing == 0);
        // Pages that the sender can write directly are free only once it has stopped.
        // Chunks keep coming, and must be discarded.
        if link.facts.direct.is_some() {
            write.sender_halt.set();
            link.end_of(&write).expect("a halted write");
        }
        rig.blank();
        resume(link);
        link.end_of(&write).expect("a write that nobody wants");
        check_only_the_next_request_arrives(rig, link, workload);
    });
}

/// The driver drops the second end when the control connection closes.
pub(super) fn dropping_either_end_leaves_nothing_waiting(rig: &Rig) {
    let [long, short] = &rig.long_and_short;
    for (allow_direct, workload, stalled) in
        [(true, long, Stalled::Nobody), (false, long, Stalled::Receiver), (false, short, Stalled::Sender)]
    {
        for sender_first in [true, false] {
            let mut link = rig.connect(RING, allow_direct);
            let write = start_stalled(rig, &link, workload, stalled);
            if !sender_first {
                link.receiver = None;
                link.until("a dropped receiver to let go", |record| record.placing == 0);
                link.operations.open();
            }
            link.sender = None;
            let end = link.end_of(&write);
            assert!(
                stalled == Stalled::Nobody || matches!(end, Err(_) | Ok(Delivery::Halted)),
                "with the {stalled:?} stalled it ended as {end:?}"
            );
            resume(&link);
            link.until("the receiver to give up on a dropped sender", |record| record.placing == 0);
            if let Some(receiver) = &link.receiver {
                rig.wait("the fence behind a dropped sender", receiver.fence());
            }
            link.receiver = None;
            write.receiver_halt.set();
            link.until("the receiver to let go", |record| record.placing == 0);
        }
    }
}

pub(super) fn nothing_lands_after_the_fence(rig: &Rig) {
    let workload = &rig.long_and_short[0];
    for mut link in rig.links(RING) {
        rig.load(workload);
        link.operations.hold_after(0);
        let early = link.start(&workload.moves[0]);
        let receiver = link.receiver().clone();
        let mut fence = Box::pin(receiver.fence());
        // Some links cut the sender off at once. On the others, the fence waits for the sender to go.
        let cuts_off = rig.within(GRACE, &mut fence).is_some();
        let let_go = |link: &Link| {
            early.receiver_halt.set();
            link.until("the receiver to let go", |record| record.placing == 0);
            rig.blank();
        };
        if cuts_off {
            let_go(&link);
        }

        // The sender knows of no fence, and carries on.
        let late = link.start(&workload.moves[0]);
        resume(&link);
        if link.facts.direct.is_none() {
            link.until("a chunk or an error", |record| {
                !record.notices.is_empty() || !record.failures.is_empty()
            });
        } else if cuts_off {
            // Runs that are too short for this link are staged, and a failed link ends those as it is dropped.
            link.until("the end of a write or an error", |record| {
                record.slices[late.index].end.is_some() || !record.failures.is_empty()
            });
        }
        link.sender = None;
        if !cuts_off {
            rig.wait("the fence behind a dropped sender", fence);
            let_go(&link);
        }
        // Both writes must end, with or without an error.
        let _ = link.end_of(&early);
        let _ = link.end_of(&late);
        rig.check(workload, []);
    }
}

/// It may fail or wait, but success would put stale bytes into pages.
pub(super) fn a_chunk_that_was_never_sent_is_not_received(rig: &Rig) {
    let Ends { outlet, inlet, .. } = rig.ends(RING, false);
    let _runtime = rig.runtime.enter();
    outlet.close();
    drop(outlet);
    let two_sided = inlet.profile().staging.as_ref().filter(|(_, carriage)| *carriage != Carriage::OneSided);
    if let Some((ring, _)) = two_sided {
        let payload = Payload::in_slot(ring.slot(0, 64).unwrap());
        let received = rig.within(Duration::from_millis(200), inlet.receive(0, &payload));
        assert_ne!(received, Some(Ok(())), "a receive succeeded, though the sender had gone without sending");
    }
    drop(inlet);
}
