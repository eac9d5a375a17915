//! A rank's model, holding and page table, checked against one another.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::paging::GroupPaging;
use super::{LayerGroup, PageTable, Placement};
use crate::model::{Buffer, LifeCycle, Model, Role};
use crate::topology::{Holding, Member, Split};
use crate::{Error, Result, ensure, error};

const MAX_GROUPS: usize = 256;
const MAX_REGIONS: usize = 32_768;
const MAX_REGION_BYTES: u64 = 1 << 46;
const MAX_BLOCK_TOKENS: u32 = 1 << 20;
/// The copy kernel indexes one block of one buffer with 32 bits.
const MAX_BLOCK_BYTES: u128 = 1 << 31;

/// All that a peer must know to plan a transfer with a rank. Every address in it lies inside a region.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Description {
    model: Model,
    holding: Holding,
    table: PageTable,
    region_bytes: Vec<u64>,
    /// The position in `table.placements` of each layer and role.
    #[serde(skip)]
    index: BTreeMap<(u32, Role), usize>,
    #[serde(skip)]
    pagings: Vec<GroupPaging>,
}

impl Description {
    /// Checks that `table` places exactly what `holding` holds of `model`, within regions of these sizes.
    ///
    /// # Errors
    /// Names the buffer that is missing, placed twice, out of bounds or overlapping itself. The limits
    /// are 256 groups, 32,768 regions of 64 TiB, 2^20 tokens in a block and 2 GiB in one buffer's block.
    pub fn new(model: Model, holding: Holding, table: PageTable, region_bytes: Vec<u64>) -> Result<Self> {
        holding.check()?;
        ensure!(
            table.groups.len() <= MAX_GROUPS,
            Invalid,
            "a page table has at most {MAX_GROUPS} layer groups"
        );
        ensure!(region_bytes.len() <= MAX_REGIONS, Invalid, "a cache has at most {MAX_REGIONS} regions");
        ensure!(
            region_bytes.iter().all(|bytes| *bytes <= MAX_REGION_BYTES),
            Invalid,
            "a region has at most 64 TiB"
        );
        let mut description =
            Self { model, holding, table, region_bytes, index: BTreeMap::new(), pagings: Vec::new() };
        description.check_groups()?;
        description.index = description.check_placements()?;
        description.pagings = description.find_pagings()?;
        ensure!(
            description.dealt_block_sizes().min() == description.dealt_block_sizes().max(),
            Invalid,
            "context parallelism needs one block size in all layer groups that it deals out"
        );
        Ok(description)
    }

    /// The whole model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// This rank's part of it.
    pub fn holding(&self) -> &Holding {
        &self.holding
    }

    /// Where that part lies.
    pub fn table(&self) -> &PageTable {
        &self.table
    }

    /// The size of each memory region.
    pub fn region_bytes(&self) -> &[u64] {
        &self.region_bytes
    }

    /// Where a buffer lies, if this rank holds it.
    pub fn placement(&self, layer: u32, role: &Role) -> Option<&Placement> {
        self.index.get(&(layer, role.clone())).map(|&at| &self.table.placements[at])
    }

    /// Each buffer that this rank holds, with its place and its group.
    pub fn held(&self) -> impl Iterator<Item = (&Buffer, &Placement, &LayerGroup)> {
        self.table.placements.iter().filter_map(|placement| {
            let buffer = self.model.buffer(placement.layer, &placement.role)?;
            Some((buffer, placement, &self.table.groups[placement.group]))
        })
    }

    /// This rank's line in its instance's roster.
    #[doc(hidden)]
    pub fn member(&self, endpoint: String) -> Member {
        Member {
            endpoint,
            holding: self.holding.clone(),
            block_tokens: self.dealt_block_sizes().next().unwrap_or(1),
        }
    }

    /// The blocks of a layer group that fall to this rank under context parallelism.
    #[doc(hidden)]
    pub fn group_blocks(&self, group: usize) -> Split {
        self.pagings.get(group).map_or(Split::WHOLE, |paging| paging.split)
    }

    /// Each layer group's number and paging.
    pub(crate) fn pagings(&self) -> impl Iterator<Item = (usize, &GroupPaging)> {
        self.pagings.iter().enumerate()
    }

