//! What the tests of disagg, and of a transport of your own, are built from.
//!
//! The [`oracle`] says which byte belongs where, and [`cases`] draws models, topologies and layouts to try.
//! [`conformance`] runs them over any transport, and [`sim_transport`] is one that a test can stall or break.
//! These are test tools, so they panic where a library would return an error.
#![forbid(unsafe_code)]

pub mod abi;
pub mod cases;
pub mod conformance;
mod gate;
pub mod oracle;
pub mod sim_transport;
pub mod simulator;
mod skipping;

pub use skipping::{gpu, present};
