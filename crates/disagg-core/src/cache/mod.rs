//! Where a rank keeps its part of the cache, and which pages a request has there.

mod blocks;
mod description;
mod occupancy;
mod overlap;
mod page_table;
mod pages;
mod paging;

#[cfg(test)]
pub(crate) use blocks::MAX_BLOCKS;
pub(crate) use blocks::check_block_count;
pub use blocks::{BlockList, Blocks};
pub use description::Description;
pub(crate) use occupancy::{Hold, Page};
pub use occupancy::{Occupancy, Provenance};
pub use page_table::{LayerGroup, PageTable, Placement, RowParts, Strides};
pub use pages::Pages;
