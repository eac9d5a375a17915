//! Counts how the sessions of random schedules ended, so that a test can tell that each outcome occurs.

use std::ops::AddAssign;

/// How the sessions of some schedules ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Sessions that succeeded.
    pub completed: u64,
    /// Receiving sessions among them that were not the first attempt.
    pub retried: u64,
    /// Sessions that failed.
    pub failed: u64,
    /// Those of them that a checksum failed.
    pub corrupt: u64,
    /// Sessions that were cancelled.
    pub cancelled: u64,
    /// Pages that stayed in quarantine for as long as a rank was stalled.
    pub quarantined_pages: u64,
    /// Calls that were refused for a page that another session used.
    pub refused_pages: u64,
    /// Sessions that succeeded although another prompt had had their id.
    pub reused_ids: u64,
    /// Claims that went on from the bytes of a broken link.
    pub resumed_claims: u64,
    /// Copies that were issued ahead of their signals.
    pub armed_copies: u64,
    /// Sending sessions that served several receivers.
    pub shared: u64,
    /// Receiving sessions that got a prefix of a history.
    pub prefixes: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.completed += other.completed;
        self.retried += other.retried;
        self.failed += other.failed;
        self.corrupt += other.corrupt;
        self.cancelled += other.cancelled;
        self.quarantined_pages += other.quarantined_pages;
        self.refused_pages += other.refused_pages;
        self.reused_ids += other.reused_ids;
        self.shared += other.shared;
        self.prefixes += other.prefixes;
        self.armed_copies += other.armed_copies;
        self.resumed_claims += other.resumed_claims;
    }
}
