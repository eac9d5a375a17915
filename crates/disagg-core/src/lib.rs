//! What disagg knows without touching a socket, a clock or a byte of cache.
#![forbid(unsafe_code)]

mod error;
pub mod model;

pub use error::{Error, ErrorKind, Remedy, Result};
