//! From two ranks' holdings to strided copies.
//!
//! [`Routing`] decides once per pair of instances which rank sends which heads. A [`Plan`] turns one
//! pair's share into a few bands, once per connection. A request adds its block lists to get a [`View`]
//! of each side, and the copy engines [`walk`] those.

mod checksum;
mod plan;
mod routing;
mod shape;
mod view;
mod walk;
mod wanted;

pub(crate) use checksum::MAX_CELLS;
pub use checksum::checksum;
pub use plan::Plan;
pub(crate) use routing::Effort;
pub use routing::{Pair, Routing};
pub use view::{Address, Band, Span, View};
pub use walk::{Run, Side, walk};
pub use wanted::{Area, Wanted};
