//! A slice that leaves in pieces, and reports once none of them reads its pages any more.

use std::ops::Range;
use std::sync::Arc;

use disagg_core::session::{Delivery, Write};
use disagg_core::{Latch, Result};
use parking_lot::Mutex;

use super::paths::bytes_in;

pub(super) type Done = Box<dyn FnOnce(Result<Delivery>) + Send>;

/// Whoever may still read the slice's pages holds one of these. The last to let go reports, and so must hold no lock.
pub(super) struct Slice {
    pub write: Write,
    /// What it reports if every byte has left.
    pub delivery: Delivery,
    /// The bytes that have not left, or what went wrong.
    unread: Mutex<Result<u64>>,
    done: Mutex<Option<Done>>,
    ended: Latch,
}

impl Slice {
    /// It stands for those `ranges` of the packed order.
    pub fn new(write: Write, ranges: &[Range<u64>], delivery: Delivery, done: Done) -> Arc<Self> {
        let unread = Mutex::new(Ok(bytes_in(ranges)));
        Arc::new(Self { write, delivery, unread, done: Mutex::new(Some(done)), ended: Latch::default() })
    }

    /// Counts bytes as having left, or keeps the first error.
    pub fn note(&self, read: Result<u64>) {
        let mut unread = self.unread.lock();
        if let Ok(before) = *unread {
            *unread = read.map(|read| before - read);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.unread.lock().is_err()
    }

    /// Resolves with whether the slice was halted, or its link `closed`, before it had ended. Its pieces must then be
    /// taken out of their queue, where they could wait for ever behind a stalled peer.
    pub fn is_given_up(&self, closed: &Latch) -> impl Future<Output = bool> + use<> {
        let ended = self.ended.clone();
        let halt = self.write.halt.clone();
        let closed = closed.clone();
        async move {
            tokio::select! {
                () = ended.wait() => false,
                () = halt.wait() => true,
                () = closed.wait() => true,
            }
        }
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        self.ended.set();
        let result = match self.unread.get_mut() {
            Ok(0) => Ok(self.delivery),
            Ok(_) => Ok(Delivery::Halted),
            Err(error) => Err(error.clone()),
        };
        if let Some(done) = self.done.get_mut().take() {
            done(result);
        }
    }
}
