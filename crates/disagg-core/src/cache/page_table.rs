//! The page table: one form for coalesced slots, per-layer tensors, HND and NHD.

use serde::{Deserialize, Serialize};

use crate::model::{LifeCycle, Role};

/// More groups or placements than a cache accepts. An iterator may be endless, so it is cut here.
const TOO_MANY: usize = 1 << 16;

/// Where each buffer that a rank holds lies in its memory regions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PageTable {
    /// A request has one block list for each of these.
    pub groups: Vec<LayerGroup>,
    /// One for each buffer that the rank holds.
    pub placements: Vec<Placement>,
}

impl PageTable {
    /// A table of these groups and placements.
    pub fn new(
        groups: impl IntoIterator<Item = LayerGroup>,
        placements: impl IntoIterator<Item = Placement>,
    ) -> Self {
        Self {
            groups: groups.into_iter().take(TOO_MANY).collect(),
            placements: placements.into_iter().take(TOO_MANY).collect(),
        }
    }
}

/// Buffers that share a request's block list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerGroup {
    /// Which tokens it keeps. A [full](LifeCycle::Full) group may also hold windowed buffers.
    pub life: LifeCycle,
    /// Tokens in a block; 1 for per-request slots. A [compressed](LifeCycle::Compressed) group counts its entries.
    pub block_tokens: u32,
    /// Block ids run from 0 to below this.
    pub blocks: u32,
}

impl LayerGroup {
    /// `blocks` blocks of `block_tokens` tokens each.
    pub fn paged(life: LifeCycle, block_tokens: u32, blocks: u32) -> Self {
        Self { life, block_tokens, blocks }
    }

    /// `slots` slots, one to a request.
    pub fn per_request(slots: u32) -> Self {
        Self::paged(LifeCycle::PerRequest, 1, slots)
    }
}

/// The distances, in bytes, between neighbours in a buffer. A *row* is one token of one head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Strides {
    /// From one block id to the next.
    pub block: u64,
    /// From one of the rank's heads to the next.
    pub head: u64,
    /// From one token to the next.
    pub token: u64,
    /// The tokens in a sub-block and the distance between sub-blocks, where kernels divide a block.
    pub sub_block: Option<(u32, u64)>,
    /// How a row is cut, if it is not contiguous.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parts: Option<RowParts>,
}

/// The equal, contiguous parts of a row that other rows lie between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RowParts {
    /// The size of each.
    pub bytes: u64,
    /// From one to the next.
    pub stride: u64,
}

impl Strides {
    /// Strides without sub-blocks.
    pub fn new(block: u64, head: u64, token: u64) -> Self {
        Self { block, head, token, sub_block: None, parts: None }
    }

    /// Divides each block into sub-blocks of `tokens` tokens, `stride` bytes apart.
    #[must_use]
    pub fn sub_blocks(self, tokens: u32, stride: u64) -> Self {
        Self { sub_block: Some((tokens, stride)), ..self }
    }

    /// Cuts each row into parts of `bytes` bytes, `stride` bytes apart. Values kept as `[heads, dim, tokens]` have parts
    /// of one element, and keys kept as `[heads, dim/x, tokens, x]` have parts of `x` elements.
    #[must_use]
    pub fn row_parts(self, bytes: u64, stride: u64) -> Self {
        Self { parts: Some(RowParts { bytes, stride }), ..self }
    }

    /// The parts of a row of `row_bytes`. A contiguous row is one part.
    pub fn parts_of(&self, row_bytes: u64) -> RowParts {
        self.parts.unwrap_or(RowParts { bytes: row_bytes, stride: row_bytes })
    }

    /// How far a row's `byte` lies from its first.
    pub(crate) fn byte_offset(&self, byte: u64) -> u64 {
        match self.parts {
            None => byte,
            Some(RowParts { bytes, stride }) => byte / bytes * stride + byte % bytes,
        }
    }

    /// How far the token at `position` in a block lies from the block's first.
    pub(crate) fn token_offset(&self, position: u32) -> u64 {
        match self.sub_block {
            None => u64::from(position) * self.token,
            Some((tokens, stride)) => {
                u64::from(position / tokens) * stride + u64::from(position % tokens) * self.token
            }
        }
    }
}

/// Where one buffer lies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placement {
    /// The buffer's layer.
    pub layer: u32,
    /// The buffer's role.
    pub role: Role,
    /// Its index in [`PageTable::groups`].
    pub group: usize,
    /// Its index among the rank's memory regions.
    pub region: usize,
    /// Where in the region block 0 has its first token of the rank's first head.
    pub offset: u64,
    /// The distances from there to its other blocks, heads and tokens.
    pub strides: Strides,
    /// Whether a (block, head) is in an order that only the kernel knows.
    pub opaque: bool,
    /// The per-tensor scale of a quantised cache.
    pub scale: Option<f32>,
}

impl Placement {
    /// A buffer at the start of `region`, in group 0.
    pub fn new(layer: u32, role: Role, region: usize, strides: Strides) -> Self {
        Self { layer, role, group: 0, region, offset: 0, strides, opaque: false, scale: None }
    }

    /// Moves it `offset` bytes into the region.
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Puts it in another layer group.
    #[must_use]
    pub fn in_group(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// Marks each (block, head) as one contiguous, swizzled piece. It then moves whole, and only to an
    /// opaque buffer with the same block size.
    #[must_use]
    pub fn opaque(self) -> Self {
        Self { opaque: true, ..self }
    }

    /// Records the per-tensor scale, which the peer must share. Giving none is giving 1.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Where in the region one token of one head starts. `head` counts from the rank's first, and
    /// `position` from the block's first token.
    pub fn address(&self, block: u32, head: u32, position: u32) -> u64 {
        let Strides { block: block_stride, head: head_stride, .. } = self.strides;
        self.offset
            + u64::from(block) * block_stride
            + u64::from(head) * head_stride
            + self.strides.token_offset(position)
    }
}
