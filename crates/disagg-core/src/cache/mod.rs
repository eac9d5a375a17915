//! Where a rank keeps its part of the cache, and which pages a request has there.

mod description;
mod page_table;
mod pages;

pub use description::Description;
pub use page_table::{LayerGroup, PageTable, Placement, Strides};
#[cfg(test)]
pub(crate) use pages::MAX_BLOCKS;
pub(crate) use pages::check_block_count;
pub use pages::{BlockList, Pages};
