//! Numbers for immutable values, by which a copy engine knows those that it has uploaded already.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number that this process gives out once. A clone has the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Unique(u64);

impl Default for Unique {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The number differs from run to run, and says nothing of the value that has it.
impl std::fmt::Debug for Unique {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Unique")
    }
}
