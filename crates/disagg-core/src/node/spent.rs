//! The ids that a rank has offered, so that none is offered again under the same attempt.

use rangemap::RangeInclusiveMap;

use crate::hash::stable_hash;
use crate::request::RequestKey;
use crate::{Result, error};

/// At least this many of the latest runs of consecutive ids are remembered, and at most twice as many.
const RUNS: usize = 1 << 17;
/// Older ids stay spent only if they look as if a counter gave them: at least this many in a row, each within
/// `MAX_STRIDE` of the one before. Random ids never lie so close.
const COUNTED_IDS: u64 = 1024;
/// A counter's ids have gaps on a rank, where other attention-DP groups or instances were given the ids between.
const MAX_STRIDE: u64 = 1024;

/// The highest attempt under which each id has been offered.
#[derive(Default)]
pub(super) struct SpentIds {
    recent: RangeInclusiveMap<u64, u32>,
    /// What `recent` held when it last filled up.
    older: RangeInclusiveMap<u64, u32>,
    /// The stretches of counters' ids that are older still, gaps included.
    counted: RangeInclusiveMap<u64, u32>,
}

impl SpentIds {
    pub fn attempt(&self, key: RequestKey) -> Option<u32> {
        let number = number(key);
        [&self.recent, &self.older, &self.counted].into_iter().find_map(|ids| ids.get(&number)).copied()
    }

    pub fn check(&self, key: RequestKey, attempt: u32) -> Result<()> {
        match self.attempt(key) {
            Some(spent) if attempt <= spent => Err(error!(
                Duplicate,
                "request {} has been offered before, under attempt {spent}; use a new id, a new nonce or a higher attempt",
                key.id
            )),
            _ => Ok(()),
        }
    }

    pub fn spend(&mut self, key: RequestKey, attempt: u32) {
        if self.recent.len() >= RUNS {
            self.keep_counted_ids();
            self.older = std::mem::take(&mut self.recent);
        }
        let number = number(key);
        self.recent.insert(number..=number, attempt);
    }

    fn keep_counted_ids(&mut self) {
        let runs: Vec<_> = self.older.iter().map(|(run, _)| run).collect();
        for stretch in runs.chunk_by(|run, next| next.start() - run.end() <= MAX_STRIDE) {
            let ids: u64 = stretch.iter().map(|run| run.end() - run.start() + 1).sum();
            if ids >= COUNTED_IDS && self.counted.len() < RUNS {
                self.counted.insert(*stretch[0].start()..=*stretch[stretch.len() - 1].end(), 0);
            }
        }
    }
}

/// The number under which a request is remembered. An id and a chosen nonce are hashed together, since both may come
/// from counters, and a sum or an XOR of two counters would collide.
fn number(key: RequestKey) -> u64 {
    match key.chosen_nonce {
        Some(nonce) => stable_hash((key.id, nonce)),
        None => key.id.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: u64) -> RequestKey {
        RequestKey { id: id.into(), chosen_nonce: None }
    }

    #[test]
    fn a_counters_ids_are_never_forgotten_even_if_this_rank_sees_only_some() {
        for stride in [1, 7] {
            let mut spent = SpentIds::default();
            let count = 3 * RUNS as u64;
            (0..count).for_each(|number| spent.spend(key(number * stride), 0));
            assert!(spent.check(key(stride), 0).is_err());
            assert!(spent.check(key(stride), 1).is_ok() && spent.check(key(count * stride), 0).is_ok());
        }
    }

    #[test]
    fn random_ids_take_bounded_room_and_spend_no_other() {
        let mut spent = SpentIds::default();
        let random = |number: usize| key((number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33);
        (0..3 * RUNS).for_each(|number| spent.spend(random(number), 0));
        assert!(spent.recent.len() + spent.older.len() <= 2 * RUNS && spent.counted.is_empty());
        assert!(spent.check(random(2 * RUNS), 0).is_err());
    }
}
