//! How the next token is chosen from the logits.

use serde::{Deserialize, Serialize};

/// A choice depends only on the logits, the seed and the position, so any process makes the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sampler {
    /// The likeliest token, and of equally likely ones the first.
    Greedy,
    /// A token drawn by the model's own probabilities.
    Seeded(u32),
}

impl Sampler {
    /// The token for `position` of the sequence.
    pub fn choose(self, logits: &[f32], position: usize) -> u32 {
        let Self::Seeded(seed) = self else { return highest(logits) };
        let mut random = fastrand::Rng::with_seed(u64::from(seed) << 32 | position as u64);
        // The highest logit after Gumbel noise is a draw from their softmax.
        let noisy: Vec<_> = logits.iter().map(|logit| logit - (-random.f64().ln()).ln() as f32).collect();
        highest(&noisy)
    }
}

fn highest(values: &[f32]) -> u32 {
    (0..values.len()).fold(0, |best, token| if values[token] > values[best] { token } else { best }) as u32
}
