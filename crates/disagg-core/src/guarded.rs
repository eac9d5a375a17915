//! The engine's code that runs on our threads: signals, and the destructors of signals and pins.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::request::Signal;
use crate::{Result, error};

/// Catches a panic in the wrapped value's code. It would otherwise end a thread that serves every request, perhaps
/// halfway through an update of the node.
pub(crate) struct Guarded<T>(Option<T>);

impl<T> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    /// It is `None` only while it is being dropped.
    pub fn get(&self) -> Option<&T> {
        self.0.as_ref()
    }
}

impl<T: Signal> Signal for Guarded<T> {
    fn fired(&self) -> Result<bool> {
        let ask = AssertUnwindSafe(|| match self.get() {
            Some(signal) => signal.fired(),
            None => Ok(false),
        });
        catch_unwind(ask).unwrap_or_else(|_| Err(error!(Invalid, "its signal panicked")))
    }

    fn stream_event(&self) -> Option<&dyn Any> {
        self.get()?.stream_event()
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = catch_unwind(AssertUnwindSafe(|| drop(self.0.take())));
    }
}
