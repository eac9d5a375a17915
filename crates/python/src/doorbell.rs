//! Wakes an asyncio loop when something that it awaits may have happened, without taking the GIL.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::future::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::convert::Result;
use crate::unforked::Unforked;
use crate::waiting::Pending;

/// Tells an event loop, through one descriptor, which of its waits have news.
#[pyclass(module = "disagg", name = "_Doorbell", frozen)]
pub struct Doorbell {
    bell: Unforked<Arc<Bell>>,
    /// A future wakes its waker only for as long as it lives.
    watched: Mutex<HashMap<u64, Pending>>,
}

struct Bell {
    /// An eventfd, which the loop polls.
    file: OwnedFd,
    /// The keys that have been woken since the loop last asked.
    rung: Mutex<Vec<u64>>,
}

/// The waker of one wait.
struct Ringer {
    bell: Arc<Bell>,
    key: u64,
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.bell.rung.lock().push(self.key);
        let _ = rustix::io::write(&self.bell.file, &1_u64.to_ne_bytes());
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let file = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = Arc::new(Bell { file, rung: Mutex::default() });
        Ok(Self { bell: Unforked::new(bell), watched: Mutex::default() })
    }

    fn fileno(&self) -> Result<i32> {
        Ok(self.bell.get()?.file.as_raw_fd())
    }

    /// Whether `pending` has happened. If not, the bell rings with `key` when it may have.
    fn watch(&self, pending: &Pending, key: u64) -> Result<bool> {
        let mut future = pending.0.get()?.clone();
        let waker = Waker::from(Arc::new(Ringer { bell: self.bell.get()?.clone(), key }));
        let has_happened = future.poll_unpin(&mut Context::from_waker(&waker)).is_ready();
        // What is replaced is dropped only after the lock has been released.
        let _earlier = self.watched.lock().insert(key, Pending(Unforked::new(future)));
        Ok(has_happened)
    }

    fn forget(&self, key: u64) {
        let _watched = self.watched.lock().remove(&key);
    }

    /// The keys that it has rung with since the last call.
    fn answer(&self) -> Result<Vec<u64>> {
        let bell = self.bell.get()?;
        let _ = rustix::io::read(&bell.file, &mut [0; 8]);
        Ok(std::mem::take(&mut bell.rung.lock()))
    }
}
