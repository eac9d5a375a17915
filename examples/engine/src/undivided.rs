//! Prefill and decode in one process, with no transceiver, for comparison.

use anyhow::Result;

use crate::{Completion, Llama, PlainStore, Sampler, decode};

/// It gives what a [`Router`](crate::divided::Router) gives for the same calls.
pub struct Undivided {
    llama: Llama,
    samplers: Vec<Sampler>,
    /// The last turn's cache, and how many tokens that is of.
    history: Option<(PlainStore, usize)>,
}

impl Undivided {
    /// Each prompt gets one sample from each of `samplers`.
    pub fn new(llama: Llama, samplers: Vec<Sampler>) -> Self {
        Self { llama, samplers, history: None }
    }

    /// As [`Router::run`](crate::divided::Router::run).
    pub fn run(&mut self, prompt: &[u32], new_tokens: usize, is_followed: bool) -> Result<Vec<Completion>> {
        let llama = &self.llama;
        let (mut prefilled, reused) =
            self.history.take().unwrap_or_else(|| (PlainStore::new(llama.shape()), 0));
        let logits = llama.forward(&prompt[reused..], reused, &mut prefilled)?;
        let mut completions = Vec::new();
        for &sampler in &self.samplers {
            let mut store = prefilled.clone();
            let first_token = sampler.choose(&logits, prompt.len());
            let completion = decode(llama, &mut store, prompt.len(), first_token, new_tokens, sampler)?;
            self.history = is_followed.then(|| (store, prompt.len() + completion.tokens.len() - 1));
            completions.push(completion);
        }
        Ok(completions)
    }
}
