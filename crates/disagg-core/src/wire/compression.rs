//! Compresses bf16 values without loss, to a size that does not depend on them.
//!
//! A cache's exponents lie close together, while its signs and mantissas are all but random. So each group of 1,024
//! values becomes:
//!
//! | Bytes | Hold |
//! |---|---|
//! | 1,024 | Each value's sign, and then its mantissa |
//! | 512 | Each value's code: how far its exponent lies below the group's largest. Byte `i` has that of value `i` in its low half, and that of value `i + 512` in its high half. |
//! | 1 | The largest exponent |
//! | 31 | The exponents of the values with the code 15, which stands for any greater distance, in their order. Zeros fill the rest. |
//!
//! Any bytes can be tried, whatever their type. The main loops have no branches, so that they compile to vector instructions.

use crate::{Result, error};

const VALUES: usize = 1024;
const HALF: usize = VALUES / 2;
/// The code of a value whose exponent is written out.
const ESCAPE: u8 = 15;
/// The groups of a small real model's cache had at most 6. This leaves room for models with larger outliers.
const MAX_ESCAPES: usize = 31;
/// Escapes are rare, so they are sought in runs of this many values at once.
const RUN: usize = 64;

/// The size of a group of values.
pub const GROUP_BYTES: usize = 2 * VALUES;
/// Its size once it is compressed.
pub const COMPRESSED_GROUP_BYTES: usize = VALUES + HALF + 1 + MAX_ESCAPES;

/// The size of `len` bytes once they are compressed. What follows the last whole group stays as it is.
pub fn compressed_len(len: u64) -> u64 {
    len - len / GROUP_BYTES as u64 * (GROUP_BYTES - COMPRESSED_GROUP_BYTES) as u64
}

/// Gives whether the group fits. If not, `into` holds nothing of use.
#[must_use]
pub fn compress(group: &[u8; GROUP_BYTES], into: &mut [u8; COMPRESSED_GROUP_BYTES]) -> bool {
    let (signs_and_mantissas, rest) = into.split_at_mut(VALUES);
    let (codes, rest) = rest.split_at_mut(HALF);
    let mut exponents = [0_u8; VALUES];
    for ((value, exponent), kept) in group.as_chunks().0.iter().zip(&mut exponents).zip(signs_and_mantissas) {
        let value = u16::from_le_bytes(*value);
        *exponent = (value >> 7) as u8;
        *kept = (value >> 8 & 0x80 | value & 0x7F) as u8;
    }
    let largest = exponents.iter().copied().fold(0, u8::max);
    let code_of = |exponent: u8| largest.wrapping_sub(exponent).min(ESCAPE);
    for ((pair, &low), &high) in codes.iter_mut().zip(&exponents[..HALF]).zip(&exponents[HALF..]) {
        *pair = code_of(low) | code_of(high) << 4;
    }

    rest.fill(0);
    rest[0] = largest;
    let mut room = rest[1..].iter_mut();
    let is_escape = |exponent: u8| code_of(exponent) == ESCAPE;
    for run in exponents.as_chunks::<RUN>().0.iter().filter(|run| has_any(run, is_escape)) {
        for &exponent in run.iter().filter(|&&exponent| is_escape(exponent)) {
            let Some(place) = room.next() else { return false };
            *place = exponent;
        }
    }
    true
}

/// Undoes [`compress`].
///
/// # Errors
/// If the group has more escapes than exponents for them.
pub fn expand(compressed: &[u8; COMPRESSED_GROUP_BYTES], into: &mut [u8; GROUP_BYTES]) -> Result<()> {
    let (signs_and_mantissas, rest) = compressed.split_at(VALUES);
    let (codes, rest) = rest.split_at(HALF);
    let largest = rest[0];
    let mut exponents = [0_u8; VALUES];
    let (lows, highs) = exponents.split_at_mut(HALF);
    for ((&pair, low), high) in codes.iter().zip(lows).zip(highs) {
        *low = largest.wrapping_sub(pair & 0xF);
        *high = largest.wrapping_sub(pair >> 4);
    }

    let mut written_out = rest[1..].iter();
    let is_escape = |exponent: u8| exponent == largest.wrapping_sub(ESCAPE);
    for run in exponents.as_chunks_mut::<RUN>().0.iter_mut().filter(|run| has_any(run, is_escape)) {
        for exponent in run.iter_mut().filter(|exponent| is_escape(**exponent)) {
            let too_many = || error!(Protocol, "a compressed group has more than {MAX_ESCAPES} escapes");
            *exponent = *written_out.next().ok_or_else(too_many)?;
        }
    }
    for ((value, &exponent), &kept) in
        into.as_chunks_mut().0.iter_mut().zip(&exponents).zip(signs_and_mantissas)
    {
        let kept = u16::from(kept);
        *value = ((kept & 0x80) << 8 | u16::from(exponent) << 7 | kept & 0x7F).to_le_bytes();
    }
    Ok(())
}

/// Unlike `Iterator::any`, it does not stop early, and so can use vector instructions.
fn has_any(run: &[u8; RUN], is_wanted: impl Fn(u8) -> bool) -> bool {
    run.iter().fold(false, |found, &exponent| found | is_wanted(exponent))
}
