//! What the back ends that write to registered memory share: finding a byte's registration, dealing out runs, and
//! revoking keys.

mod keys;
mod segments;
mod stripe;

pub use keys::{IssuedKeys, Lease, SharedKeys, Witness};
pub use segments::{Found, Segment, find_segment};
pub use stripe::{rest_of, stripe};
