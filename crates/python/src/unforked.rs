//! A forked child has none of the transceiver's threads, and may find their locks held for good.

use disagg_transceiver::{Origin, Result};

/// A value that a forked child can neither use nor drop, since either could hang or speak for the parent.
pub struct Unforked<T> {
    value: Option<T>,
    origin: Origin,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), origin: Origin::here() }
    }

    pub fn get(&self) -> Result<&T> {
        self.origin.check()?;
        Ok(self.value.as_ref().expect("only a drop takes the value"))
    }

    /// For the owner's `Drop`.
    pub fn take(&mut self) -> Option<T> {
        self.value.take_if(|_| !self.origin.is_inherited())
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        drop(self.take());
        std::mem::forget(self.value.take());
    }
}
