//! What tells apart the requests that have had one id.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, error};

/// Tells a request apart from others with the same id: an earlier one, one from before a restart, or another router's.
///
/// It is no secret. In JSON it is a string, so that a proxy which turns numbers into doubles cannot round it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Nonce(pub(crate) NonceSource);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NonceSource {
    /// A router or a scheduler chose it. It is then a part of the request's name.
    Chosen(u64),
    /// The context side put it in its answer. All ranks that share the request derive the same.
    Answer {
        /// Stands for the instance's incarnation, the attention-DP group and the request's id.
        origin: u64,
        /// The attempt under which the request was offered. A retry keeps it.
        attempt: u32,
    },
}

impl Nonce {
    /// Its number, if a router or a scheduler chose it.
    pub(crate) fn chosen(self) -> Option<u64> {
        match self.0 {
            NonceSource::Chosen(number) => Some(number),
            NonceSource::Answer { .. } => None,
        }
    }
}

impl fmt::Display for Nonce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            NonceSource::Chosen(number) => write!(f, "n{number:016x}"),
            NonceSource::Answer { origin, attempt } => write!(f, "n{origin:016x}-{attempt}"),
        }
    }
}

impl FromStr for Nonce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let source = text.strip_prefix('n').and_then(parse);
        source.map(Self).ok_or_else(|| {
            error!(Invalid, "nonce must be \"n\" and 16 hexadecimal digits, or as answered, not {text:?}")
        })
    }
}

fn parse(text: &str) -> Option<NonceSource> {
    let (digits, rest) = text.split_at_checked(16)?;
    let number = u64::from_str_radix(digits, 16).ok()?;
    if rest.is_empty() {
        return Some(NonceSource::Chosen(number));
    }
    Some(NonceSource::Answer { origin: number, attempt: rest.strip_prefix('-')?.parse().ok()? })
}
