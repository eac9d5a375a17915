//! What the context engine has offered for one request: its slices, their pages and the aux.

use std::sync::Arc;

use super::pages::{SliceHold, SourcePages};
use crate::cache::{Occupancy, Pages};
use crate::planner::{Area, Wanted};
use crate::request::{Aux, History, HistoryOutline, KvSlice, RequestId};
use crate::session::Trigger;
use crate::session::coverage::{Coverage, join};
use crate::{Latch, Result, ensure};

const MAX_SLICES: usize = 1 << 20;

struct Slice {
    area: Area,
    pages: Pages,
    ready: bool,
    /// It is there until the slice is ready, if a stream can wait for its signal.
    trigger: Option<Trigger>,
}

/// It outlives attempts, so that a late or a second receiver gets everything from the start.
pub(crate) struct Source {
    pub(super) aux: Option<Aux>,
    pub(super) coverage: Coverage,
    /// It is there if a receiver may take any prefix.
    history: Option<History>,
    /// It is dropped before the pages, whose pins may hand them to the next request.
    held: SourcePages,
    pages: Pages,
    slices: Vec<Slice>,
    closed: bool,
    pub(super) pinned_pages: usize,
}

/// A request's pages, which have been looked at one by one. That is done before the node is locked.
pub struct HeldSource {
    /// The node reports a fault of the pages only once it has found none with the request.
    pub(crate) source: Result<Source>,
    pub(crate) pages: Pages,
}

impl HeldSource {
    /// Checks the pages, and holds them for `request`.
    pub fn new(request: RequestId, pages: Pages, occupancy: &Arc<Occupancy>) -> Self {
        Self { source: Source::new(request, pages.clone(), occupancy), pages }
    }

    /// Lets a receiver take any prefix of `tokens`, whose cache the pages hold. Gives what to tell it of them.
    ///
    /// # Errors
    /// If the pages are for another number of tokens.
    pub fn offer_prefixes(&mut self, tokens: &[u32]) -> Result<HistoryOutline> {
        let held = self.pages.tokens();
        ensure!(
            tokens.len() == held as usize,
            Invalid,
            "the history has {} tokens, but its pages are for {held}",
            tokens.len()
        );
        let history = History::new(tokens);
        let outline = history.outline();
        if let Ok(source) = &mut self.source {
            source.history = Some(history);
        }
        Ok(outline)
    }
}

impl Source {
    fn new(request: RequestId, pages: Pages, occupancy: &Arc<Occupancy>) -> Result<Self> {
        Wanted::all(pages.tokens()).check()?;
        let held = SourcePages::new(request, pages.tokens(), occupancy);
        let mut pinned_pages = 0;
        if !pages.blocks().is_empty() {
            pinned_pages = held.hold_for(&pages, 0..pages.tokens()).take()?;
        }
        Ok(Self {
            aux: None,
            coverage: Coverage::default(),
            history: None,
            held,
            pages,
            slices: Vec::new(),
            closed: false,
            pinned_pages,
        })
    }

