//! A request's block lists. They are summarised once, so that later queries take the same time for any length.

use std::ops::Deref;
use std::sync::Arc;

use super::PageTable;
use crate::{Result, Unique, ensure};

/// Block ids by ordinal: entry `n` holds tokens from `n × block size` on. `None` is a hole.
pub type BlockList = Vec<Option<u32>>;

/// The most entries in all block lists of a request, holes included: half a frame.
pub(crate) const MAX_BLOCKS: usize = 8 << 20;

pub(crate) fn check_block_count(count: usize) -> Result<()> {
    ensure!(count <= MAX_BLOCKS, Invalid, "a request's block lists have at most {MAX_BLOCKS} entries");
    Ok(())
}

/// One block list for each layer group. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Blocks(Arc<Indexed>);

#[derive(Debug, Default)]
struct Indexed {
    lists: Vec<BlockList>,
    summaries: Vec<Summary>,
}

#[derive(Debug, Default)]
struct Summary {
    key: Unique,
    highest_id: u32,
    pages: usize,
    /// Which entries have a page. A list without holes is one sequence, and so is one whose blocks context
    /// parallelism has dealt out in turn.
    sequences: Vec<Sequence>,
}

/// Ordinals that all have a page: `first`, `first + step`, and so on to `last`.
#[derive(Clone, Copy, Debug)]
struct Sequence {
    first: u32,
    last: u32,
    step: u32,
}

impl Summary {
    fn of(list: &BlockList) -> Self {
        let mut summary = Self::default();
        for (ordinal, entry) in (0..).zip(list) {
            let Some(id) = *entry else { continue };
            summary.highest_id = summary.highest_id.max(id);
            summary.pages += 1;
            match summary.sequences.last_mut() {
                Some(sequence)
                    if sequence.first == sequence.last || ordinal - sequence.last == sequence.step =>
                {
                    sequence.step = ordinal - sequence.last;
                    sequence.last = ordinal;
                }
                _ => summary.sequences.push(Sequence { first: ordinal, last: ordinal, step: 1 }),
            }
        }
        summary
    }
}

impl Blocks {
    /// Checks that there is one list for each of `table`'s groups, and only ids that exist.
    ///
    /// # Errors
    /// Names the group and the id. All lists together have at most 2^23 entries.
    pub fn check(&self, table: &PageTable) -> Result<()> {
        let given = self.len();
        let groups = table.groups.len();
        let hint = if given == 0 {
            "; if the request has no pages of its own, give each slice its pages"
        } else {
            ""
        };
        ensure!(given == groups, Invalid, "{given} block lists were given for {groups} layer groups{hint}");
        check_block_count(self.iter().map(Vec::len).sum())?;
        for (index, group) in table.groups.iter().enumerate() {
            self.check_ids(index, group.blocks)?;
        }
        Ok(())
    }

    /// Checks that one list has only ids below `count`.
    pub(crate) fn check_ids(&self, group: usize, count: u32) -> Result<()> {
        let highest = self.0.summaries.get(group).map_or(0, |summary| summary.highest_id);
        ensure!(highest < count, Invalid, "layer group {group} has {count} blocks, so no block {highest}");
        Ok(())
    }

    /// The entries that are not holes.
    pub(crate) fn pages(&self) -> usize {
        self.0.summaries.iter().map(|summary| summary.pages).sum()
    }

    /// One group's list, which is empty if none was given.
    pub(crate) fn list(&self, group: usize) -> &[Option<u32>] {
        self.get(group).map_or(&[], Vec::as_slice)
    }

    /// What tells one group's list from every other list.
    pub(crate) fn key(&self, group: usize) -> Option<Unique> {
        self.0.summaries.get(group).map(|summary| summary.key)
    }

    /// Whether one is a clone of the other.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// An ordinal up to which `ordinal`, `ordinal + step` and so on all have pages; `None` if the first is a hole.
    pub(crate) fn filled_through(&self, group: usize, ordinal: u32, step: u32) -> Option<u32> {
        let is_hole = self.list(group).get(ordinal as usize)?.is_none();
        if is_hole {
            return None;
        }
        let sequences = &self.0.summaries[group].sequences;
        let sequence = sequences.get(sequences.partition_point(|sequence| sequence.last < ordinal))?;
        Some(if step.is_multiple_of(sequence.step) { sequence.last } else { ordinal })
    }
}

impl FromIterator<BlockList> for Blocks {
    fn from_iter<Lists: IntoIterator<Item = BlockList>>(lists: Lists) -> Self {
        let lists = Vec::from_iter(lists);
        let summaries = lists.iter().map(Summary::of).collect();
        Self(Arc::new(Indexed { lists, summaries }))
    }
}

impl<const GROUPS: usize> From<[BlockList; GROUPS]> for Blocks {
    fn from(lists: [BlockList; GROUPS]) -> Self {
        Self::from_iter(lists)
    }
}

impl Deref for Blocks {
    type Target = [BlockList];

    fn deref(&self) -> &[BlockList] {
        &self.0.lists
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_pages(len: u32, has_page: impl Fn(u32) -> bool) -> Blocks {
        [Vec::from_iter((0..len).map(|ordinal| has_page(ordinal).then_some(ordinal)))].into()
    }

    #[test]
    fn no_hole_is_ever_stepped_over() {
        for mask in 0..1 << 10 {
            let has_page = |ordinal: u32| mask >> ordinal & 1 == 1;
            let blocks = with_pages(10, has_page);
            for ordinal in 0..11 {
                for step in 1..5 {
                    let last = blocks.filled_through(0, ordinal, step);
                    assert_eq!(last.is_some(), has_page(ordinal));
                    let Some(last) = last else { continue };
                    assert!(last >= ordinal && (ordinal..=last).step_by(step as usize).all(has_page));
                }
            }
        }
    }

    #[test]
    fn a_full_list_and_a_dealt_one_are_crossed_in_one_step() {
        assert_eq!(with_pages(1000, |_| true).filled_through(0, 3, 1), Some(999));
        assert_eq!(with_pages(1000, |ordinal| ordinal % 4 == 1).filled_through(0, 1, 4), Some(997));
    }
}
