//! What the back ends on C libraries share: loading one without side effects, and polling it.

mod library;
mod process_state;
mod progress;

pub use library::{Library, LibraryName};
pub use process_state::undisturbed;
pub use progress::{Next, Progress};
