//! The stores through which the model writes to, and reads from, a [`KvCacheManager`]'s pages.

use anyhow::{Context, Result};
use disagg_transceiver::{KvCacheManager, Pages, Role};

use crate::{KvShape, KvStore, PlainStore};

/// A context rank's store. The rank computes the whole model, but puts only its own shard in its pages.
pub(super) struct PrefillStore<'a, F> {
    shape: KvShape,
    whole: PlainStore,
    cache: &'a KvCacheManager,
    pages: &'a Pages,
    withheld_layer: Option<u32>,
    on_stored: F,
}

impl<'a, F: FnMut(u32) -> Result<()>> PrefillStore<'a, F> {
    /// `on_stored` is called with each layer that this rank holds, as soon as that is in the pages.
    pub fn new(
        shape: KvShape,
        cache: &'a KvCacheManager,
        pages: &'a Pages,
        withheld_layer: Option<u32>,
        on_stored: F,
    ) -> Self {
        Self { shape, whole: PlainStore::new(shape), cache, pages, withheld_layer, on_stored }
    }
}

impl<F: FnMut(u32) -> Result<()>> KvStore for PrefillStore<'_, F> {
    fn append(&mut self, layer: usize, position: usize, keys: &[f32], values: &[f32]) -> Result<()> {
        self.whole.append(layer, position, keys, values)?;

        let layer = layer as u32;
        let rank = self.cache.description();
        let buffer = rank.model().buffer(layer, &Role::KEY).context("the cache lacks a layer")?;
        let heads = rank.holding().heads(buffer);
        if heads.is_empty() {
            // The layer is another pipeline stage's.
            return Ok(());
        }
        if self.withheld_layer != Some(layer) {
            let ours = heads.start as usize * self.shape.head_size..heads.end as usize * self.shape.head_size;
            for (role, data) in [(Role::KEY, keys), (Role::VALUE, values)] {
                let shard = data.chunks_exact(self.shape.token_len()).flat_map(|token| &token[ours.clone()]);
                self.cache.write(self.pages, layer, &role, position as u32, &to_bytes(shard))?;
            }
        }
        (self.on_stored)(layer)
    }

    fn history(&self, layer: usize, tokens: usize) -> Result<(Vec<f32>, Vec<f32>)> {
        self.whole.history(layer, tokens)
    }
}

/// The store of a rank that holds the whole model: the received pages, and those added to them.
pub(super) struct PagedStore<'a> {
    pub cache: &'a KvCacheManager,
    pub pages: Pages,
}

impl KvStore for PagedStore<'_> {
    /// Beyond the end of the pages, it takes one token at a time.
    fn append(&mut self, layer: usize, position: usize, keys: &[f32], values: &[f32]) -> Result<()> {
        let layer = layer as u32;
        let position = position as u32;
        if position == self.pages.tokens() {
            self.pages = self.cache.advance(&self.pages, position, position + 1)?;
        }
        self.cache.write(&self.pages, layer, &Role::KEY, position, &to_bytes(keys))?;
        Ok(self.cache.write(&self.pages, layer, &Role::VALUE, position, &to_bytes(values))?)
    }

    fn history(&self, layer: usize, tokens: usize) -> Result<(Vec<f32>, Vec<f32>)> {
        let read = |role| self.cache.read(&self.pages, layer as u32, &role, 0..tokens as u32);
        Ok((to_floats(&read(Role::KEY)?), to_floats(&read(Role::VALUE)?)))
    }
}

fn to_bytes<'a>(floats: impl IntoIterator<Item = &'a f32>) -> Vec<u8> {
    floats.into_iter().flat_map(|float| float.to_le_bytes()).collect()
}

pub(super) fn to_floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}
