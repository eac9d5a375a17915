//! Host and CUDA memory, its sharing between processes, the two engines that copy planned bytes, and
//! the thread that polls.
//!
//! Nothing here knows of peers or sessions. Memory that a peer can write is never lent as a slice: a
//! [`Region`] is read and written by copying.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.
#![allow(unsafe_code)]

mod compression;
mod copy;
#[cfg_attr(not(feature = "cuda"), path = "cuda/absent.rs")]
mod cuda;
mod device;
mod host;
mod mailbox;
mod poller;
pub mod process;
mod progress;
mod region;
mod share;
mod task;
#[cfg(feature = "testing")]
pub mod testing;

pub use compression::Gathered;
pub use copy::{Copied, CopyEngine, CopyJob, End, EngineOptions};
#[cfg(feature = "cuda")]
pub use cuda::{CudaEvent, CudaStream};
pub use device::{Device, Entered};
pub use host::stores;
pub use mailbox::{MailReader, MailWriter, Mailbox};
pub use poller::{Polled, Poller, Source, Turn};
pub use progress::ProgressWord;
pub use region::Region;
pub use share::{Descriptor, Export};
