//! Finds the attention-DP group that has a request, when the parameters do not name it.
//!
//! Each group knows only its own ids. So a receiver with nothing but an id hears from every group before it chooses
//! one, and chooses none if two have had that id under one attempt.

use std::collections::BTreeMap;

use crate::request::RequestId;
use crate::session::DpRank;
use crate::session::tx::ambiguous;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Probe {
    /// The attempt under which each group that has the request offered it.
    offers: BTreeMap<DpRank, u32>,
    /// For each group that has answered, the highest attempt under which it has ever offered the id.
    histories: BTreeMap<DpRank, Option<u32>>,
    pub failures: BTreeMap<DpRank, Error>,
}

impl Probe {
    pub fn on_offered(&mut self, group: DpRank, attempt: u32) {
        self.offers.insert(group, attempt);
        self.on_history(group, Some(attempt));
    }

    pub fn on_history(&mut self, group: DpRank, attempt: Option<u32>) {
        let highest = self.histories.entry(group).or_default();
        *highest = attempt.max(*highest);
    }

    /// The group to receive from, once that is certain. `rivals` are the groups that must be heard first.
    pub fn choose(&self, request: RequestId, rivals: Vec<DpRank>) -> Result<Option<DpRank>> {
        let Some((&chosen, &attempt)) = self.offers.iter().max_by_key(|(_, attempt)| **attempt) else {
            return Ok(None);
        };
        for group in rivals.into_iter().filter(|&group| group != chosen) {
            match self.histories.get(&group) {
                Some(&theirs) if theirs == Some(attempt) => {
                    return Err(ambiguous(request, "was offered by two attention-DP groups"));
                }
                None if !self.failures.contains_key(&group) => return Ok(None),
                _ => {}
            }
        }
        Ok(Some(chosen))
    }
}
