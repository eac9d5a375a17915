//! Bounds a rank's communicators, by giving up the idle ones that were used longest ago.
//!
//! Nobody waits for room, so two full caches cannot wait for each other. The price is that communicators in use
//! may exceed the bound, until they fall idle.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::Latch;
use parking_lot::Mutex;

/// How long a communicator must be unused to count as idle.
/// A shorter pause may be a gap in one request, and making a communicator again took 0.1 s.
pub(super) const IDLE_AFTER: Duration = Duration::from_millis(500);
/// After this long, idle communicators go until `RESTING_BOUND` are left. Each takes about 55 MiB of host memory.
pub(super) const RESTING_AFTER: Duration = Duration::from_secs(20);
pub(super) const RESTING_BOUND: usize = 8;

#[derive(Debug)]
pub struct Cache {
    bound: usize,
    /// The communicators that stay. The idle ones are in the order in which they became so.
    entries: Mutex<Vec<Entry>>,
}

#[derive(Debug)]
struct Entry {
    evicted: Arc<Latch>,
    idle: bool,
}

/// One communicator's place in the cache.
pub(super) struct CacheHandle {
    cache: Arc<Cache>,
    evicted: Arc<Latch>,
}

impl Cache {
    pub fn new(bound: usize) -> Arc<Self> {
        Arc::new(Self { bound, entries: Mutex::default() })
    }

    pub(super) fn admit(self: &Arc<Self>) -> CacheHandle {
        let evicted = Arc::new(Latch::default());
        let mut entries = self.entries.lock();
        entries.push(Entry { evicted: evicted.clone(), idle: false });
        self.trim(&mut entries);
        CacheHandle { cache: self.clone(), evicted }
    }

    fn trim(&self, entries: &mut Vec<Entry>) {
        let excess = entries.len().saturating_sub(self.bound);
        for entry in entries.extract_if(.., |entry| entry.idle).take(excess) {
            entry.evicted.set();
        }
    }
}

impl CacheHandle {
    /// Resolves when the communicator should go. It counts as unused for as long as this is pending.
    pub async fn eviction(&self) {
        struct Idle<'a>(&'a CacheHandle);
        impl Drop for Idle<'_> {
            fn drop(&mut self) {
                self.0.mark(false);
            }
        }
        tokio::time::sleep(IDLE_AFTER).await;
        let _idle = Idle(self);
        self.mark(true);
        while tokio::time::timeout(RESTING_AFTER, self.evicted.wait()).await.is_err() {
            let mut entries = self.cache.entries.lock();
            if entries.len() > RESTING_BOUND {
                entries.retain(|entry| !Arc::ptr_eq(&entry.evicted, &self.evicted));
                self.evicted.set();
            }
        }
    }

    /// Makes it go when it is next idle.
    pub fn give_up(&self) {
        self.cache.entries.lock().retain(|entry| !Arc::ptr_eq(&entry.evicted, &self.evicted));
        self.evicted.set();
    }

    fn mark(&self, idle: bool) {
        let mut entries = self.cache.entries.lock();
        if let Some(index) = entries.iter().position(|entry| Arc::ptr_eq(&entry.evicted, &self.evicted)) {
            // Moving it to the back keeps the idle entries in order.
            let entry = Entry { idle, ..entries.remove(index) };
            entries.push(entry);
            self.cache.trim(&mut entries);
        }
    }
}

impl Drop for CacheHandle {
    fn drop(&mut self) {
        self.give_up();
    }
}
