//! A forked child has none of the transceiver's threads, and shares its sockets with the parent.

use disagg_transceiver::{Error, ErrorKind, Result};

/// A value that a forked child can neither use nor drop, since either would speak for the parent.
pub struct Unforked<T> {
    value: Option<T>,
    process: u32,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    pub fn get(&self) -> Result<&T> {
        let forked =
            || Error::new(ErrorKind::Invalid, "a transceiver does not survive a fork; start one here");
        self.value.as_ref().filter(|_| self.process == std::process::id()).ok_or_else(forked)
    }

    pub fn take(&mut self) -> Option<T> {
        self.value.take_if(|_| self.process == std::process::id())
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        drop(self.take());
        std::mem::forget(self.value.take());
    }
}
