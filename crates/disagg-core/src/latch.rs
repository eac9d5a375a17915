//! A flag that is set once, and that can be waited for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use event_listener::Event;

/// A flag that is set once. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Latch(Arc<Shared>);

/// The latch by which a session asks the copies that it started to stop early.
///
/// Work that ignores it is still waited for before any page is released. Work that waits for a trigger must heed it,
/// since the trigger may never fire.
pub type Halt = Latch;

#[derive(Debug, Default)]
struct Shared {
    is_set: AtomicBool,
    waiters: Event,
}

impl Latch {
    /// Sets it for good, and wakes those who wait.
    pub fn set(&self) {
        if !self.0.is_set.swap(true, Ordering::AcqRel) {
            self.0.waiters.notify(usize::MAX);
        }
    }

    /// Whether it has been set.
    pub fn is_set(&self) -> bool {
        self.0.is_set.load(Ordering::Acquire)
    }

    /// Resolves once it has been set.
    pub async fn wait(&self) {
        // Listening comes before the check, so that a `set` between the two is not missed.
        let listener = self.0.waiters.listen();
        if !self.is_set() {
            listener.await;
        }
    }
}
