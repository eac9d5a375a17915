//! How a layer group cuts a request into blocks.

use std::ops::Range;

use super::{Page, Pages};
use crate::model::LifeCycle;
use crate::planner::Wanted;
use crate::topology::Split;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GroupPaging {
    pub block_tokens: u32,
    /// The blocks that fall to this rank under context parallelism.
    pub split: Split,
    /// The distinct life cycles of its buffers that are transferred.
    pub lives: Vec<LifeCycle>,
}

impl GroupPaging {
    /// The blocks that have a wanted token, in order, whichever rank they fall to.
    pub fn ordinals(&self, wanted: Wanted) -> Vec<u32> {
        self.ordinals_among(wanted, 0..u32::MAX)
    }

    /// The [`ordinals`](Self::ordinals) that lie in `among`.
    pub fn ordinals_among(&self, wanted: Wanted, among: Range<u32>) -> Vec<u32> {
        let mut ordinals = Vec::new();
        for range in self.lives.iter().flat_map(|&life| wanted.ordinal_ranges(life, self.block_tokens)) {
            ordinals.extend(range.start.max(among.start)..range.end.min(among.end));
        }
        if self.lives.len() > 1 {
            ordinals.sort_unstable();
            ordinals.dedup();
        }
        ordinals
    }

    /// Whether two live blocks can lie in one page. They can in a window's ring of pages, where the newest block has
    /// begun to replace the oldest.
    pub fn may_share_a_page(&self, first: u32, second: u32) -> bool {
        let apart = first.abs_diff(second) * self.block_tokens;
        let earlier_start = first.min(second) * self.block_tokens;
        self.lives.iter().all(|&life| match life {
            LifeCycle::Window { tokens, sinks } => apart >= tokens - 1 && earlier_start >= sinks,
            _ => false,
        })
    }
}

impl Pages {
    /// The page of one block, unless that is a hole.
    pub(crate) fn page(&self, group: usize, ordinal: u32) -> Option<Page> {
        let id = (*self.blocks().get(group)?.get(ordinal as usize)?)?;
        Some(Page { group: group as u32, id })
    }
}
