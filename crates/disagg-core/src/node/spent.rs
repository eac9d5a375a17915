//! The ids that a rank has offered, so that none is offered again under the same attempt.

use rangemap::RangeInclusiveMap;

use crate::hash::stable_hash;
use crate::request::RequestKey;
use crate::{Result, error};

/// At least this many of the latest runs of consecutive ids are remembered, and at most twice as many. Ids that a
/// counter gives make one run, so none of them is forgotten.
const RUNS: usize = 1 << 17;

/// The highest attempt under which each id has been offered.
#[derive(Default)]
pub(super) struct SpentIds {
    recent: RangeInclusiveMap<u64, u32>,
    older: RangeInclusiveMap<u64, u32>,
}

impl SpentIds {
    pub fn check(&self, key: RequestKey, attempt: u32) -> Result<()> {
        let number = number(key);
        match self.recent.get(&number).or_else(|| self.older.get(&number)) {
            Some(&spent) if attempt <= spent => Err(error!(
                Duplicate,
                "request {} has been offered before, under attempt {spent}; use a new id, a new nonce or a higher attempt",
                key.id
            )),
            _ => Ok(()),
        }
    }

    pub fn spend(&mut self, key: RequestKey, attempt: u32) {
        if self.recent.len() >= RUNS {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(number(key)..=number(key), attempt);
    }
}

/// A chosen nonce is scrambled first, since it may be a counter, as the id may.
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
    fn a_counters_ids_are_never_forgotten_and_others_take_bounded_room() {
        let mut spent = SpentIds::default();
        let count = 3 * RUNS as u64;
        (0..count).for_each(|id| spent.spend(key(id), 0));
        assert!(spent.check(key(0), 0).is_err());
        assert!(spent.check(key(0), 1).is_ok() && spent.check(key(count), 0).is_ok());

        (count..2 * count).for_each(|id| spent.spend(key(2 * id), 0));
        assert!(spent.recent.len() + spent.older.len() <= 2 * RUNS);
        assert!(spent.check(key(2 * (2 * count - RUNS as u64)), 0).is_err());
    }
}
