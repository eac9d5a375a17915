//! The manager-v2 cache: pools of slots, and the pages that requests hold in them.

use std::ops::Deref;
use std::sync::Arc;

use disagg_core::cache::{LayerGroup, Pages, Provenance};
use disagg_core::model::{LifeCycle, Model};
use disagg_core::planner::Wanted;
use disagg_core::topology::Split;
use disagg_core::{Result, ensure, error};

use super::allocator::{Allocator, Need, Pin};
use super::{CacheBuilder, KvCache};

/// A [`KvCache`] that allocates its own pools and pages. Clones share both, and the pools are freed when the
/// last clone, cache and transceiver on them has been dropped.
///
/// A page returns when the last [`Pages`] that holds it is dropped, a session's included, so it cannot be
/// reused while a transfer can reach it. The reuse tree and colder tiers are the engine's business.
#[derive(Clone)]
pub struct KvCacheManager {
    cache: KvCache,
    allocator: Arc<Allocator>,
}

impl KvCacheManager {
    /// Starts describing a cache for `model`.
    pub fn builder(model: &Model) -> CacheBuilder {
        CacheBuilder::new(model)
    }

    pub(super) fn new(cache: KvCache, pool_group_of: Vec<usize>) -> Self {
        let slots = cache.description().table().groups.iter().map(|group| group.blocks);
        Self { allocator: Arc::new(Allocator::new(pool_group_of, slots)), cache }
    }

    /// The pages that a request needs once `tokens` tokens have been computed. Blocks that have left a window,
    /// or that belong to another context-parallel rank, are holes.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the cache is full; nothing is taken then.
    pub fn allocate(&self, tokens: u32) -> Result<Pages> {
        self.pages(&Pages::unallocated(tokens), None, tokens, tokens)
    }

    /// The same request with `history` tokens computed and room for `tokens`: it shares the pages that it
    /// keeps, adds those that it lacks, and lets go of those that have left a window. Start a chunked prefill
    /// from [`Pages::unallocated`].
    ///
    /// # Errors
    /// As for [`allocate`](Self::allocate), or if `pages` are another cache's.
    pub fn advance(&self, pages: &Pages, history: u32, tokens: u32) -> Result<Pages> {
        self.pages(pages, None, history.min(tokens), tokens)
    }

    /// As [`allocate`](Self::allocate), but sharing the whole blocks of the first `cached_tokens` of `prefix`.
    /// A grant of them must [skip](crate::Grant::cached_tokens) that prefix.
    ///
    /// # Errors
    /// As for [`advance`](Self::advance), or if `prefix` lacks one of those blocks.
    pub fn allocate_after(&self, prefix: &Pages, cached_tokens: u32, tokens: u32) -> Result<Pages> {
        self.pages(prefix, Some(cached_tokens), tokens, tokens)
    }

    /// The pages that are free, over all pools.
    pub fn free_pages(&self) -> usize {
        self.allocator.free_slots()
    }

    /// All pages, over all pools.
    pub fn total_pages(&self) -> usize {
        self.allocator.total_slots()
    }

    /// Hands the free pages out in a random order from now on, as a long-running cache does. For benchmarks.
    #[doc(hidden)]
    pub fn shuffle_free_pages(&self, seed: u64) {
        self.allocator.shuffle(seed);
    }

