//! When threads poll instead of sleeping: for a while after any news of an open request.
//!
//! Waking a thread in a virtual machine takes 50 to 100 µs, and a request would wake three in a row.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

pub(crate) struct Busy {
    spin: Duration,
    epoch: Instant,
    /// In nanoseconds after the epoch.
    until: AtomicU64,
    begun: Notify,
}

impl Busy {
    pub fn new(spin: Duration) -> Self {
        Self { spin, epoch: Instant::now(), until: AtomicU64::new(0), begun: Notify::new() }
    }

    pub fn extend(&self) {
        if !self.spin.is_zero() {
            let now = self.now();
            if self.until.swap(now + self.spin.as_nanos() as u64, Ordering::Relaxed) <= now {
                self.begun.notify_waiters();
            }
        }
    }

    pub fn end(&self) {
        self.until.store(0, Ordering::Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.now() < self.until.load(Ordering::Relaxed)
    }

    /// Polls `done` for as long as we are busy. The caller sleeps afterwards, if it must.
    pub fn spin_until(&self, mut done: impl FnMut() -> bool) {
        while self.is_on() && !done() {
            std::thread::yield_now();
        }
    }

    /// Resolves once we are busy.
    pub async fn begins(&self) {
        let begun = self.begun.notified();
        if !self.is_on() {
            begun.await;
        }
    }

    /// A task that keeps yielding makes its runtime poll the sockets instead of sleeping on them.
    pub async fn keep_runtime_polling(&self, also: impl Fn()) {
        loop {
            self.begins().await;
            while self.is_on() {
                also();
                tokio::task::yield_now().await;
            }
        }
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }
}
