//! Compresses and expands a chunk within its slot, a few groups at a time.

use disagg_core::Result;
use disagg_core::wire::compression::{self, COMPRESSED_GROUP_BYTES, GROUP_BYTES};

use crate::Region;

/// Both forms of this many groups fit the processor's first cache.
const STEP_GROUPS: usize = 8;

/// Gives whether the chunk fits. If not, it is left as it was.
pub fn compress(slot: &Region) -> Result<bool> {
    let groups = slot.len() as usize / GROUP_BYTES;
    let mut plain = [[0; GROUP_BYTES]; STEP_GROUPS];
    let mut compressed = [[0; COMPRESSED_GROUP_BYTES]; STEP_GROUPS];
    for first in (0..groups).step_by(STEP_GROUPS) {
        let count = STEP_GROUPS.min(groups - first);
        slot.read(plain_at(first), plain[..count].as_flattened_mut())?;
        if !plain[..count].iter().zip(&mut compressed).all(|(from, to)| compression::compress(from, to)) {
            expand_groups(slot, first)?;
            return Ok(false);
        }
        slot.write(compressed_at(first), compressed[..count].as_flattened())?;
    }
    move_tail(slot, plain_at(groups), compressed_at(groups))?;
    Ok(true)
}

/// Fills `slot` from the compressed chunk at its start.
pub fn expand(slot: &Region) -> Result<()> {
    let groups = slot.len() as usize / GROUP_BYTES;
    move_tail(slot, compressed_at(groups), plain_at(groups))?;
    expand_groups(slot, groups)
}

/// The last groups come first, so that none is overwritten before it is read.
fn expand_groups(slot: &Region, groups: usize) -> Result<()> {
    let mut plain = [[0; GROUP_BYTES]; STEP_GROUPS];
    let mut compressed = [[0; COMPRESSED_GROUP_BYTES]; STEP_GROUPS];
    for first in (0..groups).step_by(STEP_GROUPS).rev() {
        let count = STEP_GROUPS.min(groups - first);
        slot.read(compressed_at(first), compressed[..count].as_flattened_mut())?;
        for (from, to) in compressed[..count].iter().zip(&mut plain) {
            compression::expand(from, to)?;
        }
        slot.write(plain_at(first), plain[..count].as_flattened())?;
    }
    Ok(())
}

/// Moves what follows the last whole group.
fn move_tail(slot: &Region, from: u64, to: u64) -> Result<()> {
    let tail = &mut [0; GROUP_BYTES][..slot.len() as usize % GROUP_BYTES];
    if tail.is_empty() {
        return Ok(());
    }
    slot.read(from, tail)?;
    slot.write(to, tail)
}

fn plain_at(group: usize) -> u64 {
    (group * GROUP_BYTES) as u64
}

fn compressed_at(group: usize) -> u64 {
    (group * COMPRESSED_GROUP_BYTES) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_of(region: &Region) -> Vec<u8> {
        let mut bytes = vec![0; region.len() as usize];
        region.read(0, &mut bytes).unwrap();
        bytes
    }

    fn slot_with(bytes: &[u8]) -> Region {
        let slot = Region::allocate_private(bytes.len() as u64).unwrap();
        slot.write(0, bytes).unwrap();
        slot
    }

    /// Values of either sign, whose exponents lie close together.
    fn cache_like(len: usize) -> Vec<u8> {
        let values = (0_u16..).map(|at| at.wrapping_mul(40_503) & 0x83FF | 0x3C00);
        values.flat_map(u16::to_le_bytes).take(len).collect()
    }

    #[test]
    fn a_chunk_of_any_length_comes_back_from_its_compressed_bytes_alone() {
        for len in [1, 2047, 2048, 2049, 8 * 2048, 9 * 2048 + 1001, 31 * 2048 + 2047] {
            let bytes = cache_like(len);
            let slot = slot_with(&bytes);
            assert!(compress(&slot).unwrap());
            let mut sent = bytes_of(&slot);
            sent.truncate(compression::compressed_len(len as u64) as usize);
            sent.resize(len, 0xEE);
            let received = slot_with(&sent);
            expand(&received).unwrap();
            assert!(bytes_of(&received) == bytes, "{len}");
        }
    }

    #[test]
    fn a_chunk_with_one_group_that_does_not_fit_stays_as_it_was() {
        for spoilt in [0, 7, 8, 19] {
            let mut bytes = cache_like(20 * GROUP_BYTES + 5);
            bytes[spoilt * GROUP_BYTES..][..64].fill(0);
            let slot = slot_with(&bytes);
            assert!(!compress(&slot).unwrap());
            assert!(bytes_of(&slot) == bytes, "{spoilt}");
        }
    }
}