    /// `parent` is shared whole, or only for its first `cached_tokens`.
    fn pages(&self, parent: &Pages, cached_tokens: Option<u32>, history: u32, tokens: u32) -> Result<Pages> {
        Wanted::all(tokens).check()?;
        let is_ours = parent.pin::<Pin>().is_some_and(|pin| Arc::ptr_eq(&pin.allocator, &self.allocator));
        ensure!(is_ours || parent.blocks().is_empty(), Invalid, "the pages are not from this cache");
        let rank = self.description();
        let ordinals =
            |group: &LayerGroup| group.life.rows_after(tokens).div_ceil(group.block_tokens) as usize;
        let entries: usize = rank.table().groups.iter().map(ordinals).sum();
        ensure!(
            entries <= Pages::MAX_BLOCKS,
            Exhausted,
            "{tokens} tokens take {entries} blocks, and a request has at most {}; use larger blocks",
            Pages::MAX_BLOCKS
        );
        let mut needs = Vec::new();
        for (index, group) in rank.table().groups.iter().enumerate() {
            let need = |(ordinal, live): (u32, bool)| {
                let held = parent
                    .blocks()
                    .get(index)
                    .and_then(|list| *list.get(ordinal as usize)?)
                    .map(Need::Shared);
                match cached_tokens {
                    _ if !live => Ok(Need::Nothing),
                    None => Ok(held.unwrap_or(Need::Fresh)),
                    Some(cached)
                        if group.life == LifeCycle::PerRequest
                            || ordinal >= group.life.rows_after(cached) / group.block_tokens =>
                    {
                        Ok(Need::Fresh)
                    }
                    Some(_) => held.ok_or_else(|| {
                        error!(Invalid, "the prefix lacks block {ordinal} of layer group {index}")
                    }),
                }
            };
            let live =
                live_ordinals(group.life, group.block_tokens, rank.group_blocks(index), history, tokens);
            needs.push((0..).zip(live).map(need).collect::<Result<_>>()?);
        }
        let pin = self.allocator.pin(&needs)?;
        let inherited = parent.pin().map_or(0, |parent: &Provenance| parent.shared_prefix);
        let provenance = Provenance {
            cache: self.cache.occupancy.clone(),
            shared_prefix: cached_tokens.unwrap_or(inherited),
        };
        Ok(Pages::new(tokens, pin.lists.clone()).pinned_by(pin).pinned_by(provenance))
    }
}

/// For each block of `tokens` tokens, whether a rank that holds `split` needs it after `history` of them.
pub(super) fn live_ordinals(
    life: LifeCycle,
    block_tokens: u32,
    split: Split,
    history: u32,
    tokens: u32,
) -> impl Iterator<Item = bool> {
    let blocks = life.rows_after(tokens).div_ceil(block_tokens);
    // The blocks after the sinks that lie wholly before the next token's window or chunk.
    let stale = match life {
        LifeCycle::Window { tokens: window, sinks } => {
            sinks.div_ceil(block_tokens)..(history + 1).saturating_sub(window) / block_tokens
        }
        LifeCycle::Chunked { tokens: chunk } => 0..(history - history % chunk) / block_tokens,
        _ => 0..0,
    };
    (0..blocks).map(move |ordinal| split.takes(ordinal) && !stale.contains(&ordinal))
}

impl Deref for KvCacheManager {
    type Target = KvCache;

    fn deref(&self) -> &KvCache {
        &self.cache
    }
}

impl AsRef<KvCache> for KvCacheManager {
    fn as_ref(&self) -> &KvCache {
        &self.cache
    }
}

impl std::fmt::Debug for KvCacheManager {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KvCacheManager").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use disagg_core::ErrorKind;
    use disagg_core::model::{Buffer, DType, Role};
    use disagg_core::topology::Holding;

    use super::*;

    /// A full layer, a layer with a window of 16 and 4 sinks, and a state; blocks of 8.
    fn cache(tokens: u32) -> KvCacheManager {
        let buffers = [
            Buffer::new(0, Role::KEY, DType::Byte, 2).by_head(2),
            Buffer::new(1, Role::KEY, DType::Byte, 3).life(LifeCycle::Window { tokens: 16, sinks: 4 }),
            Buffer::new(2, Role::SSM_STATE, DType::Byte, 5).life(LifeCycle::PerRequest),
        ];
        KvCacheManager::builder(&Model::new(3, buffers).unwrap())
            .block_tokens(8)
            .capacity_tokens(tokens)
            .build()
            .unwrap()
    }

    fn held(pages: &Pages, group: usize) -> Vec<usize> {
        pages.blocks()[group]
            .iter()
            .enumerate()
            .filter_map(|(ordinal, block)| block.map(|_| ordinal))
            .collect()
    }

