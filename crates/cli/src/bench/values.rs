//! Makes the values of one token and head from a seed, in the same way on every host.

use std::iter::successors;
use std::sync::LazyLock;

use clap::ValueEnum;
use disagg_transceiver::DType;
use serde::{Deserialize, Serialize};

/// 2^64 divided by the golden ratio, which scatters bits well as a multiplier.
const ODD: u64 = 0x9E37_79B9_7F4A_7C15;

/// A normally distributed bf16 value for each 16 random bits.
static NORMAL: LazyLock<Vec<[u8; 2]>> = LazyLock::new(|| (0..1 << 16).map(draw_normal).collect());

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Content {
    /// Random bytes, which cannot be compressed
    #[default]
    Random,
    /// Normally distributed values in the bf16 buffers, as in a real cache
    Normal,
}

impl Content {
    pub fn generate(self, seed: u64, dtype: DType, row: &mut [u8]) {
        let (words, tail) = row.as_chunks_mut();
        let mut value = seed;
        for word in words {
            *word = value.to_le_bytes();
            value = value.wrapping_add(ODD);
        }
        tail.copy_from_slice(&value.to_le_bytes()[..tail.len()]);
        if self == Self::Normal && dtype == DType::Bf16 {
            let normal = &NORMAL[..];
            for value in row.as_chunks_mut().0 {
                *value = normal[usize::from(u16::from_le_bytes(*value))];
            }
        }
    }
}

pub fn mix(seed: u64, value: u64) -> u64 {
    let product = (seed ^ value).wrapping_mul(ODD);
    (product ^ product >> 32).wrapping_mul(ODD).rotate_left(29)
}

/// The sum of twelve uniform numbers is all but normal, and needs no function that two hosts might round differently.
fn draw_normal(index: u64) -> [u8; 2] {
    let draws = successors(Some(index), |&last| Some(mix(last, ODD))).skip(2).take(12);
    let sum: i64 = draws.map(|draw| i64::from(draw as i32)).sum();
    let value = sum as f32 / (1_u64 << 32) as f32;
    ((value.to_bits() >> 16) as u16).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_content_has_a_mean_of_0_and_a_variance_of_1() {
        let mut row = vec![0; 200_000];
        Content::Normal.generate(7, DType::Bf16, &mut row);
        let values = row.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high]));
        let moment = |power| values.clone().map(|value| f64::from(value).powi(power)).sum::<f64>() / 1e5;
        assert!(moment(1).abs() < 0.02 && (moment(2) - 1.0).abs() < 0.03, "{} {}", moment(1), moment(2));
    }
}
