//! A part of a request's cache that prefill has written, or soon will have.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::cache::Pages;
use crate::guarded::Guarded;
use crate::planner::Area;

/// Tells when work on a device has finished, without waiting for it: a CUDA event, say.
pub trait Signal: Send + Sync + 'static {
    /// Whether the work is done. It is asked again and again, by the rank's polling thread, so it must not block.
    ///
    /// # Errors
    /// An error, or a panic, fails the request that waits for it.
    fn fired(&self) -> Result<bool>;

    /// The event behind it, if a GPU's stream can wait for that.
    #[doc(hidden)]
    fn stream_event(&self) -> Option<&dyn Any> {
        None
    }
}

impl<T: Signal + ?Sized> Signal for Arc<T> {
    fn fired(&self) -> Result<bool> {
        T::fired(self)
    }

    fn stream_event(&self) -> Option<&dyn Any> {
        T::stream_event(self)
    }
}

/// Some tokens of some layers, ready to send.
///
/// Chunked prefill and layer-by-layer streaming are just several slices. Each layer's tokens must come
/// in order and once. Per-request state goes with the slice that brings its layer's last token.
#[derive(Clone)]
pub struct KvSlice {
    pub(crate) area: Area,
    pub(crate) pages: Option<Pages>,
    pub(crate) after: Option<Arc<dyn Signal>>,
    ready: bool,
    pub(crate) last: bool,
}

impl KvSlice {
    /// Every token of every layer.
    pub fn all() -> Self {
        Self { area: Area::ALL, pages: None, after: None, ready: false, last: false }
    }

    /// Every token of one layer.
    pub fn layer(layer: u32) -> Self {
        Self::all().layers(layer..layer.saturating_add(1))
    }

    /// One prefill chunk of every layer. It need not start or end with a block.
    pub fn chunk(tokens: Range<u32>) -> Self {
        Self::all().tokens(tokens)
    }

    /// No tokens, only the mark that no slice follows.
    pub fn end() -> Self {
        Self::chunk(0..0).last()
    }

    /// Keeps only these tokens.
    #[must_use]
    pub fn tokens(mut self, tokens: Range<u32>) -> Self {
        self.area.tokens = tokens;
        self
    }

    /// Keeps only these layers, numbered in the whole model. Those that the rank lacks are passed over.
    #[must_use]
    pub fn layers(mut self, layers: Range<u32>) -> Self {
        self.area.layers = layers;
        self
    }

    /// Reads from `pages` instead of the session's, for an engine that allocates as prefill advances.
    #[must_use]
    pub fn pages(self, pages: Pages) -> Self {
        Self { pages: Some(pages), ..self }
    }

    /// Holds the slice back until `signal` fires.
    ///
    /// Without one, a slice of GPU memory leaves after all the work that is queued on that GPU when it is sent, on any
    /// stream. Host memory must be in place already.
    #[must_use]
    pub fn after(self, signal: impl Signal) -> Self {
        Self { after: Some(Arc::new(Guarded::new(signal))), ..self }
    }

    /// Says that its bytes are in place, so that it need not wait for a GPU's queued work. A signal still holds it.
    #[must_use]
    pub fn ready(self) -> Self {
        Self { ready: true, ..self }
    }

    /// Whether it has bytes, but neither a signal nor the [`ready`](Self::ready) mark.
    #[doc(hidden)]
    pub fn needs_signal(&self) -> bool {
        !self.ready && self.after.is_none() && !self.area.is_empty()
    }

    /// Its layers and tokens. A range that is not limited ends at `u32::MAX`.
    #[doc(hidden)]
    pub fn area(&self) -> &Area {
        &self.area
    }

    /// Whether it brings pages of its own.
    #[doc(hidden)]
    pub fn has_pages(&self) -> bool {
        self.pages.is_some()
    }

    /// Says that no slice follows, so that the cache can complete ahead of the aux.
    #[must_use]
    pub fn last(self) -> Self {
        Self { last: true, ..self }
    }

    /// Whether it is marked as the last.
    pub fn is_last(&self) -> bool {
        self.last
    }
}

/// The whole prompt, as the only slice.
impl From<Pages> for KvSlice {
    fn from(pages: Pages) -> Self {
        Self::all().pages(pages).last()
    }
}

impl std::fmt::Debug for KvSlice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KvSlice").field("area", &self.area).field("last", &self.last).finish_non_exhaustive()
    }
}
