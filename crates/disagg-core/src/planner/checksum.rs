//! The checksum of a *cell*: one span of one buffer. It covers the cell's content in packed order, so it is
//! the same on both sides whatever their layouts. It is part of the wire protocol, and `kernels.cu` repeats it.
//!
//! Each row, or part of one, is cut into little-endian 64-bit words, the last padded with zeros. Every word is mixed with its
//! number in the cell, and the results are added, so that a GPU may take them in any order.

use std::ops::Range;

use super::View;

/// The most cells in one slice, whose checksums must fit a frame.
pub const MAX_CELLS: usize = 8 << 20;

/// The checksum of a cell's packed bytes.
pub fn checksum(cell: &[u8], row_bytes: usize) -> u32 {
    let mut sum = 0_u64;
    let mut number = 0_u64;
    let mut add = |word: [u8; 8]| {
        number += 1;
        let mixed = u64::from_le_bytes(word).wrapping_add(number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        sum = sum.wrapping_add((mixed ^ (mixed >> 29)).wrapping_mul(0x94d0_49bb_1331_11eb));
    };
    for row in cell.chunks(row_bytes) {
        let (words, rest) = row.as_chunks();
        words.iter().copied().for_each(&mut add);
        if !rest.is_empty() {
            add(std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)));
        }
    }
    (sum ^ (sum >> 32)) as u32
}

impl View {
    /// How many cells it has.
    pub fn cell_count(&self) -> usize {
        self.bands().iter().map(|band| band.spans().len() * band.bases().len()).sum()
    }

    /// Each cell's part of the packed order, and the size of its rows, or of their parts if they have any.
    pub fn cells(&self) -> impl Iterator<Item = (Range<u64>, usize)> {
        self.bands().iter().flat_map(|band| {
            band.spans().flat_map(move |number| {
                let span = band.span(number);
                let start = band.packed_start(&span);
                let len = u64::from(span.tokens) * u64::from(band.heads) * band.row_bytes;
                (0..band.bases().len() as u64)
                    .map(move |at| (start + at * len..start + (at + 1) * len, band.unit_bytes as usize))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_flipped_bit_and_every_swap_of_rows_gives_another_sum() {
        let cell: Vec<u8> = (0..4 * 13).collect();
        let mut variants = vec![cell.clone(), vec![0; cell.len()]];
        for bit in 0..8 * cell.len() {
            variants.push(cell.clone());
            variants.last_mut().unwrap()[bit / 8] ^= 1 << (bit % 8);
        }
        variants.extend((1..4).map(|rows| [&cell[13 * rows..], &cell[..13 * rows]].concat()));
        assert_eq!(
            variants.iter().map(|cell| checksum(cell, 13)).collect::<BTreeSet<_>>().len(),
            variants.len()
        );
    }
}
