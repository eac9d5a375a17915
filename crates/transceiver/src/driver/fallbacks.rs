//! Keeps a slow path from being taken silently, and from flooding the log.

use std::collections::HashSet;

use parking_lot::Mutex;

/// Reasons may quote a peer. Beyond this many they are only counted.
const MAX_REASONS: usize = 256;

#[derive(Default)]
pub(crate) struct Fallbacks(Mutex<(u64, HashSet<String>)>);

impl Fallbacks {
    pub fn note(&self, peer: &str, reason: &str) {
        let (count, logged) = &mut *self.0.lock();
        *count += 1;
        if logged.len() < MAX_REASONS && logged.insert(reason.into()) {
            tracing::warn!("the link to {peer} is a fallback: {reason}");
        }
    }

    pub fn count(&self) -> u64 {
        self.0.lock().0
    }
}
