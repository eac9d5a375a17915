//! What the context engine has offered for one request: its slices, their pages and the aux.

use std::sync::Arc;

use super::coverage::{Coverage, join};
use super::tx_pages::SourcePages;
use crate::cache::{Occupancy, Pages};
use crate::planner::{Area, Wanted};
use crate::request::{Aux, KvSlice, RequestId};
use crate::{Result, ensure};

const MAX_SLICES: usize = 1 << 20;

struct Slice {
    area: Area,
    pages: Pages,
    ready: bool,
}

/// It outlives attempts, so that a late or a second receiver gets everything from the start.
pub(crate) struct Source {
    pub(super) aux: Option<Aux>,
    pub(super) coverage: Coverage,
    /// It is dropped before the pages, whose pins may hand them to the next request.
    held: SourcePages,
    pages: Pages,
    slices: Vec<Slice>,
    closed: bool,
    /// For each layer group, the positions at which some slice has brought a page.
    pinned: Vec<Vec<bool>>,
    pub(super) pinned_pages: usize,
}

impl Source {
    pub fn new(request: RequestId, pages: Pages, occupancy: &Arc<Occupancy>) -> Result<Self> {
        Wanted::all(pages.tokens()).check()?;
        let mut held = SourcePages::new(request, pages.tokens(), occupancy);
        if !pages.blocks().is_empty() {
            held.add(&pages, &(0..pages.tokens()))?;
        }
        let mut source = Self {
            aux: None,
            coverage: Coverage::default(),
            pages: pages.clone(),
            held,
            slices: Vec::new(),
            closed: false,
            pinned: Vec::new(),
            pinned_pages: 0,
        };
        source.pin(&pages);
        Ok(source)
    }

    /// Whether prefill has offered anything.
    pub(super) fn has_begun(&self) -> bool {
        self.closed || !self.slices.is_empty()
    }

    fn pin(&mut self, pages: &Pages) {
        self.pinned.resize(self.pinned.len().max(pages.blocks().len()), Vec::new());
        for (pinned, list) in self.pinned.iter_mut().zip(pages.blocks()) {
            pinned.resize(pinned.len().max(list.len()), false);
            for (is_pinned, block) in pinned.iter_mut().zip(list) {
                self.pinned_pages += usize::from(block.is_some() && !*is_pinned);
                *is_pinned |= block.is_some();
            }
        }
    }

    /// Whether `pages` could hold another prompt of the same length.
    pub(super) fn has_lookalike_in(&self, pages: &Pages) -> bool {
        let has_pages = pages.lists.pages() > 0;
        let is_same = has_pages && pages.blocks() == self.pages.blocks();
        pages.tokens() == self.prompt_tokens() && !is_same
    }

    pub(super) fn prompt_tokens(&self) -> u32 {
        self.pages.tokens()
    }

    /// Adds a slice, and gives its number unless it is empty.
    pub(super) fn push(&mut self, slice: &KvSlice) -> Result<Option<usize>> {
        ensure!(!self.closed, Invalid, "a slice cannot follow the last one");
        ensure!(self.slices.len() < MAX_SLICES, Exhausted, "a request has at most {MAX_SLICES} slices");
        let mut area = slice.area.clone();
        let prompt_tokens = self.prompt_tokens();
        if area.tokens.end == Area::ALL.tokens.end {
            area.tokens.end = prompt_tokens;
        }
        ensure!(
            area.tokens.start <= area.tokens.end && area.tokens.end <= prompt_tokens,
            Invalid,
            "a slice of tokens {:?} does not lie within the prompt, which has {prompt_tokens}",
            slice.area.tokens
        );
        let mut number = None;
        if !area.is_empty() {
            let pages = slice.pages.as_ref().unwrap_or(&self.pages);
            let Area { tokens, layers } = &area;
            let from_here_on = Area { tokens: tokens.start..u32::MAX, layers: layers.clone() };
            ensure!(
                !self.coverage.touches(&from_here_on),
                Invalid,
                "a slice of tokens {tokens:?} repeats or precedes an earlier one; send each layer's tokens once, in order"
            );
            self.held.add(pages, tokens)?;
            self.coverage.add(area.clone())?;
            number = Some(self.slices.len());
            let pages = pages.clone();
            // The layers of one chunk all bring the same lists.
            let last_pages = self.slices.last().map_or(&self.pages, |last| &last.pages);
            if !pages.lists.is_same(&last_pages.lists) {
                self.pin(&pages);
            }
            self.slices.push(Slice { area, pages, ready: slice.after.is_none() });
        }
        self.closed = slice.last;
        Ok(number)
    }

    pub(super) fn finish(&mut self, aux: Aux) -> Result<()> {
        aux.check()?;
        ensure!(self.aux.is_none(), Invalid, "the request was finished twice");
        (self.closed, self.aux) = (true, Some(aux));
        Ok(())
    }

    pub(super) fn mark_ready(&mut self, number: usize) {
        if let Some(slice) = self.slices.get_mut(number) {
            slice.ready = true;
        }
    }

    /// The ready slices from number `*next` on, joined while they make one area in the same pages.
    pub(super) fn take_ready(&self, next: &mut usize) -> Option<(Area, &Pages)> {
        let mut ready = self.slices[*next..].iter().take_while(|slice| slice.ready);
        let first = ready.next()?;
        let mut area = first.area.clone();
        *next += 1;
        for slice in ready.take_while(|slice| slice.pages.lists.is_same(&first.pages.lists)) {
            let Some(joined) = join(&area, &slice.area) else { break };
            (area, *next) = (joined, *next + 1);
        }
        Some((area, &first.pages))
    }

    /// Whether a receiver that has taken `taken` slices will get no more.
    pub(super) fn is_exhausted(&self, taken: usize) -> bool {
        self.closed && taken == self.slices.len()
    }
}
