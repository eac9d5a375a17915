//! Spreads bytes over rails, each of which joins one NIC of the sender to one of the receiver.

use disagg_core::planner::{Address, Run};

/// The most rails of one link.
pub const MAX_RAILS: usize = 16;
/// A rail's part is at least this large, since each part costs a report from the receiver. Over `tcp`, chunks
/// of 2 MiB move at 12.9 GB/s whole, and at 10.1 GB/s in halves.
const LEAST_SHARE: u64 = 2 << 20;

/// How many rails join two ends with so many NICs. Rail `i` uses NIC `i` modulo their number, so a common
/// multiple loads all NICs of an end equally.
pub fn rail_count(ours: usize, theirs: usize) -> usize {
    let is_even = |rails: &usize| rails.is_multiple_of(ours) && rails.is_multiple_of(theirs);
    (1..=MAX_RAILS).find(is_even).unwrap_or(ours.max(theirs).min(MAX_RAILS))
}

/// What is left of `run` after its first `len` bytes.
pub fn rest(run: Run, len: u64) -> Run {
    let skip = |address: Address| Address { offset: address.offset + len, ..address };
    Run { from: skip(run.from), to: skip(run.to), len: run.len - len }
}

/// Cuts `runs` into at most `rails` parts of about equal size. No part, and no run of one, is empty.
pub fn stripe(runs: &[Run], rails: usize) -> Vec<Vec<Run>> {
    let total: u64 = runs.iter().map(|run| run.len).sum();
    let share = total.div_ceil((total / LEAST_SHARE).clamp(1, rails as u64));
    let (mut parts, mut room) = (Vec::<Vec<Run>>::new(), 0);
    for mut run in runs.iter().copied() {
        while run.len > 0 {
            let len = run.len.min(if room == 0 { share } else { room });
            match parts.last_mut().filter(|_| room > 0) {
                Some(part) => part.push(Run { len, ..run }),
                None => {
                    parts.push(vec![Run { len, ..run }]);
                    room = share;
                }
            }
            (run, room) = (rest(run, len), room - len);
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_cover_every_byte_once_and_are_equally_large() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (rails, longest) = (random.usize(1..=MAX_RAILS), 1 << random.u32(0..26));
            let run = |region| {
                let [from, to] = [(); 2].map(|()| Address { region, offset: random.u64(..1 << 40) });
                Run { from, to, len: random.u64(0..=longest) }
            };
            let runs = Vec::from_iter((0..rails * 7 % 23).map(run));
            let parts = stripe(&runs, rails);

            let mut pieces = parts.iter().flatten();
            for mut run in runs.iter().copied() {
                while run.len > 0 {
                    let piece = pieces.next().expect("a byte is left out");
                    assert!(
                        (piece.from, piece.to) == (run.from, run.to) && (1..=run.len).contains(&piece.len)
                    );
                    run = rest(run, piece.len);
                }
            }
            assert_eq!(pieces.next(), None);

            let sizes = Vec::from_iter(parts.iter().map(|part| part.iter().map(|run| run.len).sum::<u64>()));
            let total: u64 = sizes.iter().sum();
            assert_eq!(parts.len() as u64, (total / LEAST_SHARE).clamp(total.min(1), rails as u64));
            assert!(sizes.iter().all(|size| sizes[0] - size < rails as u64), "{sizes:?}");
        }
    }

    #[test]
    fn rails_load_the_nics_of_each_end_equally_where_the_limit_allows() {
        for (ours, theirs, rails) in [(1, 1, 1), (4, 4, 4), (1, 4, 4), (2, 3, 6), (4, 3, 12), (7, 8, 8)] {
            assert_eq!([rail_count(ours, theirs), rail_count(theirs, ours)], [rails; 2]);
        }
    }
}
