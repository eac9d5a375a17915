//! The few values that travel beside the cache.

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

const MAX_TOKENS: usize = 4096;
const MAX_USER_BYTES: usize = 1 << 20;

/// What prefill produced besides the cache. Every generation rank receives it.
///
/// The limits are 4,096 tokens of each kind and 1 MiB of user bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Aux {
    /// The first generated token of each beam.
    pub first_tokens: Vec<u32>,
    /// Speculated tokens that follow it.
    pub draft_tokens: Vec<u32>,
    /// The context side's token counts.
    pub usage: Usage,
    /// Anything else.
    #[serde(with = "serde_bytes")]
    pub user: Vec<u8>,
}

/// Token counts for the response's usage field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// The prompt's length.
    pub prompt_tokens: u32,
    /// How much of it the context side found in its own prefix cache.
    pub cached_tokens: u32,
}

impl Aux {
    /// The first generated token of the only beam.
    pub fn first_token(token: u32) -> Self {
        Self::first_tokens([token])
    }

    /// The first generated token of each beam.
    pub fn first_tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self { first_tokens: tokens.into(), ..Self::default() }
    }

    /// Adds speculated tokens.
    #[must_use]
    pub fn with_draft_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        Self { draft_tokens: tokens.into(), ..self }
    }

    /// Adds the token counts.
    #[must_use]
    pub fn with_usage(self, prompt_tokens: u32, cached_tokens: u32) -> Self {
        Self { usage: Usage { prompt_tokens, cached_tokens }, ..self }
    }

    /// Adds the engine's own bytes.
    #[must_use]
    pub fn with_user(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { user: bytes.into(), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, given, most) in [
            ("first tokens", self.first_tokens.len(), MAX_TOKENS),
            ("draft tokens", self.draft_tokens.len(), MAX_TOKENS),
            ("user bytes", self.user.len(), MAX_USER_BYTES),
        ] {
            ensure!(given <= most, Invalid, "an aux slot holds {most} {name}, not {given}");
        }
        Ok(())
    }
}
