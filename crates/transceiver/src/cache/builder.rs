//! The shape and size of a manager-v2 cache.

use disagg_core::cache::Description;
use disagg_core::model::{LifeCycle, Model};
use disagg_core::planner::Wanted;
use disagg_core::topology::{Holding, Rank, Split};
use disagg_core::{Result, ensure};
use disagg_memory::{Device, Region};

use super::layout::{Layout, Pools, arrange, rows_in_a_block};
use super::manager::live_ordinals;
use super::{KvCache, KvCacheManager};

/// The allocator keeps 8 bytes for each page.
const MAX_PAGES: u64 = 1 << 27;

/// Builds a [`KvCacheManager`]. Only its capacity has no default.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheBuilder {
    model: Model,
    holding: Result<Holding>,
    device: Device,
    layout: Layout,
    block_tokens: u32,
    tokens: u32,
    requests: u32,
    tokens_are_per_request: bool,
}

impl CacheBuilder {
    pub(super) fn new(model: &Model) -> Self {
        Self {
            model: model.clone(),
            holding: Rank::default().holding(model),
            device: Device::Host,
            layout: Layout::V2,
            block_tokens: 32,
            tokens: 0,
            requests: 16,
            tokens_are_per_request: false,
        }
    }

    /// Holds this rank's part of the model. The default is the whole.
    pub fn rank(self, rank: Rank) -> Self {
        Self { holding: rank.holding(&self.model), ..self }
    }

    /// Holds a part that no [`Rank`] describes.
    pub fn holding(self, holding: Holding) -> Self {
        Self { holding: holding.check().map(|()| holding), ..self }
    }

    /// Where the pools are. The default is the host.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How they are arranged. The default is [`Layout::V2`].
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The tokens in a block. The default is 32.
    pub fn block_tokens(self, block_tokens: u32) -> Self {
        Self { block_tokens, ..self }
    }

    /// Makes room for this many tokens in every layer, over all requests.
    pub fn capacity_tokens(self, tokens: u32) -> Self {
        Self { tokens, tokens_are_per_request: false, ..self }
    }

    /// Makes room for the per-request state of this many requests. The default is 16.
    pub fn max_requests(self, requests: u32) -> Self {
        Self { requests, ..self }
    }

    /// Instead makes room for exactly `requests` [allocations](KvCacheManager::allocate) of `tokens` tokens,
    /// in which windowed layers keep only their window.
    pub fn capacity_prompts(self, requests: u32, tokens: u32) -> Self {
        Self { requests, tokens, tokens_are_per_request: true, ..self }
    }

    /// The page table and the pools' sizes, without allocating them.
    ///
    /// # Errors
    /// If the rank, the block size or the capacity is impossible.
    pub fn describe(&self) -> Result<Description> {
        self.arrange().map(|(description, _)| description)
    }

    /// Allocates the pools, so that peers on this host can map them.
    ///
    /// # Errors
    /// As for [`describe`](Self::describe), or if they do not fit on the device or have over 2^27 pages.
    pub fn build(self) -> Result<KvCacheManager> {
        let (description, pool_group_of) = self.arrange()?;
        let pages: u64 = description.table().groups.iter().map(|group| u64::from(group.blocks)).sum();
        ensure!(
            pages <= MAX_PAGES,
            Exhausted,
            "a cache has at most {MAX_PAGES} pages, not {pages}; use larger blocks"
        );
        let needed = description.region_bytes().iter().sum();
        self.device.check_room(needed).map_err(|error| error.context("the cache"))?;
        let regions = description
            .region_bytes()
            .iter()
            .map(|&bytes| Region::allocate(self.device, bytes))
            .collect::<Result<_>>()?;
        Ok(KvCacheManager::new(KvCache::described(description, regions, true)?, pool_group_of))
    }

    /// The description, and for each layer group the pool group whose slot ids it draws from.
    fn arrange(&self) -> Result<(Description, Vec<usize>)> {
        let holding = self.holding.clone()?;
        let block_tokens = self.block_tokens;
        ensure!(block_tokens > 0, Invalid, "a block holds at least one token");
        ensure!(
            self.tokens > 0 && self.requests > 0,
            Invalid,
            "the cache has no capacity; give it some tokens and requests"
        );
        if self.tokens_are_per_request {
            Wanted::all(self.tokens).check()?;
        }
        let blocks = |life, split: Split| match life {
            LifeCycle::PerRequest => self.requests.into(),
            _ if self.tokens_are_per_request => {
                let live =
                    live_ordinals(life, rows_in_a_block(life, block_tokens), split, self.tokens, self.tokens);
                live.filter(|live| *live).count().max(1) as u64 * u64::from(self.requests)
            }
            _ => {
                let blocks = life.rows_after(self.tokens).div_ceil(rows_in_a_block(life, block_tokens));
                blocks.max(1).div_ceil(split.of.max(1)).into()
            }
        };
        let Pools { table, region_bytes, pool_group_of } =
            arrange(&self.model, &holding, self.layout, block_tokens, blocks)?;
        Ok((Description::new(self.model.clone(), holding, table, region_bytes)?, pool_group_of))
    }
}
