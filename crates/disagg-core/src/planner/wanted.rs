//! Which tokens a request moves.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::LifeCycle;
use crate::{Result, ensure};

/// The longest prompt.
const MAX_TOKENS: u32 = 1 << 24;

/// The tokens that the generation side asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    /// The prompt's length.
    pub prompt_tokens: u32,
    /// The prefix that it already has. This rounds down to one of its blocks.
    pub cached_tokens: u32,
}

impl Wanted {
    /// Every token of a prompt.
    pub fn all(prompt_tokens: u32) -> Self {
        Self { prompt_tokens, cached_tokens: 0 }
    }

    /// The wanted tokens, for a receiver with this block size: first the attention sinks, then the rest.
    /// A per-request slot counts as token 0, and a compressed buffer counts its entries.
    pub fn ranges(self, life: LifeCycle, block_tokens: u32) -> [Range<u32>; 2] {
        let cached = life.rows_after(self.cached_tokens) / block_tokens * block_tokens;
        let end = life.rows_after(self.prompt_tokens);
        match life {
            LifeCycle::Full | LifeCycle::Compressed { .. } => [0..0, cached..end],
            LifeCycle::PerRequest => [0..0, 0..1],
            LifeCycle::Chunked { tokens } => [0..0, (end - end % tokens.max(1)).max(cached)..end],
            LifeCycle::Window { tokens, sinks } => {
                let start = end.saturating_sub(tokens.saturating_sub(1)).max(cached);
                if sinks >= start { [0..0, cached..end] } else { [cached..sinks, start..end] }
            }
        }
    }

    /// Whether a cache that has gone on to `later_tokens` tokens still holds all that is wanted.
    pub fn is_kept_until(self, later_tokens: u32, life: LifeCycle, block_tokens: u32) -> bool {
        if life == LifeCycle::PerRequest {
            return later_tokens == self.prompt_tokens;
        }
        let kept = Self::all(later_tokens).ranges(life, block_tokens);
        let is_kept =
            |rows: &Range<u32>| kept.iter().any(|kept| kept.start <= rows.start && rows.end <= kept.end);
        self.ranges(life, block_tokens).iter().all(|rows| rows.is_empty() || is_kept(rows))
    }

    /// The ordinals of the blocks that hold a wanted token, in order.
    pub fn ordinals(self, life: LifeCycle, block_tokens: u32) -> impl Iterator<Item = u32> {
        self.ordinal_ranges(life, block_tokens).into_iter().flatten()
    }

    pub(crate) fn ordinal_ranges(self, life: LifeCycle, block_tokens: u32) -> [Range<u32>; 2] {
        let blocks = |tokens: Range<u32>| {
            if tokens.is_empty() {
                0..0
            } else {
                tokens.start / block_tokens..tokens.end.div_ceil(block_tokens)
            }
        };
        let [sinks, rest] = self.ranges(life, block_tokens).map(blocks);
        // A block that has both sinks and later tokens is listed once.
        [sinks.clone(), rest.start.max(sinks.end)..rest.end]
    }

    /// Checks the lengths.
    ///
    /// # Errors
    /// Unless the prompt has 1 to 2^24 tokens and the cached prefix lies within it.
    pub fn check(self) -> Result<()> {
        let Self { prompt_tokens, cached_tokens } = self;
        ensure!(
            (1..=MAX_TOKENS).contains(&prompt_tokens),
            Invalid,
            "a prompt has 1 to {MAX_TOKENS} tokens, not {prompt_tokens}"
        );
        ensure!(
            cached_tokens <= prompt_tokens,
            Invalid,
            "{cached_tokens} cached tokens are more than the prompt's {prompt_tokens}"
        );
        Ok(())
    }
}

/// Some tokens of some layers: what one slice covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Area {
    /// Positions in the prompt.
    #[serde(with = "crate::wire::range")]
    pub tokens: Range<u32>,
    /// Layers of the whole model.
    #[serde(with = "crate::wire::range")]
    pub layers: Range<u32>,
}

impl Area {
    /// Every token of every layer.
    pub const ALL: Self = Self { tokens: 0..u32::MAX, layers: 0..u32::MAX };

    pub(crate) fn is_empty(&self) -> bool {
        self.tokens.is_empty() || self.layers.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ordinals(prompt_tokens: u32, cached_tokens: u32, window: u32, sinks: u32) -> Vec<u32> {
        let life = LifeCycle::Window { tokens: window, sinks };
        Wanted { prompt_tokens, cached_tokens }.ordinals(life, 8).collect()
    }

    #[test]
    fn a_window_of_24_keeps_the_blocks_that_the_next_token_sees() {
        let cases =
            [(1, 0, 0), (7, 0, 0), (8, 0, 0), (9, 0, 1), (23, 0, 2), (24, 0, 2), (25, 0, 3), (30, 0, 3)];
        for (prompt, first, last) in
            cases.into_iter().chain([(31, 1, 3), (32, 1, 3), (33, 1, 4), (60, 4, 7), (80, 7, 9)])
        {
            assert_eq!(ordinals(prompt, 0, 24, 0), Vec::from_iter(first..=last), "prompt {prompt}");
        }
    }

    #[test]
    fn the_later_of_the_window_and_the_cached_prefix_decides() {
        for (cached, expected) in
            [(0, &[2, 3][..]), (8, &[2, 3]), (16, &[2, 3]), (24, &[3]), (31, &[3]), (32, &[])]
        {
            assert_eq!(ordinals(32, cached, 16, 0), expected, "{cached} cached");
        }
        assert_eq!(ordinals(32, 16, 24, 0), [2, 3]);
    }

    #[test]
    fn chunked_attention_keeps_the_chunk_that_the_next_token_is_in() {
        for (prompt_tokens, cached_tokens, expected) in
            [(19, 0, &[0, 1, 2][..]), (20, 0, &[]), (21, 0, &[2]), (39, 0, &[2, 3, 4]), (39, 32, &[4])]
        {
            let ordinals =
                Wanted { prompt_tokens, cached_tokens }.ordinals(LifeCycle::Chunked { tokens: 20 }, 8);
            assert_eq!(Vec::from_iter(ordinals), expected, "prompt {prompt_tokens}");
        }
    }

    #[test]
    fn a_compressed_buffer_moves_only_its_complete_groups() {
        for (prompt_tokens, cached_tokens, expected) in
            [(3, 0, 0..0), (4, 0, 0..1), (39, 31, 0..9), (39, 32, 8..9)]
        {
            let wanted = Wanted { prompt_tokens, cached_tokens };
            assert_eq!(wanted.ranges(LifeCycle::Compressed { tokens: 4 }, 8), [0..0, expected]);
        }
    }

    #[test]
    fn sinks_are_wanted_unless_they_are_cached() {
        assert_eq!(ordinals(80, 0, 24, 9), [0, 1, 7, 8, 9]);
        assert_eq!(ordinals(80, 8, 24, 9), [1, 7, 8, 9]);
        assert_eq!(ordinals(80, 16, 24, 9), [7, 8, 9]);
        assert_eq!(ordinals(28, 0, 24, 2), [0, 1, 2, 3]);
    }
}
