//! How a session tells the copies that it started to stop early.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use event_listener::Event;

/// A flag that is set once. Clones share it.
///
/// It only saves time: work that ignores it is still waited for before any page is released.
#[derive(Clone, Debug, Default)]
pub struct Halt(Arc<(AtomicBool, Event)>);

impl Halt {
    /// Asks the work to stop.
    pub fn set(&self) {
        if !self.0.0.swap(true, Ordering::AcqRel) {
            self.0.1.notify(usize::MAX);
        }
    }

    /// Whether it should.
    pub fn is_set(&self) -> bool {
        self.0.0.load(Ordering::Acquire)
    }

    /// Resolves once it should.
    pub async fn wait(&self) {
        let listener = self.0.1.listen();
        if !self.is_set() {
            listener.await;
        }
    }
}
