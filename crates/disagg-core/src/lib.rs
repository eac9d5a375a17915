//! What disagg knows without touching a socket, a clock or a byte of cache.
//!
//! A [`model`] lists what is cached, a [`topology`] says which rank holds what, and a [`cache`] description
//! says where. The [`planner`] turns two of those into copies. A [`Node`] runs the [`session`]s of one rank
//! over the [`wire`] messages, and leaves all I/O to its driver.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.
#![forbid(unsafe_code)]

pub mod agreement;
pub mod cache;
mod error;
mod guarded;
mod hash;
mod latch;
pub mod model;
mod node;
pub mod planner;
pub mod request;
pub mod schedule;
pub mod session;
pub mod staging;
pub mod topology;
mod unique;
pub mod wire;

pub use error::{Error, ErrorKind, Remedy, Result};
pub use latch::{Halt, Latch};
pub use node::{Census, Node};
pub use unique::Unique;
