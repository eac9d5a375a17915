//! The part of the cache that one rank holds, in model coordinates.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{Buffer, LifeCycle, Model};
use crate::{Result, ensure};

/// More than a model has buffers, so that a layer may be named once for each.
const MAX_NAMED_LAYERS: u32 = 1 << 16;

/// Part `index` of `of` parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Split {
    /// Which part, from 0.
    pub index: u32,
    /// How many parts there are.
    pub of: u32,
}

impl Split {
    /// The only part.
    pub const WHOLE: Self = Self { index: 0, of: 1 };

    /// This part of `count` items. The first parts take the remainder; with more parts than items,
    /// neighbours share one.
    pub(crate) fn range(self, count: u32) -> Range<u32> {
        if self.index >= self.of {
            return 0..0;
        }
        if self.of > count {
            let shared = (u64::from(self.index) * u64::from(count) / u64::from(self.of)) as u32;
            return shared..shared + 1;
        }
        let start = |index: u32| index * (count / self.of) + index.min(count % self.of);
        start(self.index)..start(self.index + 1)
    }

    /// Whether block `ordinal` falls to this part when blocks are dealt out in turn.
    pub fn takes(self, ordinal: u32) -> bool {
        self.of <= 1 || ordinal % self.of == self.index
    }

    fn is_valid(self) -> bool {
        self.index < self.of
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Heads {
    Split(Split),
    Range {
        #[serde(with = "crate::wire::range")]
        range: Range<u32>,
        of: u32,
    },
}

impl Heads {
    fn among(&self, count: u32) -> Range<u32> {
        match self {
            Self::Split(split) => split.range(count),
            Self::Range { range, of } => {
                let count = u64::from(count);
                let of = u64::from(*of).max(1);
                let start = u64::from(range.start) * count / of;
                let end = (u64::from(range.end) * count).div_ceil(of);
                start as u32..end as u32
            }
        }
    }

    fn is_valid(&self) -> bool {
        match self {
            Self::Split(split) => split.is_valid(),
            Self::Range { range, of } => !range.is_empty() && range.end <= *of,
        }
    }
}

/// A set of layers, a range of heads and a residue of block ordinals.
///
/// [`Rank::holding`](super::Rank::holding) computes the usual ones. Build one by hand for an engine
/// that divides the model in a way of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    layers: BTreeSet<u32>,
    heads: Heads,
    state_heads: Heads,
    blocks: Split,
    dp_rank: u32,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    whole_layers: BTreeSet<u32>,
}

impl Holding {
    /// All of `model`, for an instance of one rank.
    pub fn whole(model: &Model) -> Self {
        Self::layers(model.layers())
    }

    /// Every head and every block of `layers`. A cache refuses a holding that names more than 65,536.
    pub fn layers(layers: impl IntoIterator<Item = u32>) -> Self {
        let mut named = layers.into_iter().fuse();
        let mut layers: BTreeSet<_> = named.by_ref().take(MAX_NAMED_LAYERS as usize).collect();
        if named.next().is_some() {
            // The iterator may be endless, so it is not read on. Going over the limit makes `check` refuse the holding.
            layers.extend(0..=MAX_NAMED_LAYERS);
        }
        let all = Heads::Split(Split::WHOLE);
        Self {
            layers,
            heads: all.clone(),
            state_heads: all,
            blocks: Split::WHOLE,
            dp_rank: 0,
            whole_layers: BTreeSet::new(),
        }
    }

    /// Keeps one part of each buffer's heads.
    #[must_use]
    pub fn split_heads(self, split: Split) -> Self {
        Self { heads: Heads::Split(split), state_heads: Heads::Split(split), ..self }
    }

    /// Keeps heads `range` of `of`. A buffer with another head count keeps every head that this share touches.
    #[must_use]
    pub fn head_range(self, range: Range<u32>, of: u32) -> Self {
        let heads = Heads::Range { range, of };
        Self { state_heads: heads.clone(), heads, ..self }
    }

