//! The tokens of a cache of which a receiver may take any prefix, such as a conversation so far.

use sha2::{Digest, Sha256};

use crate::{Result, ensure};

/// The hash is kept at every multiple of this, so that checking a prefix takes the same time for any length.
const TOKENS_PER_STATE: usize = 256;
const MAX_MARKS: u32 = 64;
const LEAST_STEP: u32 = 16;
const MARK_DIGITS: usize = 16;

/// What [`with_prompt`](super::RequestParams::with_prompt) makes of some tokens.
pub(super) fn prompt_hash(tokens: &[u32]) -> String {
    digits(extended(Sha256::new(), tokens))
}

fn extended(mut hash: Sha256, tokens: &[u32]) -> Sha256 {
    for token in tokens {
        hash.update(token.to_le_bytes());
    }
    hash
}

fn digits(hash: Sha256) -> String {
    format!("{:.32x}", hash.finalize())
}

/// What the sender keeps, to check a receiver's prefix.
pub(crate) struct History {
    tokens: Vec<u32>,
    states: Vec<Sha256>,
}

impl History {
    pub fn new(tokens: &[u32]) -> Self {
        let mut states = vec![Sha256::new()];
        for chunk in tokens.chunks_exact(TOKENS_PER_STATE) {
            states.push(extended(states[states.len() - 1].clone(), chunk));
        }
        Self { tokens: tokens.to_vec(), states }
    }

    /// The prompt hash of its first `len` tokens, if it has that many.
    pub fn hash_of(&self, len: u32) -> Option<String> {
        let prefix = self.tokens.get(..len as usize)?;
        let whole = prefix.len() / TOKENS_PER_STATE;
        Some(digits(extended(self.states[whole].clone(), &prefix[whole * TOKENS_PER_STATE..])))
    }

    pub fn outline(&self) -> HistoryOutline {
        let tokens = self.tokens.len() as u32;
        let hashes = marked_lengths(tokens).filter_map(|len| self.hash_of(len));
        HistoryOutline { tokens, marks: hashes.map(|hash| hash[..MARK_DIGITS].to_owned()).collect() }
    }
}

/// What an offer's parameters say of its history: its length, and hashes of up to 64 of its prefixes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HistoryOutline {
    pub(super) tokens: u32,
    pub(super) marks: String,
}

impl HistoryOutline {
    pub(super) fn new(tokens: u32, marks: String) -> Result<Self> {
        let is_whole = marks.is_ascii() && marks.len() == MARK_DIGITS * marked_lengths(tokens).count();
        ensure!(is_whole, Invalid, "history_marks do not belong to a history of {tokens} tokens");
        Ok(Self { tokens, marks })
    }

    /// How many tokens are on offer.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The longest prefix that `prompt` is known to share with it. That is all of it if `prompt` goes on from it.
    /// Otherwise it may fall short of the truth, by less than 16 tokens or a 32nd of the history.
    pub fn shared_prefix(&self, prompt: &[u32]) -> u32 {
        let mut hash = Sha256::new();
        let mut shared = 0;
        for (len, mark) in marked_lengths(self.tokens).zip(self.marks.as_bytes().chunks(MARK_DIGITS)) {
            let Some(more) = prompt.get(shared as usize..len as usize) else { break };
            hash = extended(hash, more);
            if !digits(hash.clone()).as_bytes().starts_with(mark) {
                break;
            }
            shared = len;
        }
        shared
    }
}

fn marked_lengths(tokens: u32) -> impl Iterator<Item = u32> {
    let step = tokens.div_ceil(MAX_MARKS).next_power_of_two().max(LEAST_STEP);
    (1..=tokens.div_ceil(step)).map(move |mark| mark.saturating_mul(step).min(tokens))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_prefix_has_the_hash_of_the_same_prompt() {
        let tokens = Vec::from_iter(0..600);
        let history = History::new(&tokens);
        for len in 0..=600 {
            assert_eq!(history.hash_of(len), Some(prompt_hash(&tokens[..len as usize])));
        }
        assert_eq!(history.hash_of(601), None);
    }

    #[test]
    fn the_shared_prefix_is_the_last_mark_before_the_first_difference() {
        let outline = History::new(&Vec::from_iter(0..70)).outline();
        let shared = |len: u32, changed: u32| {
            outline.shared_prefix(&Vec::from_iter((0..len).map(|token| token + u32::from(token == changed))))
        };
        assert_eq!(
            [shared(90, 80), shared(70, 99), shared(90, 69), shared(90, 32), shared(40, 99)],
            [70, 70, 64, 32, 32]
        );
        assert_eq!(shared(90, 3), 0);
        assert!(marked_lengths(u32::MAX).count() <= MAX_MARKS as usize);
    }
}
