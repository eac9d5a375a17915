//! The calls to a link that have not returned, by which a dead link is told from a slow or a busy one.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Payload;

/// How far the oldest call to a link has come. While this stays the same, the link or one of its streams stands still.
///
/// Later calls do not count. They may only be waiting their turn, or be getting on over another stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    call: u64,
    /// Only a link that works in place shows this. For any other it is 0.
    moved_bytes: usize,
}

#[derive(Default)]
pub(super) struct Operations(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    begun: u64,
    open: BTreeMap<u64, Option<Arc<Payload>>>,
}

/// Ends a call's entry, also when its future is dropped.
struct Entry<'a> {
    operations: &'a Operations,
    call: u64,
}

impl Operations {
    /// Runs `operation`, which moves `payload` if there is one.
    pub async fn track<T>(&self, payload: Option<&Arc<Payload>>, operation: impl Future<Output = T>) -> T {
        let _entry = self.begin(payload.cloned());
        operation.await
    }

    pub fn oldest(&self) -> Option<Position> {
        let (call, payload) =
            self.0.lock().open.first_key_value().map(|(call, payload)| (*call, payload.clone()))?;
        Some(Position { call, moved_bytes: payload.map_or(0, |payload| payload.moved_bytes()) })
    }

    fn begin(&self, payload: Option<Arc<Payload>>) -> Entry<'_> {
        let mut calls = self.0.lock();
        let call = calls.begun;
        calls.begun += 1;
        calls.open.insert(call, payload);
        Entry { operations: self, call }
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.operations.0.lock().open.remove(&self.call);
    }
}

#[cfg(test)]
mod tests {
    use disagg_memory::Region;

    use super::*;

    #[test]
    fn the_position_moves_with_the_oldest_call_and_its_bytes_but_not_with_later_calls() {
        let operations = Operations::default();
        let payload = Arc::new(Payload::in_slot(Region::allocate_private(64).unwrap()));
        let oldest = operations.begin(Some(payload.clone()));
        let queued = operations.begin(None);
        let at_first = operations.oldest();
        drop(operations.begin(None));
        assert_eq!(operations.oldest(), at_first);

        payload.advance(|_| Ok(1)).unwrap();
        let after_a_byte = operations.oldest();
        assert_ne!(after_a_byte, at_first);
        drop(oldest);
        assert!(![None, at_first, after_a_byte].contains(&operations.oldest()));
        drop(queued);
        assert_eq!(operations.oldest(), None);
    }
}
