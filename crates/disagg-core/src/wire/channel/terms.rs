//! What the two ends of a connection agree on.

use serde::{Deserialize, Serialize};

use super::Preamble;

/// A set of optional features. One is used only if both ends have it, so that releases can be mixed.
///
/// A new feature takes the next bit, and joins [`OURS`](Self::OURS). A bit is never used again for something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// Where a link offers shared memory, the control messages go through that instead of the socket.
    pub const MAILBOX: Self = Self(1);
    /// A receiver may ask for [compressed](crate::wire::compression) chunks.
    pub const COMPRESSION: Self = Self(2);
    /// All that this build has.
    pub const OURS: Self = Self(Self::MAILBOX.0 | Self::COMPRESSION.0);

    /// Whether all of `features` are in the set.
    pub fn has(self, features: Self) -> bool {
        self.shared_with(features) == features
    }

    pub(super) fn shared_with(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// The outcome of a handshake, which is the same at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The highest version that both speak.
    pub version: u16,
    /// The features that both have.
    pub capabilities: Capabilities,
    /// Whether either wants encryption.
    pub is_encrypted: bool,
}

/// What two ends of this build agree on over loopback.
impl Default for Terms {
    fn default() -> Self {
        Self { version: *Preamble::OURS.0.end(), capabilities: Capabilities::OURS, is_encrypted: false }
    }
}
