//! For links whose ends share a host: a socket that passes files, and proof that the sender has let go.

mod channel;
mod liveness;

pub use channel::{Channel, check_directory};
pub use liveness::{ReleaseGuard, SenderWatch};
