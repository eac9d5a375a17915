//! From two ranks' holdings to strided copies.
//!
//! A *band* is a set of buffers that have one shape and differ only in their base address. A *span* is a run of
//! consecutive tokens that lies in one block on both sides. A *cell* is one span of one buffer.
//!
//! [`Routing`] decides once per pair of instances which rank sends which heads. A [`Plan`] turns one
//! pair's share into a few bands, once per connection, each with a [`Pattern`] of spans. A slice names a part of that,
//! and the request's block lists, to get a [`View`] of each side. The copy engines [`walk`] those.

mod checksum;
mod pattern;
mod plan;
mod routing;
mod shape;
mod view;
mod walk;
mod wanted;

pub(crate) use checksum::MAX_CELLS;
pub use checksum::checksum;
pub use pattern::{Cut, Pattern};
pub use plan::Plan;
pub(crate) use routing::Effort;
pub use routing::{Pair, Routing};
pub use shape::{Axis, Paging};
pub use view::{Address, Band, Span, View};
pub use walk::{Line, Run, Side, walk, walk_lines};
pub use wanted::{Area, Wanted};
