//! Lays a rank's buffers out in memory, in any order of the axes.

use std::collections::BTreeMap;

use disagg_core::cache::{Description, LayerGroup, PageTable, Placement, Strides};
use disagg_core::model::{Buffer, LifeCycle, Model, Role};
use disagg_core::topology::Holding;

/// One direction through a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// From page to page.
    Block,
    /// From buffer to buffer.
    Layer,
    /// From one part of a block to the next.
    SubBlock,
    /// From head to head.
    Head,
    /// From token to token.
    Token,
}

/// How the ranks of an instance arrange their memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layout {
    /// The axes, outermost first.
    pub order: [Axis; 5],
    /// A life cycle has a layer group for each of these block sizes, and deals its layers out to them.
    pub block_tokens: Vec<u32>,
    /// The tokens in a sub-block. It must divide the block sizes.
    pub sub_block: Option<u32>,
    /// Whether paged buffers are opaque. Tokens must then be the innermost axis, without padding.
    pub opaque: bool,
    /// Whether windowed buffers lie in the groups of full attention.
    pub windows_in_full: bool,
    /// Unused bytes after each step along an axis, in the sequence of `order`.
    pub padding: [u64; 5],
    /// Unused bytes before and after each pool.
    pub margin: u64,
    /// The layers are dealt out to this many regions.
    pub regions: u32,
    /// If they are there, keys' and other paged rows are cut into parts of the first size, and values' into parts of the
    /// second, wherever that divides a row. The parts' axis lies just outside that of tokens.
    pub part_bytes: Option<[u64; 2]>,
}

impl Layout {
    /// Coalesced slots in one region, with a head's tokens side by side.
    pub fn hnd(block_tokens: u32) -> Self {
        Self {
            order: [Axis::Block, Axis::Layer, Axis::SubBlock, Axis::Head, Axis::Token],
            block_tokens: vec![block_tokens],
            sub_block: None,
            opaque: false,
            windows_in_full: false,
            padding: [0; 5],
            margin: 0,
            regions: 1,
            part_bytes: None,
        }
    }

    /// Coalesced slots in one region, with a token's heads side by side.
    pub fn nhd(block_tokens: u32) -> Self {
        let order = [Axis::Block, Axis::Layer, Axis::SubBlock, Axis::Token, Axis::Head];
        Self { order, ..Self::hnd(block_tokens) }
    }

    /// Keys as `[heads, dim/x, tokens, x]` and values as `[heads, dim, tokens]`, for elements of this size.
    pub fn paged_attention(block_tokens: u32, element_bytes: u64) -> Self {
        Self { part_bytes: Some([16, element_bytes]), ..Self::hnd(block_tokens).per_layer() }
    }

    /// Gives each buffer a tensor of its own.
    #[must_use]
    pub fn per_layer(mut self) -> Self {
        self.order.sort_by_key(|axis| *axis != Axis::Layer);
        self
    }

    /// A rank with room for prompts of these lengths all at once, and one page to spare.
    pub fn describe(&self, model: &Model, holding: &Holding, prompts: &[u32]) -> Description {
        let mut groups = BTreeMap::<_, BTreeMap<u32, Vec<&Buffer>>>::new();
        for buffer in model.buffers().iter().filter(|buffer| !holding.heads(buffer).is_empty()) {
            let folded = self.windows_in_full && buffer.life.has_a_row_for_each_token();
            let life = if folded { LifeCycle::Full } else { buffer.life };
            let pools = groups
                .entry((life, holding.blocks_of(buffer), buffer.layer as usize % self.block_tokens.len()))
                .or_default();
            pools.entry(buffer.layer % self.regions).or_default().push(buffer);
        }
        let mut table = PageTable::default();
        let mut region_bytes = Vec::new();
        let mut regions = BTreeMap::new();
        for ((life, _, turn), pools) in groups {
            let group = if life == LifeCycle::PerRequest {
                LayerGroup::per_request(prompts.len() as u32 + 1)
            } else {
                let tokens = self.block_tokens[turn];
                let blocks: u32 = prompts.iter().map(|prompt| prompt.div_ceil(tokens)).sum();
                LayerGroup::paged(life, tokens, blocks + 1)
            };
            for (key, buffers) in pools {
                let region = *regions.entry(key).or_insert_with(|| {
                    region_bytes.push(0);
                    region_bytes.len() - 1
                });
                let (placements, len) = self.pool(&buffers, holding, group, region);
                for mut placement in placements {
                    placement.offset += region_bytes[region] + self.margin;
                    table.placements.push(placement.in_group(table.groups.len()));
                }
                region_bytes[region] += len + 2 * self.margin;
            }
            table.groups.push(group);
        }
        Description::new(model.clone(), holding.clone(), table, region_bytes).expect("a valid layout")
    }

