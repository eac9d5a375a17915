//! The pages that a sending session may read, held so that nothing is received into them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::cache::{Blocks, Hold, Occupancy, Page, Pages};
use crate::model::LifeCycle;
use crate::planner::Wanted;
use crate::request::RequestId;
use crate::{Result, ensure};

pub(super) struct SourcePages {
    prompt_tokens: u32,
    hold: Hold,
    /// The block that each held page has.
    ordinals: HashMap<Page, u32>,
    /// The last lists and tokens that were added. The slices of one chunk's layers all have the same.
    last: Option<(Blocks, Range<u32>)>,
}

impl SourcePages {
    pub fn new(request: RequestId, prompt_tokens: u32, occupancy: &Arc<Occupancy>) -> Self {
        Self { prompt_tokens, hold: Hold::new(occupancy, request), ordinals: HashMap::new(), last: None }
    }

    /// Holds those of `pages` that a receiver could want of `tokens`. After an error it holds no more than before.
    pub fn add(&mut self, pages: &Pages, tokens: &Range<u32>) -> Result<()> {
        if let Some((lists, held)) = &self.last
            && lists.is_same(&pages.lists)
            && held.start <= tokens.start
            && tokens.end <= held.end
        {
            return Ok(());
        }
        let mut fresh = Vec::new();
        if let Err(error) = self.note(pages, tokens, &mut fresh).and_then(|()| self.hold.read(&fresh)) {
            for page in &fresh {
                self.ordinals.remove(page);
            }
            return Err(error);
        }
        self.last = Some((pages.lists.clone(), tokens.clone()));
        Ok(())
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
                _ => tokens.start / size..tokens.end.div_ceil(size),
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
