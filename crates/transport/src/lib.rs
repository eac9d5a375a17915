//! What a back end implements to carry bytes between two ranks, and the one pipeline that runs over it.
//!
//! A [`Transport`] makes links: an [`Outlet`] on the sender and an [`Inlet`] on the receiver. A link only
//! moves bytes. The [`pipeline`] decides which, gathers and scatters them, and keeps the credits.

mod link;
#[cfg(feature = "native")]
#[allow(unsafe_code)]
pub mod native;
pub mod neighbour;
mod payload;
pub mod pipeline;
mod rendezvous;
mod ring;

pub use async_trait::async_trait;
pub use disagg_core::planner::{Address, Run};
pub use disagg_core::staging::RingShape;
pub use link::{Carriage, Direct, Inlet, LinkSetup, Outlet, Profile, Transport};
pub use payload::{Extent, Payload};
pub use rendezvous::{Relay, Token, listen, random_id};
pub use ring::Ring;
