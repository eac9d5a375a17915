//! A forked child has none of the transceiver's threads, and may find their locks held for good.

use disagg_transceiver::{OwningProcess, Result};

/// A value that a forked child can neither use nor drop, since either could hang or speak for the parent.
pub struct Unforked<T> {
    value: Option<T>,
    process: OwningProcess,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: OwningProcess::current() }
    }

    pub fn get(&self) -> Result<&T> {
        self.process.check()?;
        Ok(self.value.as_ref().expect("only a drop takes the value"))
    }

    /// Takes the value out, for the owner's `Drop`. A forked child gets `None`.
    pub fn take(&mut self) -> Option<T> {
        if self.process.is_inherited() { None } else { self.value.take() }
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        drop(self.take());
        // It is still there only in a forked child.
        std::mem::forget(self.value.take());
    }
}
