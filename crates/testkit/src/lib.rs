//! What the tests of disagg, and of a transport of your own, are built from.
//!
//! The [`oracle`] says which byte belongs where, and [`cases`] draws models, topologies and layouts to try.
//! These are test tools, so they panic where a library would return an error.
#![forbid(unsafe_code)]

pub mod cases;
mod gpu;
pub mod oracle;

pub use gpu::gpu;
