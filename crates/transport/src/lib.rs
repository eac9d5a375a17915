//! What a back end implements to carry bytes between two ranks, and the one pipeline that runs over it.
//!
//! A [`Transport`] makes links: an [`Outlet`] on the sender and an [`Inlet`] on the receiver. A link only
//! moves bytes. The [`pipeline`] decides which, gathers and scatters them, and keeps the credits.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.

mod blocking;
pub mod entrance;
mod first_of;
#[allow(unsafe_code)]
mod fork;
mod link;
#[cfg(feature = "native")]
#[allow(unsafe_code)]
pub mod native;
pub mod onesided;
#[allow(unsafe_code)]
mod payload;
pub mod pipeline;
mod relay;
mod ring;
pub mod same_host;
pub mod sockets;
mod token;

pub use async_trait::async_trait;
pub use blocking::{blocking, drop_aside, freed_aside};
pub use disagg_core::planner::{Address, Run};
pub use disagg_core::staging::RingShape;
pub use first_of::first_of;
pub use link::{Carriage, Direct, Inlet, LinkSetup, Outlet, Profile, Transport};
pub use payload::{Extent, Payload};
pub use relay::Relay;
pub use ring::Ring;
pub use sockets::listen;
pub use token::{Token, handshake_randomness, random_bytes, random_id};