    /// Splits the per-request buffers differently from the paged ones. Call it after setting the heads.
    #[must_use]
    pub fn split_state(self, split: Split) -> Self {
        Self { state_heads: Heads::Split(split), ..self }
    }

    /// Keeps the blocks whose ordinal leaves `split.index` when divided by `split.of`.
    #[must_use]
    pub fn split_blocks(self, split: Split) -> Self {
        Self { blocks: split, ..self }
    }

    /// Keeps every block of `layers`, although context parallelism deals out those of the others, as with a draft
    /// model's. They need layer groups of their own.
    #[must_use]
    pub fn keep_whole(self, layers: impl IntoIterator<Item = u32>) -> Self {
        Self { whole_layers: Self::layers(layers).layers, ..self }
    }

    /// Puts the rank in an attention-DP group. Each request lives in one group.
    #[must_use]
    pub fn in_dp_group(self, dp_rank: u32) -> Self {
        Self { dp_rank, ..self }
    }

    /// The heads of `buffer` that this rank holds; none if it lacks the layer.
    pub fn heads(&self, buffer: &Buffer) -> Range<u32> {
        if !self.layers.contains(&buffer.layer) {
            return 0..0;
        }
        match buffer.life {
            LifeCycle::PerRequest => self.state_heads.among(buffer.heads),
            _ => self.heads.among(buffer.heads),
        }
    }

    /// The block ordinals that this rank holds of buffers with this life cycle, unless it keeps their layer whole.
    pub fn blocks(&self, life: LifeCycle) -> Split {
        if life.has_a_row_for_each_token() { self.blocks } else { Split::WHOLE }
    }

    /// The block ordinals of `buffer` that this rank holds.
    pub fn blocks_of(&self, buffer: &Buffer) -> Split {
        if self.whole_layers.contains(&buffer.layer) { Split::WHOLE } else { self.blocks(buffer.life) }
    }

    /// The rank's attention-DP group; 0 without attention DP.
    pub fn dp_rank(&self) -> u32 {
        self.dp_rank
    }

    /// The layers that it holds some of, in order.
    pub fn held_layers(&self) -> impl Iterator<Item = u32> {
        self.layers.iter().copied()
    }

    pub(crate) fn last_layer(&self) -> Option<u32> {
        self.layers.last().copied()
    }

    /// Checks a holding that was built by hand, before anything is asked of it.
    ///
    /// # Errors
    /// If it names too many layers, or a share is empty or out of range.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let most = MAX_NAMED_LAYERS as usize;
        ensure!(
            self.layers.len().max(self.whole_layers.len()) <= most,
            Invalid,
            "a holding names at most {most} layers"
        );
        let valid = self.heads.is_valid() && self.state_heads.is_valid() && self.blocks.is_valid();
        ensure!(valid, Invalid, "a rank's share of heads or blocks is empty or out of range");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_are_partitioned_or_shared_by_neighbours() {
        for (heads, parts, expected) in [
            (4, 2, vec![0..2, 2..4]),
            (3, 2, vec![0..2, 2..3]),
            (8, 3, vec![0..3, 3..6, 6..8]),
            (2, 4, vec![0..1, 0..1, 1..2, 1..2]),
            (2, 3, vec![0..1, 0..1, 1..2]),
        ] {
            let ranges: Vec<_> = (0..parts).map(|index| Split { index, of: parts }.range(heads)).collect();
            assert_eq!(ranges, expected, "{heads} heads over {parts}");
        }
    }

    #[test]
    fn an_explicit_range_keeps_every_head_that_it_touches() {
        let second_half_of_the_queries = Heads::Range { range: 6..12, of: 12 };
        assert_eq!(second_half_of_the_queries.among(3), 1..3);
        assert_eq!(second_half_of_the_queries.among(1), 0..1);
    }
}
