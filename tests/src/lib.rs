//! The harness of the end-to-end tests.
//!
//! An [`Engine`] is one rank of a make-believe server, built from a [`Spec`]. An [`Instance`] runs engines as
//! threads or as processes and gives them [`Command`]s, and [`Traffic`] plays the router between two. Tests of
//! the awaitable sessions hold [`engines`] themselves.
#![forbid(unsafe_code)]

mod burst;
#[cfg(feature = "cuda")]
mod capture;
mod command;
mod engine;
mod footprint;
mod group;
mod instance;
mod log;
pub mod models;
mod network;
mod port;
mod proxy;
mod router;
mod scheduler;
mod spec;
mod tap;
mod wait;
mod worker;

pub use burst::{Burst, Endings};
pub use command::{Command, Job, Part, RequestView, View, aux};
pub use engine::{Engine, engines};
pub use footprint::Usage;
pub use group::ChannelGroup;
pub use instance::Instance;
pub use log::Log;
pub use network::Network;
pub use port::ClosedPort;
pub use proxy::{proxy, proxy_with};
pub use router::{Slicing, Traffic, Workflow};
pub use spec::{Memory, Spec};
pub use tap::{Damage, Flow, Harm, Tap};
pub use wait::{PATIENCE, assert_error, concurrently, eventually, for_case, within};
pub use worker::{Hosting, Worker, connections_of, serve_parent};

/// Runs the Rust in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../docs/integrating.md")]
    struct Integrating;

    #[doc = include_str!("../../docs/engine/blocks.md")]
    struct Blocks;

    #[doc = include_str!("../../docs/engine/identity.md")]
    struct Identity;
}
