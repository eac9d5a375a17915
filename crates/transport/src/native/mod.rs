//! What the back ends on C libraries share: loading one without side effects, choosing its cards, and polling it.

mod cards;
mod library;
mod pcie;
mod progress;
mod signals;
mod workers;

pub use cards::{RdmaCard, rdma_cards};
pub use library::{Library, LibraryName};
pub use pcie::{Choice, choose_cards, pci_device};
pub use progress::{Mover, Next, Progress};
pub use signals::keeping_signal_handlers;
pub use workers::WorkerShare;
