//! What the back ends on C libraries share: loading one without side effects, and polling it.

mod cards;
mod library;
mod progress;
mod signals;

pub use cards::rdma_drivers;
pub use library::{Library, LibraryName};
pub use progress::{Next, Progress};
pub use signals::keeping_signal_handlers;
