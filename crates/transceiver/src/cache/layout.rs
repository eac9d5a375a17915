//! Lays a rank's buffers out in pools of slots.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use disagg_core::cache::{LayerGroup, PageTable, Placement, Strides};
use disagg_core::model::{Buffer, LifeCycle, Model, Role};
use disagg_core::topology::{Holding, Split};
use disagg_core::{Error, Result, error};

/// How a [`KvCacheManager`](crate::KvCacheManager) arranges its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// TensorRT-LLM's manager v2: a block of all equal-sized buffers of a layer group is one slot. Inside a
    /// buffer, heads come before tokens (HND).
    #[default]
    V2,
    /// As `V2`, but with tokens before heads (NHD).
    V2Nhd,
    /// A pool for each buffer of each layer, HND.
    Layers,
    /// A pool for each buffer of each layer, NHD.
    LayersNhd,
    /// The first PagedAttention kernel's, as in mistral.rs and candle-vllm. Each buffer has a pool: keys as
    /// `[blocks, heads, dim/x, tokens, x]`, where `x` values take 16 bytes, and values as `[blocks, heads, dim, tokens]`.
    /// Any other buffer is HND.
    PagedAttention,
}

const KEY_PART_BYTES: u64 = 16;

impl Layout {
    const NAMES: [(Self, &str); 5] = [
        (Self::V2, "v2"),
        (Self::V2Nhd, "v2-nhd"),
        (Self::Layers, "layers"),
        (Self::LayersNhd, "layers-nhd"),
        (Self::PagedAttention, "paged-attention"),
    ];

    fn coalesces(self) -> bool {
        matches!(self, Self::V2 | Self::V2Nhd)
    }

    fn strides(self, buffer: &Buffer, slot_bytes: u64, heads: u64, tokens: u64) -> Strides {
        let row = buffer.row_bytes();
        let in_parts = |bytes| Strides::new(slot_bytes, tokens * row, bytes).row_parts(bytes, tokens * bytes);
        match self {
            Self::V2Nhd | Self::LayersNhd => Strides::new(slot_bytes, row, heads * row),
            Self::PagedAttention if buffer.role == Role::KEY && row.is_multiple_of(KEY_PART_BYTES) => {
                in_parts(KEY_PART_BYTES)
            }
            Self::PagedAttention if buffer.role == Role::VALUE => {
                in_parts(buffer.dtype.bits().div_ceil(8).into())
            }
            _ => Strides::new(slot_bytes, tokens * row, row),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES.iter().find(|(layout, _)| layout == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let spelt = text.trim().to_ascii_lowercase().replace('_', "-");
        let found = Self::NAMES.iter().find(|(_, name)| *name == spelt).map(|(layout, _)| *layout);
        found.ok_or_else(|| {
            error!(
                Invalid,
                "unknown layout {text:?}; use one of {}",
                Self::NAMES.map(|(_, name)| name).join(", ")
            )
        })
    }
}

/// A page table, and the pools behind it.
pub(super) struct Pools {
    pub table: PageTable,
    pub region_bytes: Vec<u64>,
    /// For each layer group, the pool group whose slot ids it draws from.
    pub pool_group_of: Vec<usize>,
}

/// Buffers that share a request's block list.
struct Group<'a> {
    life: LifeCycle,
    split: Split,
    pools: Vec<Pool<'a>>,
}

/// Buffers of one size that share a slot.
struct Pool<'a> {
    buffer_bytes: u64,
    buffers: Vec<&'a Buffer>,
}

/// A compressed block stands for as many tokens as any other, as nearly as its groups allow.
pub(super) fn rows_in_a_block(life: LifeCycle, block_tokens: u32) -> u32 {
    life.rows_after(block_tokens).max(1)
}