    /// The block sizes of the layer groups that context parallelism deals out.
    fn dealt_block_sizes(&self) -> impl Iterator<Item = u32> {
        self.pagings.iter().filter(|paging| paging.split != Split::WHOLE).map(|paging| paging.block_tokens)
    }

    fn find_pagings(&self) -> Result<Vec<GroupPaging>> {
        let paging = |group: &LayerGroup| GroupPaging {
            block_tokens: group.block_tokens,
            split: self.holding.blocks(group.life),
            lives: Vec::new(),
        };
        let mut pagings: Vec<_> = self.table.groups.iter().map(paging).collect();
        let mut splits = BTreeMap::new();
        let mut lives = BTreeSet::new();
        for (buffer, &Placement { group, .. }, _) in self.held() {
            let split = self.holding.blocks_of(buffer);
            let group_split = *splits.entry(group).or_insert(split);
            ensure!(
                group_split == split,
                Invalid,
                "layer group {group} mixes layers that are kept whole with layers that are dealt out, at {buffer}"
            );
            pagings[group].split = split;
            if !buffer.one_sided && lives.insert((group, buffer.life)) {
                pagings[group].lives.push(buffer.life);
            }
        }
        Ok(pagings)
    }

    fn check_groups(&self) -> Result<()> {
        for (index, &LayerGroup { life, block_tokens, blocks }) in self.table.groups.iter().enumerate() {
            let most = if life == LifeCycle::PerRequest { 1 } else { MAX_BLOCK_TOKENS };
            ensure!(blocks > 0, Invalid, "layer group {index} has no blocks");
            ensure!(
                (1..=most).contains(&block_tokens),
                Invalid,
                "layer group {index} needs 1 to {most} tokens in a block, not {block_tokens}"
            );
        }
        Ok(())
    }

    fn check_placements(&self) -> Result<BTreeMap<(u32, Role), usize>> {
        let mut index = BTreeMap::new();
        let mut starts = BTreeSet::new();
        for (at, placement) in self.table.placements.iter().enumerate() {
            let Placement { layer, role, group, region, offset, .. } = placement;
            let buffer =
                self.model.buffer(*layer, role).filter(|buffer| !self.holding.heads(buffer).is_empty());
            let buffer = buffer.ok_or_else(|| {
                error!(Invalid, "layer {layer} {role} is registered, but this rank does not hold it")
            })?;
            self.check_placement(buffer, placement).map_err(|error| error.context(buffer))?;
            ensure!(
                index.insert((*layer, role.clone()), at).is_none(),
                Invalid,
                "{buffer} is registered twice"
            );
            ensure!(
                starts.insert((group, region, offset)),
                Invalid,
                "{buffer} starts where another buffer of its group does"
            );
        }
        for buffer in self.model.buffers().iter().filter(|buffer| !self.holding.heads(buffer).is_empty()) {
            let registered = index.contains_key(&(buffer.layer, buffer.role.clone()));
            ensure!(
                registered,
                Invalid,
                "the model lists {buffer}, which this rank holds but did not register"
            );
        }
        Ok(index)
    }

