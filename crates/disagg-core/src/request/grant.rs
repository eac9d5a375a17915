//! The pages that the generation side offers to be written.

use std::sync::Arc;

use super::Signal;
use crate::cache::Pages;
use crate::guarded::Guarded;
use crate::planner::Wanted;

/// Pages to receive into, and the tokens wanted in them.
///
/// Wanted are the sinks, everything from the later of the window's start and the cached prefix to the
/// prompt's end, and all per-request state. The rest of a wanted block is unspecified, and no other
/// block is touched.
#[derive(Clone)]
pub struct Grant {
    pub(crate) pages: Pages,
    pub(crate) wanted: Wanted,
    pub(crate) after: Option<Arc<dyn Signal>>,
    ready: bool,
}

impl Grant {
    /// Wants a prompt as long as `pages` are for.
    pub fn new(pages: Pages) -> Self {
        Self { wanted: Wanted::all(pages.tokens()), pages, after: None, ready: false }
    }

    /// Sets the prompt's length, where the pages have room for more. It must equal the context side's.
    #[must_use]
    pub fn prompt_tokens(mut self, tokens: u32) -> Self {
        self.wanted.prompt_tokens = tokens;
        self
    }

    /// Skips a prefix that this side already has, rounded down to a block. Its blocks may be holes.
    #[must_use]
    pub fn cached_tokens(mut self, tokens: u32) -> Self {
        self.wanted.cached_tokens = tokens;
        self
    }

    /// Holds the grant back until `signal` fires, for pages that queued device work still uses.
    ///
    /// Without one, GPU memory is granted after all the work that is queued on that GPU at the call, on any stream.
    #[must_use]
    pub fn after(self, signal: impl Signal) -> Self {
        Self { after: Some(Arc::new(Guarded::new(signal))), ..self }
    }

    /// Says that nothing queued uses the pages, so that it need not wait for a GPU's work. A signal still holds it.
    #[must_use]
    pub fn ready(self) -> Self {
        Self { ready: true, ..self }
    }

    /// The pages that it offers.
    #[doc(hidden)]
    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// The tokens that it wants in them.
    #[doc(hidden)]
    pub fn wanted(&self) -> Wanted {
        self.wanted
    }

    /// Whether it has neither a signal nor the [`ready`](Self::ready) mark.
    #[doc(hidden)]
    pub fn needs_signal(&self) -> bool {
        !self.ready && self.after.is_none()
    }
}

impl From<Pages> for Grant {
    fn from(pages: Pages) -> Self {
        Self::new(pages)
    }
}

impl std::fmt::Debug for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grant")
            .field("pages", &self.pages)
            .field("wanted", &self.wanted)
            .finish_non_exhaustive()
    }
}
