//! A short hash on which all ranks agree, whatever build of Rust each has.

use serde::Serialize;
use sha2::{Digest, Sha256};

pub(crate) fn stable_hash(value: impl Serialize) -> u64 {
    let mut hash = Sha256::new();
    // Writing to a hash cannot fail.
    let _ = rmp_serde::encode::write(&mut hash, &value);
    hash.finalize()[..8].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
