//! Where a rank keeps its part of the cache, and which pages a request has there.

mod description;
mod occupancy;
mod overlap;
mod page_table;
mod pages;
mod paging;

pub use description::Description;
pub(crate) use occupancy::{Hold, Page};
pub use occupancy::{Occupancy, Provenance};
pub use page_table::{LayerGroup, PageTable, Placement, Strides};
#[cfg(test)]
pub(crate) use pages::MAX_BLOCKS;
pub(crate) use pages::check_block_count;
pub use pages::{BlockList, Pages};
