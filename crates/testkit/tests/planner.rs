//! Routing, plans and the walk, against the oracle, on random cases.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use disagg_core::planner::{Address, Area, Run, Side, walk};
use disagg_core::topology::RankId;
use disagg_testkit::cases::{self, Instance};
use disagg_testkit::oracle::{self, MARKER, STALE};

fn runs(from: Side, to: Side, range: Range<u64>) -> Vec<Run> {
    let mut runs = Vec::new();
    let _ = walk(from, to, range, |run| {
        runs.push(run);
        ControlFlow::Continue(())
    });
    runs
}

fn bytes(start: Address, len: u64) -> Range<usize> {
    start.offset as usize..(start.offset + len) as usize
}

fn blank(side: &Instance, byte: u8) -> Vec<Vec<Vec<u8>>> {
    side.ranks.iter().map(|rank| oracle::blank(rank, byte)).collect()
}

/// Prefill runs only just ahead of each slice, so a byte that leaves too early is caught too.
#[test]
fn every_wanted_byte_is_written_exactly_once_and_no_other() {
    cases::for_each(1500, |case| {
        let mut senders = blank(&case.context, STALE);
        let mut receivers = blank(&case.generation, MARKER);
        let mut written = 0;
        for slice in case.moves().chunk_by(|a, b| (a.transfer, &a.area) == (b.transfer, &b.area)) {
            for (&rank, request) in &case.transfers[slice[0].transfer].context {
                oracle::fill(case.context.rank(rank), request, &slice[0].area, &mut senders[rank.0 as usize]);
            }
            for step in slice {
                assert!(step.source.pairs_with(&step.destination));
                for run in
                    runs(Side::Pages(&step.source), Side::Pages(&step.destination), 0..step.source.len())
                {
                    let from = &senders[step.sender.0 as usize][run.from.region][bytes(run.from, run.len)];
                    let to = &mut receivers[step.receiver.0 as usize][run.to.region][bytes(run.to, run.len)];
                    assert!(to.iter().all(|byte| *byte == MARKER), "{run:?} was written before");
                    to.copy_from_slice(from);
                    written += to.len();
                }
            }
        }
        for (rank, images) in (0..).map(RankId).zip(&receivers) {
            case.check(rank, images).unwrap();
        }
        let requests = case.transfers.iter().flat_map(|transfer| &transfer.generation);
        let rows =
            requests.flat_map(|(&rank, request)| oracle::granted_rows(case.generation.rank(rank), request));
        assert_eq!(written, rows.filter(|row| row.wanted).map(|row| row.bytes.len()).sum::<usize>());
    });
}

#[test]
fn a_plans_bytes_add_up_over_slices_and_equal_the_length_of_its_views() {
    cases::for_each(1000, |case| {
        let plans: Vec<_> = case.transfers.iter().map(|transfer| case.plans(transfer)).collect();
        for step in case.moves() {
            let plan = &plans[step.transfer][&(step.sender, step.receiver)];
            let bytes = plan.bytes(case.transfers[step.transfer].wanted, &step.area);
            assert_eq!([step.source.len(), step.destination.len()], [bytes; 2]);
            assert_eq!(step.source.is_empty(), bytes == 0);
        }
        for (transfer, plans) in case.transfers.iter().zip(&plans) {
            for plan in plans.values() {
                let parts: u64 = transfer.slices.iter().map(|area| plan.bytes(transfer.wanted, area)).sum();
                assert_eq!(parts, plan.bytes(transfer.wanted, &Area::ALL));
            }
        }
    });
}

#[test]
fn nominal_bytes_are_those_of_the_blocks_with_a_wanted_token() {
    cases::for_each(1000, |case| {
        for transfer in &case.transfers {
            let plans = case.plans(transfer);
            for (&rank, request) in &transfer.generation {
                let rows = oracle::granted_rows(case.generation.rank(rank), request);
                let its_own = plans.iter().filter(|((_, receiver), _)| *receiver == rank);
                let planned: u64 = its_own.map(|(_, plan)| plan.nominal_traffic(transfer.wanted).0).sum();
                assert_eq!(planned, rows.iter().map(|row| row.bytes.len() as u64).sum::<u64>());
            }
        }
    });
}

#[test]
fn a_views_reach_covers_all_its_runs_and_lies_inside_its_regions() {
    cases::for_each(300, |case| {
        for step in case.moves() {
            let sender = (&step.source, case.context.rank(step.sender));
            let receiver = (&step.destination, case.generation.rank(step.receiver));
            for (view, rank) in [sender, receiver] {
                for run in runs(Side::Pages(view), Side::Packed, 0..view.len()) {
                    assert!(run.from.offset + run.len <= view.reach()[run.from.region]);
                }
                assert!(view.reach().len() <= rank.region_bytes().len());
                assert!(view.reach().iter().zip(rank.region_bytes()).all(|(reach, size)| reach <= size));
            }
        }
    });
}

#[test]
fn every_rank_of_both_groups_is_in_some_pair() {
    cases::for_each(300, |case| {
        for transfer in &case.transfers {
            let (senders, receivers): (BTreeSet<_>, BTreeSet<_>) = case.plans(transfer).into_keys().unzip();
            assert!(senders.iter().eq(transfer.context.keys()));
            assert!(receivers.iter().eq(transfer.generation.keys()));
        }
    });
}
