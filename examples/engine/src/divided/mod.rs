//! Prefill and decode in different processes, one for each rank, joined by the transceiver.
//!
//! Read `rank` for the set-up, then `context` and `generation` for the two halves of each workflow.
//! `conversation` hands a decoder's cache back.

mod context;
mod conversation;
mod generation;
mod messages;
mod paged;
mod pooling;
mod process;
mod rank;
mod router;

pub use messages::{Deployment, RankReport, Workflow};
pub use rank::serve;
pub use router::{Answer, Router};
