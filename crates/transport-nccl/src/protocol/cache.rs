//! Bounds a rank's communicators, by giving up the idle ones that were used longest ago.
//!
//! Nobody waits for room, so two full caches cannot wait for each other. The price is that communicators in use
//! may exceed the bound, until they fall idle.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::Latch;
use parking_lot::Mutex;

/// A shorter pause may be a gap in one request, and making a communicator again took 0.1 s.
pub(super) const IDLE_AFTER: Duration = Duration::from_millis(500);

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
pub(super) struct Seat {
    cache: Arc<Cache>,
    evicted: Arc<Latch>,
}

impl Cache {
    pub fn new(bound: usize) -> Arc<Self> {
        Arc::new(Self { bound, entries: Mutex::default() })
    }

    pub(super) fn admit(self: &Arc<Self>) -> Seat {
        let evicted = Arc::new(Latch::default());
        let mut entries = self.entries.lock();
        entries.push(Entry { evicted: evicted.clone(), idle: false });
        self.trim(&mut entries);
        Seat { cache: self.clone(), evicted }
    }

    fn trim(&self, entries: &mut Vec<Entry>) {
        let excess = entries.len().saturating_sub(self.bound);
        entries.extract_if(.., |entry| entry.idle).take(excess).for_each(|entry| entry.evicted.set());
    }
}

impl Seat {
    /// Resolves when the communicator should go. It counts as unused for as long as this is pending.
    pub async fn eviction(&self) {
        struct Idle<'a>(&'a Seat);
        impl Drop for Idle<'_> {
            fn drop(&mut self) {
                self.0.mark(false);
            }
        }
        tokio::time::sleep(IDLE_AFTER).await;
        let _idle = Idle(self);
        self.mark(true);
        self.evicted.wait().await;
    }

    /// Makes it go when it is next idle.
    pub fn give_up(&self) {
        self.cache.entries.lock().retain(|entry| !Arc::ptr_eq(&entry.evicted, &self.evicted));
        self.evicted.set();
    }

    fn mark(&self, idle: bool) {
        let mut entries = self.cache.entries.lock();
        if let Some(index) = entries.iter().position(|entry| Arc::ptr_eq(&entry.evicted, &self.evicted)) {
            let entry = Entry { idle, ..entries.remove(index) };
            entries.push(entry);
            self.cache.trim(&mut entries);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.give_up();
    }
}
