//! Hands out slot ids, and counts who holds each.

use std::collections::BTreeMap;
use std::sync::Arc;

use disagg_core::cache::BlockList;
use disagg_core::{Result, ensure};
use disagg_memory::process::{OwningProcess, check_not_forked_amid_work};
use parking_lot::{Mutex, MutexGuard};

pub(super) struct Allocator {
    pool_group_of: Vec<usize>,
    pool_groups: Mutex<BTreeMap<usize, Slots>>,
    /// The lists of dropped pins. A pin may be dropped under the node's lock, so it only leaves its lists here, and
    /// whoever next locks the slots frees them.
    returned: Mutex<Vec<Vec<BlockList>>>,
    total: usize,
    process: OwningProcess,
}

struct Slots {
    free: Vec<u32>,
    /// For each slot, how many pins hold it.
    holders: Vec<u32>,
}

/// What a request needs at one ordinal of one layer group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Nothing,
    Fresh,
    /// A slot that a live pin holds already.
    Shared(u32),
}

/// Holds each slot of its lists once, until it is dropped.
pub(super) struct Pin {
    pub allocator: Arc<Allocator>,
    pub lists: Vec<BlockList>,
}

impl Allocator {
    /// `slots` has one count for each layer group, and those that share a pool group agree.
    pub fn new(pool_group_of: Vec<usize>, slots: impl Iterator<Item = u32>) -> Self {
        let slots =
            slots.map(|count| Slots { free: (0..count).rev().collect(), holders: vec![0; count as usize] });
        let pool_groups = BTreeMap::from_iter(pool_group_of.iter().copied().zip(slots));
        let total = pool_groups.values().map(|slots| slots.holders.len()).sum();
        Self {
            pool_group_of,
            pool_groups: Mutex::new(pool_groups),
            returned: Mutex::default(),
            total,
            process: OwningProcess::current(),
        }
    }

    /// A transceiver's threads return pages, so in a child that was forked beside them the lock may be held for good.
    fn check_process(&self) -> Result<()> {
        check_not_forked_amid_work()?;
        // Parent and child would each deal out the same pages of the memory that they share.
        ensure!(
            !self.process.is_inherited(),
            Invalid,
            "this KvCacheManager is the parent's; make one after the fork"
        );
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, BTreeMap<usize, Slots>>> {
        self.check_process()?;
        let mut pool_groups = self.pool_groups.lock();
        let returned = std::mem::take(&mut *self.returned.lock());
        for (list, pool_group) in returned.iter().flat_map(|lists| lists.iter().zip(&self.pool_group_of)) {
            if let Some(slots) = pool_groups.get_mut(pool_group) {
                slots.give_back(list);
            }
        }
        Ok(pool_groups)
    }

    /// Takes all that is needed, or nothing.
    pub fn pin(self: &Arc<Self>, needs: &[Vec<Need>]) -> Result<Pin> {
        let mut pool_groups = self.lock()?;
        let mut lists = vec![Vec::new(); needs.len()];
        let groups_of = |pool_group: usize| {
            (0..needs.len()).filter(move |&group| self.pool_group_of[group] == pool_group)
        };
        for (&pool_group, slots) in pool_groups.iter() {
            let fresh = groups_of(pool_group)
                .flat_map(|group| &needs[group])
                .filter(|need| **need == Need::Fresh)
                .count();
            let free = slots.free.len();
            let all = slots.holders.len();
            ensure!(
                fresh <= free,
                Exhausted,
                "the cache is full: the request needs {fresh} pages of a pool that has {free} of {all} free"
            );
        }
        for (&pool_group, slots) in pool_groups.iter_mut() {
            for group in groups_of(pool_group) {
                lists[group] = needs[group].iter().map(|need| slots.take(*need)).collect();
            }
        }
        Ok(Pin { allocator: self.clone(), lists })
    }

    /// None are free in a forked child, which may take none.
    pub fn free_slots(&self) -> usize {
        let Ok(pool_groups) = self.lock() else { return 0 };
        pool_groups.values().map(|slots| slots.free.len()).sum()
    }

    pub fn total_slots(&self) -> usize {
        self.total
    }

    pub fn shuffle(&self, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let Ok(mut pool_groups) = self.lock() else { return };
        for slots in pool_groups.values_mut() {
            random.shuffle(&mut slots.free);
        }
    }
}

impl Slots {
    fn take(&mut self, need: Need) -> Option<u32> {
        let slot = match need {
            Need::Nothing => return None,
            Need::Fresh => self.free.pop()?,
            Need::Shared(slot) => slot,
        };
        self.holders[slot as usize] += 1;
        Some(slot)
    }

    fn give_back(&mut self, list: &BlockList) {
        // In reverse, so that the next request gets neighbours in their order.
        for &slot in list.iter().rev().flatten() {
            self.holders[slot as usize] -= 1;
            if self.holders[slot as usize] == 0 {
                self.free.push(slot);
            }
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.allocator.check_process().is_ok() {
            self.allocator.returned.lock().push(std::mem::take(&mut self.lists));
        }
    }
}