    #[test]
    fn pages_that_leave_the_window_return_once_no_one_holds_them() {
        let cache = cache(64);
        let prefill = cache.advance(&Pages::unallocated(40), 0, 40).unwrap();
        assert_eq!(held(&prefill, 1), [0, 1, 2, 3, 4]);
        let decode = cache.advance(&prefill, 40, 41).unwrap();
        assert_eq!(held(&decode, 1), [0, 3, 4, 5]);
        assert_eq!(decode.blocks()[0][..5], prefill.blocks()[0]);
        assert_eq!(decode.blocks()[2], prefill.blocks()[2]);
        let free = cache.free_pages();
        drop(prefill);
        assert_eq!(cache.free_pages(), free + 2);
        drop(decode);
        assert_eq!(cache.free_pages(), cache.total_pages());
    }

    #[test]
    fn the_blocks_before_the_next_tokens_chunk_are_not_needed() {
        let live = |history| {
            let life = LifeCycle::Chunked { tokens: 20 };
            Vec::from_iter(live_ordinals(life, 8, Split::WHOLE, history, 32))
        };
        assert_eq!(live(19), [true, true, true, true]);
        assert_eq!(live(20), [false, false, true, true]);
    }

    #[test]
    fn a_prefix_shares_whole_blocks_and_no_state() {
        let cache = cache(64);
        let first = cache.allocate(20).unwrap();
        let second = cache.allocate_after(&first, 20, 22).unwrap();
        let shared = |group: usize| {
            first.blocks()[group].iter().zip(&second.blocks()[group]).filter(|(a, b)| a == b).count()
        };
        assert_eq!([0, 1, 2].map(shared), [2, 2, 0]);
    }

    #[test]
    fn a_full_cache_says_so_and_takes_nothing() {
        let cache = cache(32);
        let _first = cache.allocate(24).unwrap();
        let free = cache.free_pages();
        let error = cache.allocate(9).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted);
        assert!(error.to_string().contains("needs 2 pages of a pool that has 1 of 4 free"), "{error}");
        assert_eq!(cache.free_pages(), free);
    }

    #[test]
    fn a_further_pin_does_not_free_the_pages() {
        let cache = cache(32);
        let pages = cache.allocate(32).unwrap().pinned_by("an engine's own guard");
        assert!(cache.allocate(1).is_err());
        assert_eq!(cache.advance(&pages, 32, 32).unwrap().blocks(), pages.blocks());
    }

    #[test]
    fn an_impossible_holding_is_an_error() {
        let model = Model::attention(1, 2, 8, DType::Bf16).unwrap();
        let all = Holding::layers([0]);
        let [none, beyond] = [0, 3].map(|of| Split { index: 3, of });
        for holding in
            [all.clone().split_heads(none), all.clone().split_blocks(beyond), all.head_range(0..1, 0)]
        {
            let error =
                KvCacheManager::builder(&model).holding(holding).capacity_tokens(8).describe().unwrap_err();
            assert!(error.to_string().contains("empty or out of range"), "{error}");
        }
    }

    #[test]
    fn another_caches_pages_are_refused() {
        assert!(cache(32).advance(&cache(32).allocate(8).unwrap(), 8, 9).is_err());
    }

    #[test]
    fn what_is_written_is_read_back_across_blocks() {
        let cache = cache(32);
        cache.shuffle_free_pages(1);
        let pages = cache.allocate(20).unwrap();
        let bytes = Vec::from_iter(0..60);
        cache.write(&pages, 0, &Role::KEY, 5, &bytes).unwrap();
        assert_eq!(cache.read(&pages, 0, &Role::KEY, 6..20).unwrap(), bytes[4..]);
        assert!(
            cache.read(&pages, 0, &Role::KEY, 0..25).is_err()
                && cache.write(&pages, 0, &Role::KEY, 0, &[0; 3]).is_err()
        );
    }
}
