//! One cached buffer of one layer: what it holds, how it is sharded and how long its tokens live.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::DType;

/// What a buffer holds. Any name will do, as long as both sides use it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Role(Cow<'static, str>);

impl Role {
    /// Attention keys.
    pub const KEY: Self = Self(Cow::Borrowed("key"));
    /// Attention values.
    pub const VALUE: Self = Self(Cow::Borrowed("value"));
    /// The compressed vector of multi-head latent attention, its rotary part included.
    pub const LATENT: Self = Self(Cow::Borrowed("latent"));
    /// The key of a sparse-attention indexer.
    pub const INDEX_KEY: Self = Self(Cow::Borrowed("index_key"));
    /// The entries of a [compressed](LifeCycle::Compressed) cache.
    pub const COMPRESSED: Self = Self(Cow::Borrowed("compressed"));
    /// The recurrent state of a Mamba or linear-attention layer.
    pub const SSM_STATE: Self = Self(Cow::Borrowed("ssm_state"));

    /// A role of the engine's own.
    pub fn new(name: impl Into<String>) -> Self {
        Self(Cow::Owned(name.into()))
    }

    /// One section of a convolution state, such as `x`, `b` or `c`. Each is split by head on its own.
    pub fn conv(section: &str) -> Self {
        Self::new(format!("conv_{section}"))
    }

    /// The block scales that go with this role's quantised values.
    #[must_use]
    pub fn block_scale(&self) -> Self {
        Self::new(format!("{}_block_scale", self.0))
    }

    /// The inputs of the open group of this role's compressed entries.
    #[must_use]
    pub fn open_group(&self) -> Self {
        Self::new(format!("{}_open_group", self.0))
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_debug().fmt(f)
    }
}

/// Which of a request's tokens a buffer keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LifeCycle {
    /// Every token.
    Full,
    /// The first `sinks` tokens, and those within a sliding window.
    Window {
        /// The window's length, which counts the token being decoded.
        tokens: u32,
        /// How many leading tokens never leave.
        sinks: u32,
    },
    /// One slot per request, whatever its length: recurrent state, or an engine's own buffer.
    PerRequest,
    /// The tokens of the current chunk, where attention never looks across a multiple of `tokens`.
    Chunked {
        /// A chunk's length.
        tokens: u32,
    },
    /// One *entry* for each complete group of `tokens` tokens. Its blocks, strides and rows count entries where other
    /// buffers count tokens. Keep the open group's state in a [per-request](Self::PerRequest) buffer.
    Compressed {
        /// A group's length.
        tokens: u32,
    },
}

impl LifeCycle {
    /// How many rows of each head exist, dead ones included, once `tokens` tokens have been computed.
    pub fn rows_after(self, tokens: u32) -> u32 {
        match self {
            Self::PerRequest => 1,
            Self::Compressed { tokens: group } => tokens / group.max(1),
            Self::Full | Self::Window { .. } | Self::Chunked { .. } => tokens,
        }
    }

    /// The token with which a paged row is written.
    pub(crate) fn last_token_of(self, row: u32) -> u32 {
        match self {
            Self::Compressed { tokens } => (row + 1) * tokens - 1,
            Self::Full | Self::Window { .. } | Self::Chunked { .. } | Self::PerRequest => row,
        }
    }

    /// Only such buffers can share a block list, and only their blocks does context parallelism deal out.
    #[doc(hidden)]
    pub fn has_a_row_for_each_token(self) -> bool {
        match self {
            Self::Full | Self::Window { .. } | Self::Chunked { .. } => true,
            Self::PerRequest | Self::Compressed { .. } => false,
        }
    }
}

impl fmt::Display for LifeCycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("full attention"),
            Self::Window { tokens, sinks: 0 } => write!(f, "a window of {tokens}"),
            Self::Window { tokens, sinks } => write!(f, "a window of {tokens} with {sinks} sinks"),
            Self::Chunked { tokens } => write!(f, "chunks of {tokens}"),
            Self::Compressed { tokens } => write!(f, "one entry for {tokens} tokens"),
            Self::PerRequest => f.write_str("one slot per request"),
        }
    }
}

/// One cached buffer of one layer.
///
/// A buffer of one head is whole on every tensor-parallel rank, which is how replicated caches such
/// as an MLA latent are described.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// The layer's number in the whole model.
    pub layer: u32,
    /// What it holds.
    pub role: Role,
    /// Its element type.
    pub dtype: DType,
    /// Values per token and head; per head, for a buffer that lives per request.
    pub values: u32,
    /// Heads in the whole model.
    pub heads: u32,
    /// Which tokens it keeps.
    pub life: LifeCycle,
    /// Whether only this side has it, so that it never moves.
    pub one_sided: bool,
    /// Whether the other side may lack its layer. It moves only between sides that both have it.
    #[serde(default)]
    pub optional: bool,
}

impl Buffer {
    /// A replicated buffer that keeps `values` elements for every token.
    pub fn new(layer: u32, role: Role, dtype: DType, values: u32) -> Self {
        Self {
            layer,
            role,
            dtype,
            values,
            heads: 1,
            life: LifeCycle::Full,
            one_sided: false,
            optional: false,
        }
    }

    /// The keys and values of one attention layer.
    pub fn attention(layer: u32, heads: u32, head_size: u32, dtype: DType) -> [Self; 2] {
        [Role::KEY, Role::VALUE].map(|role| Self::new(layer, role, dtype, head_size).by_head(heads))
    }

    /// Gives the buffer `heads` heads, which tensor parallelism splits.
    #[must_use]
    pub fn by_head(self, heads: u32) -> Self {
        Self { heads, ..self }
    }

    /// Sets which tokens the buffer keeps.
    #[must_use]
    pub fn life(self, life: LifeCycle) -> Self {
        Self { life, ..self }
    }

    /// Declares that the other side lacks this buffer, as with a draft layer. It is not transferred.
    #[must_use]
    pub fn one_sided(self) -> Self {
        Self { one_sided: true, ..self }
    }

    /// Lets the other side's model end before this buffer's layer, as when only one side may run a draft model. It
    /// moves if both have it. A receiver that alone has it gets none of its bytes.
    #[must_use]
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// The bytes of one token of one head.
    pub fn row_bytes(&self) -> u64 {
        self.dtype.row_bytes(self.values)
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} {}", self.layer, self.role)
    }
}
