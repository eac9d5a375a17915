//! Checks that bytes arrive, by the right path and in few operations.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::ErrorKind;
use disagg_core::planner::Area;
use disagg_core::session::Delivery;
use disagg_core::staging::RingShape;
use disagg_core::wire::Chunk;
use disagg_transport::{Carriage, Direct};

use super::rig::{Rig, SMALL_RING, Workload, parts};
use crate::cases::{self, Case, Move};
use crate::oracle::{self, MARKER};

const ONE_SLOT: RingShape = RingShape::new(1, 1, 4096);

/// One generation rank of each case receives from all its senders, which take turns in the sender's pools.
pub(super) fn random_cases_pass_through_tiny_rings(rig: &Rig) {
    let rings = [RingShape::new(1, 1, 64), RingShape::new(3, 2, 97), RingShape::new(2, 3, 1000)];
    let links = rings.map(|ring| rig.links(ring));
    cases::for_each_seed(if rig.device.is_gpu() { 18 } else { 60 }, |seed| {
        let case = Case::random(seed);
        let moves = case.moves();
        let receiver = moves[seed as usize % moves.len()].receiver;
        let mut senders = BTreeMap::<_, Vec<&Move>>::new();
        for step in moves.iter().filter(|step| step.receiver == receiver) {
            senders.entry(step.sender).or_default().push(step);
        }
        let pools = parts(&rig.destination, case.generation.rank(receiver).region_bytes());
        for link in &links[seed as usize % links.len()] {
            for pool in &pools {
                pool.fill(MARKER).expect("filling a region");
            }
            for (&sender, moves) in &senders {
                oracle::write(&case.prefilled(sender), &rig.source);
                link.carry(moves.iter().copied());
            }
            case.check(receiver, &oracle::read(&pools)).unwrap();
        }
    });
}

pub(super) fn operations_follow_bytes_and_not_fragments(rig: &Rig) {
    let slot_bytes = 256 << 10;
    for link in rig.links(RingShape::new(2, 2, slot_bytes)) {
        for (workload, run) in rig.long_and_short.iter().zip([32 << 10, 64]) {
            let step = &workload.moves[0];
            let before = link.operations.passed();
            rig.load(workload);
            let delivery = link.carry([step])[0];
            rig.check(workload, [0]);
            let operations = (link.operations.passed() - before) as u64;
            let len = step.source.len();
            let expected = match link.direct {
                Direct::Mapped => (Delivery::Direct, 0),
                Direct::Writes { from } if from <= run => (Delivery::Direct, 1),
                // Neighbouring pages make some runs longer, so near the threshold either path will do.
                Direct::Writes { from } if from < 2 * run => continue,
                _ => (Delivery::Staged, len.div_ceil(slot_bytes)),
            };
            assert_eq!((delivery, operations), expected, "{len} bytes in runs of {run}");
        }
    }
}

pub(super) fn any_number_of_chunks_finishes_without_later_traffic(rig: &Rig) {
    let counts = [1, 15, 16, 17, 33];
    let workload = Workload::rows(SMALL_RING.slot_bytes as u32, &counts);
    let empty = Move { source: Arc::default(), destination: Arc::default(), ..workload.moves[0].clone() };
    for link in rig.links(SMALL_RING) {
        rig.load(&workload);
        for (step, count) in [&empty].into_iter().chain(&workload.moves).zip([0].into_iter().chain(counts)) {
            let before = link.read(|record| record.notices.len());
            let staged = link.carry([step]) == [Delivery::Staged];
            let chunks = link.read(|record| record.notices.len()) - before;
            assert_eq!(chunks, if staged { count as usize } else { 0 });
        }
        rig.check(&workload, 0..counts.len());
    }
}

pub(super) fn many_writes_run_at_once(rig: &Rig) {
    let prompts = Vec::from_iter((0..200).map(|index| 1 + index % 7));
    for link in rig.links(SMALL_RING) {
        for workload in [Workload::rows(3000, &prompts), Workload::rows(50, &prompts)] {
            rig.load(&workload);
            link.carry(&workload.moves);
            rig.check(&workload, 0..prompts.len());
        }
    }
}

/// With so few slots the order of the chunks does not depend on timing. The large write fills the ring, and then the two
/// take turns.
pub(super) fn a_large_write_does_not_starve_a_small_one(rig: &Rig) {
    let link = rig.connect(ONE_SLOT, false);
    let workload = Workload::rows(ONE_SLOT.slot_bytes as u32, &[10, 1]);
    rig.load(&workload);
    link.notices.hold_after(0);
    let [large, small] = [0, 1].map(|index| link.start(&workload.moves[index]));
    link.notices.hold_after(2 * link.ring().slots() as usize + 1);
    link.arrival_of(&small);
    assert!(!link.read(|record| record.slices[large.index].has_arrived()));
    link.notices.open();
    link.arrival_of(&large);
    rig.check(&workload, [0, 1]);
}

pub(super) fn bad_notices_and_credits_are_errors(rig: &Rig) {
    let workload = Workload::rows(100, &[1]);
    for link in rig.links(SMALL_RING) {
        rig.load(&workload);
        let write = link.start(&workload.moves[0]);
        link.arrival_of(&write);
        link.expect("the credits", |record| record.is_drained());
        rig.blank();
        let notice = |slot, len| {
            let chunk = Chunk::new(write.transfer, Area::ALL, 0..len, slot);
            link.receiver().on_chunk(chunk).map_err(|error| error.kind())
        };
        let slots = link.ring().slots();
        let size = link.ring().slot_bytes;
        for (slot, len) in [(slots, 1), (u32::MAX, 1), (0, 0), (0, size + 1), (0, u64::MAX)] {
            assert_eq!(notice(slot, len), Err(ErrorKind::Protocol), "{len} bytes in slot {slot}");
        }
        if !matches!(link.staging, Some((_, Carriage::InPlace { .. }))) {
            let chunk = Chunk { is_compressed: true, ..Chunk::new(write.transfer, Area::ALL, 0..size, 0) };
            assert_eq!(
                link.receiver().on_chunk(chunk).map_err(|error| error.kind()),
                Err(ErrorKind::Protocol)
            );
        }
        for slot in [0, slots, u32::MAX] {
            let credit = link.sender().on_credit(slot).map_err(|error| error.kind());
            assert_eq!(credit, Err(ErrorKind::Protocol), "a credit for slot {slot}");
        }
        rig.check(&workload, []);
        link.carry(&workload.moves);
        rig.check(&workload, [0]);

        // A receiver that has stopped reading frees no slot, so the second notice finds it taken.
        if link.staging.is_some() {
            rig.within(Duration::ZERO, link.receiver().fence());
            assert_eq!([notice(0, 1), notice(0, 1)], [Ok(()), Err(ErrorKind::Protocol)]);
        }
    }
}