    fn check_placement(&self, buffer: &Buffer, placement: &Placement) -> Result<()> {
        let Placement { group, region, strides, .. } = *placement;
        let group =
            self.table.groups.get(group).ok_or_else(|| error!(Invalid, "there is no layer group {group}"))?;
        let size =
            *self.region_bytes.get(region).ok_or_else(|| error!(Invalid, "there is no region {region}"))?;
        let scale = placement.scale.unwrap_or(1.0);
        ensure!(scale.is_finite(), Invalid, "its scale must be a finite number, not {scale}");
        // A group that keeps every token can also hold a buffer that needs only a window of them.
        let keeps_more = group.life == LifeCycle::Full && buffer.life.has_a_row_for_each_token();
        ensure!(
            group.life == buffer.life || keeps_more,
            Invalid,
            "it needs {}, but its group has {}",
            buffer.life,
            group.life
        );

        let (tokens, sub_stride) = strides.sub_block.unwrap_or((group.block_tokens, 0));
        ensure!(
            group.block_tokens.is_multiple_of(tokens),
            Invalid,
            "sub-blocks of {tokens} tokens do not divide its blocks"
        );
        let heads = self.holding.heads(buffer).len() as u32;
        let row = buffer.row_bytes();
        let block_bytes = u128::from(heads) * u128::from(group.block_tokens) * u128::from(row);
        ensure!(block_bytes <= MAX_BLOCK_BYTES, Invalid, "one block of it takes more than 2 GiB");
        ensure!(
            !placement.opaque || tokens == 1 || strides.token == row,
            Invalid,
            "it is opaque, so its token stride must be {row}"
        );

        let parts = strides.parts_of(row);
        ensure!(
            parts.bytes > 0 && row.is_multiple_of(parts.bytes),
            Invalid,
            "parts of {} bytes do not divide its rows of {row}",
            parts.bytes
        );
        ensure!(
            !placement.opaque || strides.parts.is_none(),
            Invalid,
            "it is opaque, so its rows have no parts"
        );

        // Taken from the smallest stride outwards, each axis must step over all that lies inside it.
        let mut axes = [
            (parts.stride, (row / parts.bytes) as u32),
            (strides.token, tokens),
            (strides.head, heads),
            (sub_stride, group.block_tokens / tokens),
            (strides.block, group.blocks),
        ];
        axes.sort_unstable();
        let mut extent = u128::from(parts.bytes);
        for (stride, count) in axes.into_iter().filter(|(_, count)| *count > 1) {
            ensure!(
                u128::from(stride) >= extent,
                Invalid,
                "a stride of {stride} bytes overlaps the {extent} bytes inside it"
            );
            extent += u128::from(stride) * u128::from(count - 1);
        }
        let end = extent + u128::from(placement.offset);
        ensure!(
            end <= u128::from(size),
            Invalid,
            "it ends at byte {end} of region {region}, which has {size}"
        );
        Ok(())
    }
}

#[derive(Deserialize)]
struct Unchecked {
    model: Model,
    holding: Holding,
    table: PageTable,
    region_bytes: Vec<u64>,
}

impl TryFrom<Unchecked> for Description {
    type Error = Error;

    fn try_from(raw: Unchecked) -> Result<Self> {
        Self::new(raw.model, raw.holding, raw.table, raw.region_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Strides;
    use crate::model::DType;

    /// One layer, 2 heads of 16 bytes, 4 blocks of 8 tokens, K and V in a region each.
    fn describe(change: fn(&mut PageTable)) -> Result<Description> {
        let strides = Strides::new(256, 128, 16);
        let placements =
            [Placement::new(0, Role::KEY, 0, strides), Placement::new(0, Role::VALUE, 1, strides)];
        let mut table = PageTable::new([LayerGroup::paged(LifeCycle::Full, 8, 4)], placements);
        change(&mut table);
        Description::new(Model::attention(1, 2, 8, DType::Bf16)?, Holding::layers([0]), table, vec![1024; 2])
    }

    #[test]
    fn a_wrong_page_table_is_refused_with_the_buffers_name() {
        describe(|_| ()).unwrap();
        type Change = fn(&mut PageTable);
        let cases: [(Change, &str); 14] = [
            (
                |table| drop(table.placements.pop()),
                "lists layer 0 value, which this rank holds but did not register",
            ),
            (|table| table.placements[1].role = Role::KEY, "layer 0 key is registered twice"),
            (|table| table.placements[1].layer = 1, "layer 1 value is registered, but"),
            (|table| table.placements[1].region = 0, "layer 0 value starts where another"),
            (|table| table.placements[0].offset = 1, "layer 0 key: it ends at byte 1025 of region 0"),
            (|table| table.placements[0].strides.block = u64::MAX, "layer 0 key: it ends at byte"),
            (|table| table.placements[0].strides.head = 64, "overlaps"),
            (|table| table.placements[0].strides.sub_block = Some((0, 0)), "do not divide"),
            (
                |table| table.placements[0].strides = Strides::new(256, 128, 2).row_parts(0, 16),
                "do not divide its rows",
            ),
            (
                |table| table.placements[0].strides = Strides::new(256, 128, 2).row_parts(3, 16),
                "do not divide its rows",
            ),
            (|table| table.placements[0].strides = Strides::new(256, 128, 2).row_parts(2, 14), "overlaps"),
            (|table| table.placements[0].scale = Some(f32::NAN), "scale must be a finite number, not NaN"),
            (|table| table.placements[0].group = 1, "no layer group 1"),
            (|table| table.groups[0] = LayerGroup::per_request(4), "needs full attention"),
        ];
        for (change, expected) in cases {
            let error = describe(change).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
