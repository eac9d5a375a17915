//! Owning wrappers of libfabric's objects. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

mod api;
mod domain;
mod endpoint;
mod faults;
mod nic;
mod object;
mod queue;

pub use api::Api;
pub use domain::{Access, DmaBuf, Domain, Key, Registration};
pub use endpoint::{Endpoint, MAX_PIECES, Piece};
pub use nic::Nic;
pub use queue::Completion;
