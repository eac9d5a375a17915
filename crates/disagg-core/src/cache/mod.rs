//! Where a rank keeps its part of the cache, and which pages a request has there.

mod description;
mod page_table;
mod pages;

pub use description::Description;
pub use page_table::{LayerGroup, PageTable, Placement, Strides};
pub use pages::{BlockList, Pages};