    /// Interleaves `buffers` from offset 0, and gives the size of the whole.
    fn pool(
        &self,
        buffers: &[&Buffer],
        holding: &Holding,
        group: LayerGroup,
        region: usize,
    ) -> (Vec<Placement>, u64) {
        let paged = group.life != LifeCycle::PerRequest;
        let sub_block = if paged { self.sub_block } else { None };
        let tokens = sub_block.unwrap_or(group.block_tokens);
        let place = |buffer: &&Buffer| {
            let placement = Placement::new(buffer.layer, buffer.role.clone(), region, Strides::new(0, 0, 0));
            if self.opaque && paged { placement.opaque() } else { placement }
        };
        let mut placements: Vec<_> = buffers.iter().map(place).collect();
        let part_bytes = |buffer: &&Buffer| {
            let asked = self.part_bytes.map(|sizes| sizes[usize::from(buffer.role == Role::VALUE)]);
            asked
                .filter(|&bytes| paged && buffer.row_bytes().is_multiple_of(bytes))
                .unwrap_or(buffer.row_bytes())
        };
        let mut extents: Vec<_> = buffers.iter().map(part_bytes).collect();
        let mut parts: Vec<_> =
            buffers.iter().map(|buffer| buffer.row_bytes() / part_bytes(buffer)).collect();
        let mut heads: Vec<_> = buffers.iter().map(|buffer| holding.heads(buffer).len() as u32).collect();
        // From the innermost axis outwards: each stride is the extent of all that lies inside it, plus padding.
        for (axis, padding) in self.order.into_iter().zip(self.padding).rev() {
            let mut total = 0;
            for (index, (placement, extent)) in placements.iter_mut().zip(&mut extents).enumerate() {
                let heads = heads[index];
                let stride = *extent + padding;
                let strides = &mut placement.strides;
                let count = match axis {
                    Axis::Block => {
                        strides.block = stride;
                        group.blocks
                    }
                    Axis::Head => {
                        strides.head = stride;
                        heads
                    }
                    Axis::Token => {
                        strides.token = stride;
                        tokens
                    }
                    Axis::Layer => {
                        placement.offset = total;
                        1
                    }
                    Axis::SubBlock => {
                        strides.sub_block = sub_block.map(|tokens| (tokens, stride));
                        group.block_tokens / tokens
                    }
                };
                *extent = stride * u64::from(count);
                if axis == Axis::Token {
                    if part_bytes(&buffers[index]) < buffers[index].row_bytes() {
                        *strides = strides.row_parts(part_bytes(&buffers[index]), *extent);
                    }
                    *extent *= parts[index];
                }
                total += *extent;
            }
            if axis == Axis::Layer {
                // From here outwards the buffers step together.
                let most = heads.iter().copied().max().unwrap_or(1);
                extents.fill(total);
                heads.fill(most);
                let most = parts.iter().copied().max().unwrap_or(1);
                parts.fill(most);
            }
        }
        (placements, extents[0])
    }
}
