//! A rank's pools and their allocator. Every byte knows its owner, so that a late access shows at once.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use disagg_core::cache::{BlockList, Description};
use disagg_core::model::LifeCycle;
use disagg_core::planner::{Address, Side, View, walk};
use fastrand::Rng;
use parking_lot::Mutex;

use super::Session;
use crate::oracle::{self, STALE};

const NOBODY: u16 = u16::MAX;

/// The sessions whose pins have dropped, and whose pages have not been taken back yet.
pub(super) type Unpinned = Arc<Mutex<Vec<Session>>>;

/// Lists its session as unpinned when it is dropped.
pub(super) struct Pin {
    pub session: Session,
    pub unpinned: Unpinned,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.unpinned.lock().push(self.session);
    }
}

pub(super) struct Memory {
    pub cache: Arc<Description>,
    pub images: Vec<Vec<u8>>,
    owners: Vec<Vec<u16>>,
    /// By layer group. The page that was freed last is used first.
    free: Vec<Vec<u32>>,
}

impl Memory {
    pub fn new(cache: Arc<Description>, rng: &mut Rng) -> Self {
        let images = oracle::blank(&cache, STALE);
        let owners = images.iter().map(|image| vec![NOBODY; image.len()]).collect();
        let mut free: Vec<_> =
            cache.table().groups.iter().map(|group| Vec::from_iter(0..group.blocks)).collect();
        for pages in &mut free {
            rng.shuffle(pages);
        }
        Self { cache, images, owners, free }
    }

    /// A page for each block in which `needs(life cycle, block size, token)`, if there are enough. Unless
    /// `every_block`, those of the other context-parallel ranks are left out.
    pub fn allocate(
        &mut self,
        owner: Session,
        prompt: u32,
        every_block: bool,
        needs: impl Fn(LifeCycle, u32, u32) -> bool,
    ) -> Option<Vec<BlockList>> {
        let needed: Vec<_> =
            (0..self.free.len()).map(|group| self.needed(group, prompt, every_block, &needs)).collect();
        let fits = |(needed, free): (&Vec<bool>, &Vec<u32>)| {
            needed.iter().filter(|needed| **needed).count() <= free.len()
        };
        if !needed.iter().zip(&self.free).all(fits) {
            return None;
        }
        let take = |(needed, free): (Vec<bool>, &mut Vec<u32>)| {
            needed.into_iter().map(|needed| if needed { free.pop() } else { None }).collect()
        };
        let lists: Vec<BlockList> = needed.into_iter().zip(&mut self.free).map(take).collect();
        self.hand_over(&lists, owner.0.try_into().expect("few sessions"));
        Some(lists)
    }

    pub fn free(&mut self, lists: &[BlockList]) {
        self.hand_over(lists, NOBODY);
        for (list, free) in lists.iter().zip(&mut self.free) {
            for page in list.iter().flatten() {
                assert!(!free.contains(page), "page {page} was released twice");
                free.push(*page);
            }
        }
    }

    pub fn pages_in_use(&self) -> usize {
        let groups = self.cache.table().groups.iter().zip(&self.free);
        groups.map(|(group, free)| group.blocks as usize - free.len()).sum()
    }

    /// The one session that owns `range` of a view.
    pub fn owner(&self, view: &View, range: Range<u64>) -> Option<Session> {
        let mut first = None;
        let mut same = true;
        each_run(view, range, |region, bytes, _| {
            let owners = &self.owners[region][bytes];
            let first = *first.get_or_insert(owners[0]);
            same &= owners.iter().all(|owner| *owner == first);
        });
        match first {
            Some(owner) if same && owner != NOBODY => Some(Session(owner.into())),
            _ => None,
        }
    }

    pub fn gather(&self, view: &View, range: Range<u64>) -> Vec<u8> {
        let mut packed = vec![0; (range.end - range.start) as usize];
        each_run(view, range, |region, bytes, at| packed[at].copy_from_slice(&self.images[region][bytes]));
        packed
    }

    pub fn scatter(&mut self, view: &View, range: Range<u64>, packed: &[u8]) {
        each_run(view, range, |region, bytes, at| self.images[region][bytes].copy_from_slice(&packed[at]));
    }

    pub fn needed(
        &self,
        index: usize,
        prompt: u32,
        every_block: bool,
        needs: impl Fn(LifeCycle, u32, u32) -> bool,
    ) -> Vec<bool> {
        let group = self.cache.table().groups[index];
        let size = group.block_tokens;
        let split = self.cache.group_blocks(index);
        let held = self.cache.held().filter(|(buffer, place, _)| place.group == index && !buffer.one_sided);
        let lives: Vec<_> = held.map(|(buffer, ..)| buffer.life).collect();
        let is_needed = |ordinal: u32| {
            let mut tokens = ordinal * size..(ordinal + 1) * size;
            (every_block || split.takes(ordinal))
                && tokens.any(|token| lives.iter().any(|&life| needs(life, size, token)))
        };
        let blocks = group.life.rows_after(prompt).div_ceil(size);
        (0..blocks).map(is_needed).collect()
    }

    /// Gives pages a new owner, and wipes them.
    fn hand_over(&mut self, lists: &[BlockList], owner: u16) {
        for (buffer, placement, group) in self.cache.held() {
            let heads = self.cache.holding().heads(buffer).len() as u32;
            let parts = placement.strides.parts_of(buffer.row_bytes());
            let len = parts.bytes as usize;
            let image = &mut self.images[placement.region];
            let owners = &mut self.owners[placement.region];
            for &page in lists[placement.group].iter().flatten() {
                for head in 0..heads {
                    for token in 0..group.block_tokens {
                        for part in 0..buffer.row_bytes() / parts.bytes {
                            let start = (placement.address(page, head, token) + part * parts.stride) as usize;
                            image[start..start + len].fill(STALE);
                            owners[start..start + len].fill(owner);
                        }
                    }
                }
            }
        }
    }
}

/// Calls `visit` with each run's region, its place there, and its place in the packed range.
fn each_run(view: &View, range: Range<u64>, mut visit: impl FnMut(usize, Range<usize>, Range<usize>)) {
    let _ = walk(Side::Pages(view), Side::Packed, range, |run| {
        let bytes = |start: Address| start.offset as usize..(start.offset + run.len) as usize;
        visit(run.from.region, bytes(run.from), bytes(run.to));
        ControlFlow::Continue(())
    });
}
