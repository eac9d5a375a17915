//! The [`conformance`] suite, for a transport of your own. It is all that this crate promises.
//!
//! The hidden modules serve disagg's own tests: `oracle` says which byte belongs where, `cases` draws models,
//! topologies and layouts, `sim_transport` is a link that a test can stall or break, `emulator` stands in for a GPU,
//! `channel_end` speaks the control channel without a socket, and `simulator` runs many ranks on a virtual clock. These
//! are test tools, so they panic where a library would return an error.
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
pub mod cases;
#[doc(hidden)]
pub mod channel_end;
pub mod conformance;
#[doc(hidden)]
pub mod emulator;
mod gate;
#[doc(hidden)]
pub mod golden;
#[doc(hidden)]
pub mod oracle;
#[doc(hidden)]
pub mod sim_transport;
#[doc(hidden)]
pub mod simulator;
mod skipping;

#[doc(hidden)]
pub use skipping::{gpu, present};
