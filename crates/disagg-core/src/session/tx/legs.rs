//! A sending session's legs, with running counts for each attempt.
//!
//! Most inputs concern one leg. Only the legs that were touched are looked at again, so that a request's cost grows
//! with the number of its receivers and not with the square of that.

use std::collections::{BTreeMap, BTreeSet};

use super::leg::{Attempt, TxLeg};
use crate::session::{PeerId, Serial};
use crate::topology::RankId;

/// A connection, and the serial of the receiving session there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LegId {
    pub peer: PeerId,
    pub serial: Serial,
}

/// How far a receiver has come. Each implies those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Milestone {
    Claimed,
    Granted,
    Landed,
    Received,
}

impl Milestone {
    const ALL: [Self; 4] = [Self::Claimed, Self::Granted, Self::Landed, Self::Received];
}

struct Entry {
    leg: TxLeg,
    /// What the tally has for it. A stopped leg counts for nothing.
    counted: Option<Milestone>,
}

struct Tally {
    /// Its legs, stopped or not.
    legs: usize,
    /// The ranks that must come.
    expected: BTreeSet<RankId>,
    /// For each milestone, the expected ranks that have reached it, and by how many legs.
    reached: [BTreeMap<RankId, usize>; 4],
}

#[derive(Default)]
pub(super) struct Legs {
    entries: BTreeMap<LegId, Entry>,
    tallies: BTreeMap<Attempt, Tally>,
    /// Those that have been lent out since the last [`prune`](Self::prune).
    touched: BTreeSet<LegId>,
}

impl Legs {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn contains(&self, id: LegId) -> bool {
        self.entries.contains_key(&id)
    }

    /// How many attempts have a leg.
    pub fn attempts(&self) -> usize {
        self.tallies.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &TxLeg> {
        self.entries.values().map(|entry| &entry.leg)
    }

    pub fn insert(&mut self, id: LegId, leg: TxLeg) {
        let tally = self.tallies.entry(leg.attempt()).or_insert_with(|| Tally {
            legs: 0,
            expected: leg.pairing.receivers.iter().copied().collect(),
            reached: Default::default(),
        });
        tally.legs += 1;
        self.entries.insert(id, Entry { leg, counted: None });
        self.touched.insert(id);
    }

    pub fn get_mut(&mut self, id: LegId) -> Option<&mut TxLeg> {
        let entry = self.entries.get_mut(&id)?;
        self.touched.insert(id);
        Some(&mut entry.leg)
    }

    /// The legs that pass `test`.
    pub fn select(&mut self, test: impl Fn(&TxLeg) -> bool) -> impl Iterator<Item = &mut TxLeg> {
        let touched = &mut self.touched;
        self.entries.iter_mut().filter(move |(_, entry)| test(&entry.leg)).map(move |(&id, entry)| {
            touched.insert(id);
            &mut entry.leg
        })
    }

    /// Has every leg looked at again, after a change to what they all depend on.
    pub fn touch_all(&mut self) {
        self.touched.extend(self.entries.keys());
    }

    pub fn for_each_touched(&mut self, mut visit: impl FnMut(&mut TxLeg)) {
        for id in &self.touched {
            if let Some(entry) = self.entries.get_mut(id) {
                visit(&mut entry.leg);
            }
        }
    }

    /// Brings the counts up to date.
    pub fn recount(&mut self) {
        for id in &self.touched {
            let Some(Entry { leg, counted }) = self.entries.get_mut(id) else { continue };
            let Some(tally) = self.tallies.get_mut(&leg.attempt()) else { continue };
            let before = std::mem::replace(counted, leg.milestone());
            tally.change(leg.pairing.rank, before, *counted);
        }
    }

    /// Recounts, and forgets the legs that have stopped and read the source no more.
    pub fn prune(&mut self) {
        self.recount();
        for id in std::mem::take(&mut self.touched) {
            let Some(Entry { leg, .. }) = self.entries.get(&id) else { continue };
            if !leg.is_stopped() || leg.is_writing() {
                continue;
            }
            let attempt = leg.attempt();
            self.entries.remove(&id);
            let Some(tally) = self.tallies.get_mut(&attempt) else { continue };
            tally.legs -= 1;
            if tally.legs == 0 {
                self.tallies.remove(&attempt);
            }
        }
    }

    /// An attempt in which every rank that must come has reached `milestone`, as of the last count.
    pub fn attempt_at(&self, milestone: Milestone) -> Option<Attempt> {
        let has_all = |tally: &Tally| tally.reached[milestone as usize].len() == tally.expected.len();
        self.tallies.iter().find(|(_, tally)| has_all(tally)).map(|(&attempt, _)| attempt)
    }

    pub fn have_all(&self, milestone: Milestone) -> bool {
        self.attempt_at(milestone).is_some()
    }
}

impl Tally {
    fn change(&mut self, rank: RankId, before: Option<Milestone>, after: Option<Milestone>) {
        if before == after || !self.expected.contains(&rank) {
            return;
        }
        for (milestone, ranks) in Milestone::ALL.into_iter().zip(&mut self.reached) {
            let legs = ranks.entry(rank).or_default();
            *legs += usize::from(after >= Some(milestone));
            *legs -= usize::from(before >= Some(milestone));
            if *legs == 0 {
                ranks.remove(&rank);
            }
        }
    }
}
