//! The pages that a sending session may read, held so that nothing is received into them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use crate::cache::{Blocks, Hold, Occupancy, Page, Pages};
use crate::model::LifeCycle;
use crate::planner::Wanted;
use crate::request::RequestId;
use crate::{Result, ensure};

/// The session owns it. The engine's thread may be adding to it, but holds nothing once this is dropped.
pub(super) struct SourcePages(Arc<Mutex<Option<Held>>>);

/// The pages of one slice, yet to be held.
pub struct SliceHold {
    held: Arc<Mutex<Option<Held>>>,
    pages: Pages,
    tokens: Range<u32>,
}

struct Held {
    prompt_tokens: u32,
    hold: Hold,
    /// The block that each held page has.
    ordinals: HashMap<Page, u32>,
    /// The last lists and tokens that were added. The slices of one chunk's layers all have the same.
    last: Option<(Blocks, Range<u32>)>,
    /// For each layer group, the positions at which some list has had a page.
    pinned: Vec<Vec<bool>>,
    pinned_pages: usize,
}

impl SourcePages {
    pub fn new(request: RequestId, prompt_tokens: u32, occupancy: &Arc<Occupancy>) -> Self {
        Self(Arc::new(Mutex::new(Some(Held {
            prompt_tokens,
            hold: Hold::new(occupancy, request),
            ordinals: HashMap::new(),
            last: None,
            pinned: Vec::new(),
            pinned_pages: 0,
        }))))
    }

    /// What it takes to hold those of `pages` that a receiver could want of `tokens`.
    pub fn hold_for(&self, pages: &Pages, tokens: Range<u32>) -> SliceHold {
        SliceHold { held: self.0.clone(), pages: pages.clone(), tokens }
    }
}

impl Drop for SourcePages {
    fn drop(&mut self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl SliceHold {
    /// Holds the pages, and gives how many the session now pins.
    ///
    /// # Errors
    /// If a page is wrong, or is being received into. The session then holds no more than before.
    pub fn take(self) -> Result<usize> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(held) = &mut *held else { return Ok(0) };
        held.add(&self.pages, &self.tokens)?;
        Ok(held.pinned_pages)
    }
}

impl Held {
    fn add(&mut self, pages: &Pages, tokens: &Range<u32>) -> Result<()> {
        let last_tokens = match &self.last {
            Some((lists, held)) if lists.is_same(&pages.lists) => Some(held.clone()),
            _ => None,
        };
        if last_tokens.as_ref().is_some_and(|held| held.start <= tokens.start && tokens.end <= held.end) {
            return Ok(());
        }
        let mut fresh = Vec::new();
        if let Err(error) = self.note(pages, tokens, &mut fresh).and_then(|()| self.hold.read(&fresh)) {
            for page in &fresh {
                self.ordinals.remove(page);
            }
            return Err(error);
        }
        if last_tokens.is_none() {
            self.count_pins(pages);
        }
        self.last = Some((pages.lists.clone(), tokens.clone()));
        Ok(())
    }

    fn count_pins(&mut self, pages: &Pages) {
        self.pinned.resize(self.pinned.len().max(pages.blocks().len()), Vec::new());
        for (pinned, list) in self.pinned.iter_mut().zip(pages.blocks()) {
            pinned.resize(pinned.len().max(list.len()), false);
            for (is_pinned, block) in pinned.iter_mut().zip(list) {
                self.pinned_pages += usize::from(block.is_some() && !*is_pinned);
                *is_pinned |= block.is_some();
            }
        }
    }

    /// Records each page's block, and lists the pages that are new.
    fn note(&mut self, pages: &Pages, tokens: &Range<u32>, fresh: &mut Vec<Page>) -> Result<()> {
        let occupancy = &self.hold.occupancy;
        occupancy.check(pages)?;
        for (group, paging) in occupancy.cache().pagings() {
            let size = paging.block_tokens;
            let covered = match paging.lives[..] {
                [LifeCycle::PerRequest] if tokens.end == self.prompt_tokens => 0..1,
                [LifeCycle::PerRequest] => 0..0,
                [life, ..] => {
                    life.rows_after(tokens.start) / size..life.rows_after(tokens.end).div_ceil(size)
                }
                [] => 0..0,
            };
            let mut ordinals = paging.ordinals_among(Wanted::all(self.prompt_tokens), covered);
            ordinals.retain(|&ordinal| paging.split.takes(ordinal));
            self.ordinals.reserve(ordinals.len());
            for ordinal in ordinals {
                let Some(page) = pages.page(group, ordinal) else { continue };
                let held = *self.ordinals.entry(page).or_insert_with(|| {
                    fresh.push(page);
                    ordinal
                });
                ensure!(
                    held == ordinal || paging.may_share_a_page(held, ordinal),
                    Invalid,
                    "{page} is given for blocks {held} and {ordinal}"
                );
                ensure!(
                    !occupancy.aliases(page).any(|alias| self.ordinals.contains_key(&alias)),
                    Invalid,
                    "{page} is also given for another layer group, which draws on the same pool"
                );
            }
        }
        Ok(())
    }
}
