//! Spreads bytes over rails, each of which joins one NIC of the sender to one of the receiver.

use disagg_core::planner::Run;
use disagg_transport::onesided::stripe;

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

/// Cuts `runs` into at most one part for each of `rails`.
pub fn spread(runs: &[Run], rails: usize) -> Vec<Vec<Run>> {
    stripe(runs, rails, LEAST_SHARE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_load_the_nics_of_each_end_equally_where_the_limit_allows() {
        for (ours, theirs, rails) in [(1, 1, 1), (4, 4, 4), (1, 4, 4), (2, 3, 6), (4, 3, 12), (7, 8, 8)] {
            assert_eq!([rail_count(ours, theirs), rail_count(theirs, ours)], [rails; 2]);
        }
    }
}
