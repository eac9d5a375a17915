//! A request's pages: block lists, and the pin that keeps their allocator from reusing them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::blocks::{BlockList, Blocks, MAX_BLOCKS};
use crate::guarded::Guarded;

/// Far more than a page table has layer groups.
const MAX_LISTS: usize = 1 << 16;

/// The pages of one request on one rank.
///
/// Clones share one counted pin. Pages from an allocator return to it when the last clone is dropped,
/// and a session keeps a clone for as long as anything can reach them.
#[derive(Clone)]
pub struct Pages {
    tokens: u32,
    pub(crate) lists: Blocks,
    pins: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Pages {
    /// The most entries in all lists together.
    #[doc(hidden)]
    pub const MAX_BLOCKS: usize = MAX_BLOCKS;

    /// Pages for `tokens` tokens, from one list of plain block ids per layer group.
    ///
    /// Nothing pins them: the engine must not reuse them until the session reports their release. A call that
    /// is given more than 2^23 entries in all refuses them.
    pub fn new<List>(tokens: u32, lists: impl IntoIterator<Item = List>) -> Self
    where
        List: IntoIterator<Item: Into<Option<u32>>>,
    {
        // One entry or one list too many is enough to be refused, and an iterator may be endless.
        let mut room = MAX_BLOCKS + 1;
        let collect = |list: List| {
            let list: BlockList = list.into_iter().take(room).map(Into::into).collect();
            room -= list.len();
            list
        };
        let lists = lists.into_iter().take(MAX_LISTS + 1).map(collect).collect();
        Self { tokens, lists, pins: Vec::new() }
    }

    /// No pages yet, for a prompt of `tokens` tokens whose slices will each bring their own.
    pub fn unallocated(tokens: u32) -> Self {
        Self { tokens, lists: Blocks::default(), pins: Vec::new() }
    }

    /// Also keeps `pin` until the last clone is dropped. Its `Drop` may run on any of the transceiver's
    /// threads, so it must be brief, and must not call the transceiver.
    #[must_use]
    pub fn pinned_by(mut self, pin: impl Any + Send + Sync) -> Self {
        self.pins.push(Arc::new(Guarded::new(pin)));
        self
    }

    /// The first pin that is a `T`.
    pub fn pin<T: Any>(&self) -> Option<&T> {
        self.pins.iter().find_map(|pin| pin.downcast_ref::<Guarded<T>>()?.get())
    }

    /// How many tokens the pages are for.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// One list per layer group.
    pub fn blocks(&self) -> &[BlockList] {
        &self.lists
    }
}

impl From<&Pages> for Blocks {
    fn from(pages: &Pages) -> Self {
        pages.lists.clone()
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("tokens", &self.tokens).field("blocks", &self.lists.pages()).finish()
    }
}
