//! The poller's sleep and wake, in every order that loom can find.

#[path = "../src/poller/sleep.rs"]
mod sleep;

use loom::sync::atomic::{self, AtomicU64, Ordering};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

/// One source of work, such as a mailbox, with the descriptor that wakes its reader.
#[derive(Default)]
struct Model {
    written: AtomicU64,
    /// Whoever reads holds this.
    read: Mutex<u64>,
    sleeps: AtomicU64,
    doorbell: Mutex<Doorbell>,
    changed: Condvar,
}

#[derive(Default)]
struct Doorbell {
    rings: bool,
    poller_is_blocked: bool,
    is_over: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    NoLastLook,
    ABusySourceCountsAsIdle,
    AHelperTakesTheWakeUp,
}

impl Model {
    fn write(&self) {
        self.written.fetch_add(1, Ordering::Release);
        if sleep::must_wake(&self.sleeps) {
            self.doorbell.lock().unwrap().rings = true;
            self.changed.notify_all();
        }
    }

    /// Whether there was anything to read; `None` if another thread is reading.
    fn read(&self) -> Option<bool> {
        let mut read = self.read.try_lock().ok()?;
        let written = self.written.load(Ordering::Acquire);
        Some(std::mem::replace(&mut *read, written) != written)
    }

    fn block(&self) {
        let mut doorbell = self.doorbell.lock().unwrap();
        doorbell.poller_is_blocked = true;
        self.changed.notify_all();
        while !doorbell.rings && !doorbell.is_over {
            doorbell = self.changed.wait(doorbell).unwrap();
        }
        doorbell.poller_is_blocked = false;
        doorbell.rings = false;
    }

    fn run_poller(&self, mistake: Mistake) {
        let finds_work = || match mistake {
            Mistake::NoLastLook => false,
            Mistake::ABusySourceCountsAsIdle => self.read().unwrap_or(false),
            _ => self.read().unwrap_or(true),
        };
        while !self.doorbell.lock().unwrap().is_over {
            self.read();
            sleep::unless_work(|sleeps| sleep::set_flag(&self.sleeps, sleeps), finds_work, || self.block());
            thread::yield_now();
        }
    }

    /// Waits until the poller sleeps with nothing to wake it, and gives how much it had read by then.
    fn read_at_rest(&self) -> u64 {
        let mut doorbell = self.doorbell.lock().unwrap();
        while doorbell.rings || !doorbell.poller_is_blocked {
            doorbell = self.changed.wait(doorbell).unwrap();
        }
        let read = *self.read.lock().unwrap();
        doorbell.is_over = true;
        self.changed.notify_all();
        read
    }
}

/// Whether in some order the poller sleeps on work that nobody has read.
fn loses_work(mistake: Mistake) -> bool {
    const MESSAGES: u64 = 2;
    let is_lost = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let verdict = is_lost.clone();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let model = Arc::new(Model::default());
        let polled = model.clone();
        let poller = thread::spawn(move || polled.run_poller(mistake));
        let helped = model.clone();
        let helper = thread::spawn(move || {
            helped.read();
            if mistake == Mistake::AHelperTakesTheWakeUp {
                helped.doorbell.lock().unwrap().rings = false;
            }
        });
        (0..MESSAGES).for_each(|_| model.write());
        helper.join().unwrap();
        is_lost.fetch_or(model.read_at_rest() != MESSAGES, Ordering::Relaxed);
        poller.join().unwrap();
    });
    verdict.load(Ordering::Relaxed)
}

#[test]
fn no_work_is_slept_on() {
    assert!(!loses_work(Mistake::None));
}

#[test]
fn each_rule_of_the_protocol_is_needed() {
    assert!(loses_work(Mistake::NoLastLook));
    assert!(loses_work(Mistake::ABusySourceCountsAsIdle));
    assert!(loses_work(Mistake::AHelperTakesTheWakeUp));
}