    /// Whether prefill has offered anything.
    pub(super) fn has_begun(&self) -> bool {
        self.closed || !self.slices.is_empty()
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

    pub fn is_history(&self) -> bool {
        self.history.is_some()
    }

    /// Checks that a prompt of `theirs` tokens is ours or, for a history, begins it. `receiver` is what a refusal calls
    /// its rank.
    pub(super) fn check_prompt(&self, theirs: u32, hash: Option<&str>, receiver: &str) -> Result<()> {
        let ours = self.prompt_tokens();
        let Some(history) = &self.history else {
            ensure!(
                ours == theirs,
                Mismatch,
                "the prompt has {ours} tokens on the context side and {theirs} on {receiver}"
            );
            return Ok(());
        };
        ensure!(theirs <= ours, Mismatch, "the history has {ours} tokens, but {receiver} wants {theirs}");
        ensure!(
            hash.is_some(),
            Mismatch,
            "{receiver} must say which tokens it wants of a history, by with_prompt"
        );
        ensure!(
            history.hash_of(theirs).as_deref() == hash,
            Mismatch,
            "the history does not begin with the {theirs} tokens that {receiver} wants"
        );
        Ok(())
    }

    /// Checks a slice, and says what must be held for it.
    pub fn prepare(&self, slice: &KvSlice) -> Result<Option<SliceHold>> {
        Ok(self.hold_for(slice, &self.area_of(slice)?))
    }

    /// Adds a slice, and gives its number unless it is empty.
    pub(super) fn push(&mut self, slice: &KvSlice) -> Result<Option<usize>> {
        let area = self.area_of(slice)?;
        if let Some(hold) = self.hold_for(slice, &area) {
            self.pinned_pages = hold.take()?;
        }
        let mut number = None;
        if !area.is_empty() {
            self.coverage.add(area.clone())?;
            number = Some(self.slices.len());
            let pages = slice.pages.as_ref().unwrap_or(&self.pages).clone();
            let event = slice.after.clone().filter(|signal| signal.stream_event().is_some());
            let trigger = event.map(|signal| Trigger { signal, fired: Latch::default() });
            self.slices.push(Slice { area, pages, ready: slice.after.is_none(), trigger });
        }
        self.closed = slice.last;
        Ok(number)
    }

    /// What a slice covers, if it may come next.
    fn area_of(&self, slice: &KvSlice) -> Result<Area> {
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
            "a slice of tokens {} to {} does not lie within the prompt, which has {prompt_tokens}",
            area.tokens.start,
            area.tokens.end
        );
        let from_here_on = Area { tokens: area.tokens.start..u32::MAX, layers: area.layers.clone() };
        ensure!(
            area.is_empty() || !self.coverage.touches(&from_here_on),
            Invalid,
            "a slice of tokens {} to {} repeats or precedes an earlier one; send each layer's tokens once, in order",
            area.tokens.start,
            area.tokens.end
        );
        if !area.is_empty() {
            self.coverage.check_room()?;
        }
        Ok(area)
    }

    fn hold_for(&self, slice: &KvSlice, area: &Area) -> Option<SliceHold> {
        let is_held_since_opening = slice.pages.is_none() && !self.pages.blocks().is_empty();
        if area.is_empty() || is_held_since_opening {
            return None;
        }
        Some(self.held.hold_for(slice.pages.as_ref().unwrap_or(&self.pages), area.tokens.clone()))
    }

    pub(super) fn finish(&mut self, aux: Aux) -> Result<()> {
        aux.check()?;
        ensure!(self.aux.is_none(), Invalid, "the request was finished twice");
        self.closed = true;
        self.aux = Some(aux);
        Ok(())
    }

    pub(super) fn mark_ready(&mut self, number: usize) {
        if let Some(slice) = self.slices.get_mut(number) {
            slice.ready = true;
            if let Some(trigger) = slice.trigger.take() {
                trigger.fired.set();
            }
        }
    }

    /// The next ready slices, joined while they make one area in the same pages.
    pub(super) fn take_ready(&self, cursor: &mut Cursor) -> Option<(Area, &Pages)> {
        let earlier_end = cursor.ends.get(cursor.takes).copied();
        let end = earlier_end.unwrap_or(self.slices.len());
        let next = &mut cursor.next;
        let mut ready = self.slices[*next..end].iter().take_while(|slice| slice.ready);
        let first = ready.next()?;
        let mut area = first.area.clone();
        *next += 1;
        for slice in ready.take_while(|slice| slice.pages.lists.is_same(&first.pages.lists)) {
            let Some(joined) = join(&area, &slice.area) else { break };
            area = joined;
            *next += 1;
        }
        if earlier_end.is_none() {
            cursor.ends.push(cursor.next);
        }
        cursor.takes += 1;
        Some((area, &first.pages))
    }

    /// The next slice, if a copy can be armed behind its signal. The cursor must not have been rewound.
    pub(super) fn take_to_arm(&self, cursor: &mut Cursor) -> Option<(Area, &Pages, Trigger)> {
        let slice = self.slices.get(cursor.next)?;
        let trigger = slice.trigger.clone()?;
        cursor.next += 1;
        cursor.ends.push(cursor.next);
        cursor.takes += 1;
        Some((slice.area.clone(), &slice.pages, trigger))
    }

    /// Whether the receiver at `cursor` will get no more slices.
    pub(super) fn is_exhausted(&self, cursor: &Cursor) -> bool {
        self.closed && cursor.next == self.slices.len()
    }
}

/// How far one receiver has come through the slices.
#[derive(Default)]
pub(super) struct Cursor {
    next: usize,
    takes: usize,
    /// Where each take has ended. After a rewind the slices are joined in the same way, since the receiver knows them so.
    ends: Vec<usize>,
}

impl Cursor {
    pub fn is_at_start(&self) -> bool {
        self.next == 0
    }

    pub fn rewound(self) -> Self {
        Self { ends: self.ends, ..Self::default() }
    }
}
