//! What the back ends that write to registered memory share: finding a byte's registration, and dealing out runs.

mod segments;
mod stripe;

pub use segments::{Found, Segment, find_segment};
pub use stripe::{rest_of, stripe};
