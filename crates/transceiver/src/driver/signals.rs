//! Asks after events and progress words for the poller, and tells the sessions of those that have fired.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use disagg_core::request::Signal;
use disagg_core::session::{SessionId, Wait};
use disagg_core::{Halt, Latch};
use disagg_memory::{Polled, Source, Turn};
use parking_lot::Mutex;

use super::Driver;

struct Awaited {
    wait: Wait,
    signal: Arc<dyn Signal>,
    halt: Halt,
}

pub(super) struct Signals {
    driver: Weak<Driver>,
    /// Those that the poller has not seen yet. They have a lock of their own, since asking a signal can take long.
    fresh: Mutex<Vec<Awaited>>,
    /// A session's slices go in order, so only the first of each is asked.
    by_session: Mutex<BTreeMap<SessionId, VecDeque<Awaited>>>,
    closed: Latch,
}

impl Signals {
    pub fn new(driver: Weak<Driver>) -> Self {
        Self { driver, fresh: Mutex::default(), by_session: Mutex::default(), closed: Latch::default() }
    }

    /// The poller must be woken afterwards.
    pub fn add(&self, wait: Wait, signal: Arc<dyn Signal>, halt: Halt) {
        self.fresh.lock().push(Awaited { wait, signal, halt });
    }

    pub fn close(&self) {
        self.closed.set();
    }
}

impl Source for Signals {
    fn poll(&self, _: Turn) -> Polled {
        let mut sessions = self.by_session.lock();
        let fresh = std::mem::take(&mut *self.fresh.lock());
        if self.closed.is_set() {
            sessions.clear();
            return Polled::Ended;
        }
        for awaited in fresh {
            let (Wait::Slice(session, _) | Wait::Grant(session)) = awaited.wait;
            sessions.entry(session).or_default().push_back(awaited);
        }
        let mut fired = Vec::new();
        sessions.retain(|_, queue| {
            while let Some(first) = queue.front() {
                match first.signal.fired() {
                    _ if first.halt.is_set() => return false,
                    Ok(false) => return true,
                    result => fired.extend(queue.pop_front().map(|awaited| (awaited, result.map(drop)))),
                }
            }
            false
        });
        if fired.is_empty() {
            return if sessions.is_empty() { Polled::Idle } else { Polled::Waiting };
        }
        // The signals are dropped only afterwards, since destroying an event would delay its copy.
        if let Some(driver) = self.driver.upgrade() {
            driver.step(|node| {
                for (awaited, result) in &fired {
                    node.on_signal(awaited.wait, result.clone());
                }
            });
        }
        Polled::Worked
    }
}