/// `blocks` says how many blocks a layer group needs, given its life cycle and the rank's share of them.
pub(super) fn arrange(
    model: &Model,
    holding: &Holding,
    layout: Layout,
    block_tokens: u32,
    blocks: impl Fn(LifeCycle, Split) -> u64,
) -> Result<Pools> {
    let tokens_of = |life| rows_in_a_block(life, block_tokens);
    let groups = layer_groups(model, holding, layout, tokens_of);

    // Layer groups whose slots have the same sizes share their pools, so that either can use what is free.
    let slot_sizes = |group: usize| groups[group].pools.iter().map(Pool::slot_bytes).collect::<Vec<_>>();
    let first_alike =
        |group| (0..group).find(|&other| layout.coalesces() && slot_sizes(other) == slot_sizes(group));
    let pool_group_of: Vec<_> = (0..groups.len()).map(|group| first_alike(group).unwrap_or(group)).collect();

    let mut table = PageTable::default();
    let mut region_bytes = Vec::new();
    let mut first_regions = Vec::new();
    for (group, Group { life, pools, .. }) in groups.iter().enumerate() {
        let sharers = groups.iter().zip(&pool_group_of).filter(|(_, owner)| **owner == pool_group_of[group]);
        let slots =
            sharers.fold(0, |sum: u64, (sharer, _)| sum.saturating_add(blocks(sharer.life, sharer.split)));
        let slots = u32::try_from(slots)
            .map_err(|_| error!(Invalid, "{slots} blocks are more than a pool can number"))?;
        first_regions.push(region_bytes.len());
        if pool_group_of[group] == group {
            region_bytes.extend(pools.iter().map(|pool| pool.slot_bytes().saturating_mul(slots.into())));
        }
        table.groups.push(LayerGroup::paged(*life, tokens_of(*life), slots));
        for (region, pool) in (first_regions[pool_group_of[group]]..).zip(pools) {
            for (position, buffer) in (0..).zip(&pool.buffers) {
                let heads = holding.heads(buffer).len() as u64;
                let strides = layout.strides(buffer, pool.slot_bytes(), heads, tokens_of(*life).into());
                let placement = Placement::new(buffer.layer, buffer.role.clone(), region, strides);
                table
                    .placements
                    .push(placement.at(pool.buffer_bytes.saturating_mul(position)).in_group(group));
            }
        }
    }
    Ok(Pools { table, region_bytes, pool_group_of })
}

/// One group for each life cycle and share of the blocks, in order of first appearance. A group's pools are sorted
/// from the largest slot down.
fn layer_groups<'a>(
    model: &'a Model,
    holding: &Holding,
    layout: Layout,
    tokens_of: impl Fn(LifeCycle) -> u32,
) -> Vec<Group<'a>> {
    let mut groups: Vec<Group> = Vec::new();
    for buffer in model.buffers().iter().filter(|buffer| !holding.heads(buffer).is_empty()) {
        let split = holding.blocks_of(buffer);
        let fits = |group: &Group| group.life == buffer.life && group.split == split;
        let group = groups.iter().position(fits).unwrap_or_else(|| {
            groups.push(Group { life: buffer.life, split, pools: Vec::new() });
            groups.len() - 1
        });
        let buffer_bytes = (buffer.row_bytes() * holding.heads(buffer).len() as u64)
            .saturating_mul(tokens_of(buffer.life).into());
        let pools = &mut groups[group].pools;
        match pools.iter_mut().find(|pool| layout.coalesces() && pool.buffer_bytes == buffer_bytes) {
            Some(pool) => pool.buffers.push(buffer),
            None => pools.push(Pool { buffer_bytes, buffers: vec![buffer] }),
        }
    }
    for group in &mut groups {
        group.pools.sort_by_key(|pool| Reverse(pool.slot_bytes()));
    }
    groups
}

impl Pool<'_> {
    fn slot_bytes(&self) -> u64 {
        self.buffer_bytes.saturating_mul(self.buffers.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use disagg_core::model::DType;

    use super::*;

    /// NVFP4, 4 heads of 128, with a window on every odd layer.
    fn pools(layers: u32) -> Pools {
        let life = |layer| {
            if layer % 2 == 1 { LifeCycle::Window { tokens: 128, sinks: 0 } } else { LifeCycle::Full }
        };
        let buffers = (0..layers).flat_map(|layer| {
            Buffer::attention(layer, 4, 128, DType::Nvfp4).map(|buffer| buffer.life(life(layer)))
        });
        arrange(&Model::new(layers, buffers).unwrap(), &Holding::layers(0..layers), Layout::V2, 32, |_, _| 5)
            .unwrap()
    }

    #[test]
    fn equal_layer_groups_share_coalesced_pools() {
        let Pools { table, region_bytes, pool_group_of } = pools(4);
        assert_eq!((region_bytes, pool_group_of), (vec![10 * 32768, 10 * 4096], vec![0, 0]));
        let address = |role: Role| {
            let placement = table
                .placements
                .iter()
                .find(|placement| (placement.layer, &placement.role) == (2, &role))
                .unwrap();
            (placement.region, placement.address(5, 0, 0))
        };
        assert_eq!(address(Role::VALUE), (0, 188_416));
        assert_eq!(address(Role::VALUE.block_scale()), (1, 23_552));
    }

    #[test]
    fn unequal_layer_groups_have_pools_of_their_own() {
        let Pools { region_bytes, pool_group_of, .. } = pools(5);
        assert_eq!(
            (region_bytes, pool_group_of),
            (vec![5 * 49152, 5 * 6144, 5 * 32768, 5 * 4096], vec![0, 1])
        );
    }
}
