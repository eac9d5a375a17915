//! The decode loop, which is the same whoever ran prefill.

use std::hash::{DefaultHasher, Hasher};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{KvStore, Llama, Sampler};

/// What a prompt was continued with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Completion {
    /// The generated tokens. The first is prefill's.
    pub tokens: Vec<u32>,
    /// A hash of the bits of each decode step's logits. It shows damage too slight to change a token.
    pub logit_hashes: Vec<u64>,
}

/// Continues from `first_token` to `new_tokens` tokens, or to the model's end of text. `store` holds the
/// prompt's keys and values.
pub fn decode(
    llama: &Llama,
    store: &mut dyn KvStore,
    prompt_tokens: usize,
    first_token: u32,
    new_tokens: usize,
    sampler: Sampler,
) -> Result<Completion> {
    let mut completion = Completion { tokens: vec![first_token], logit_hashes: Vec::new() };
    let mut token = first_token;
    while completion.tokens.len() < new_tokens && !llama.is_end(token) {
        let logits = llama.forward(&[token], prompt_tokens + completion.tokens.len() - 1, store)?;
        let mut hasher = DefaultHasher::new();
        for logit in &logits {
            hasher.write_u32(logit.to_bits());
        }
        completion.logit_hashes.push(hasher.finish());
        token = sampler.choose(&logits, prompt_tokens + completion.tokens.len());
        completion.tokens.push(token);
    }
    Ok(completion)
}
