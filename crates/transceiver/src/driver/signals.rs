//! The thread that polls events and progress words, so that only ready work is ever queued on a device.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use disagg_core::request::{Grant, KvSlice, Signal};
use disagg_core::session::{SessionId, Wait};
use disagg_core::{Halt, Result};
use parking_lot::{Condvar, Mutex};

use super::Driver;

const NAP: Duration = Duration::from_micros(50);

type Watched = (Wait, Arc<dyn Signal>, Halt);

#[derive(Default)]
pub(super) struct Signals {
    /// Those that the thread has not taken over yet, and whether it must stop.
    fresh: Mutex<(Vec<Watched>, bool)>,
    wake: Condvar,
}

impl Signals {
    pub fn watch(&self, wait: Wait, signal: Arc<dyn Signal>, halt: Halt) {
        self.fresh.lock().0.push((wait, signal, halt));
        self.wake.notify_one();
    }

    pub fn close(&self) {
        self.fresh.lock().1 = true;
        self.wake.notify_one();
    }

    fn take(&self, block: bool) -> Option<Vec<Watched>> {
        let mut fresh = self.fresh.lock();
        self.wake.wait_while(&mut fresh, |(watched, closed)| block && watched.is_empty() && !*closed);
        (!fresh.1).then(|| std::mem::take(&mut fresh.0))
    }
}

impl Driver {
    /// Puts a slice that says nothing of its time after the work that the cache's device has queued.
    pub fn time_slice(&self, slice: KvSlice) -> Result<KvSlice> {
        if slice.needs_signal()
            && let Some(signal) = self.queued_work("slice")?
        {
            return Ok(slice.after(signal));
        }
        Ok(slice)
    }

    /// The same for a grant.
    pub fn time_grant(&self, grant: Grant) -> Result<Grant> {
        if grant.needs_signal()
            && let Some(signal) = self.queued_work("grant")?
        {
            return Ok(grant.after(signal));
        }
        Ok(grant)
    }

    fn queued_work(&self, subject: &str) -> Result<Option<Arc<dyn Signal>>> {
        self.resources.engine.device().queued_work().map_err(|error| {
            error.context(format_args!(
                "give the {subject} an event as `after`, or mark it `ready` if no queued kernel uses its pages"
            ))
        })
    }
}

/// On a thread of the runtime, so that a shutdown waits for it to let go of the driver.
pub(super) fn start(driver: Arc<Driver>) {
    tokio::task::spawn_blocking(move || poll(&driver));
}

fn poll(driver: &Arc<Driver>) {
    // A session's slices go in order, so only the first of each is asked.
    let mut sessions = BTreeMap::<SessionId, VecDeque<Watched>>::new();
    let mut fired = Vec::new();
    while let Some(fresh) = driver.signals.take(sessions.is_empty()) {
        for watched in fresh {
            let (Wait::Slice(session, _) | Wait::Grant(session)) = watched.0;
            sessions.entry(session).or_default().push_back(watched);
        }
        sessions.retain(|_, queue| {
            while let Some((wait, signal, halt)) = queue.front() {
                match signal.fired() {
                    _ if halt.is_set() => return false,
                    Ok(false) => return true,
                    result => fired.push((*wait, result.map(drop))),
                }
                queue.pop_front();
            }
            false
        });
        if !fired.is_empty() {
            driver.busy.extend();
            driver.step(|node| fired.drain(..).for_each(|(wait, result)| node.on_signal(wait, result)));
        } else if driver.busy.is_on() {
            std::thread::yield_now();
        } else {
            std::thread::sleep(NAP);
        }
    }
}
