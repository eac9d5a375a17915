//! Where attention keeps its history: the interface, and the plain store of an undivided run.

use anyhow::{Context, Result, ensure};

/// The dimensions of a model's KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// Layers, each with keys and values of its own.
    pub layers: usize,
    /// Key and value heads in a layer.
    pub kv_heads: usize,
    /// Elements in one head's key or value.
    pub head_size: usize,
}

impl KvShape {
    /// Elements in one token's keys, or in its values, in one layer.
    pub fn token_len(&self) -> usize {
        self.kv_heads * self.head_size
    }
}

/// The keys and values of one sequence.
pub trait KvStore {
    /// Stores one layer's keys and values (after RoPE) for the tokens from `position` on, each laid out
    /// `[token][kv head][head size]`.
    fn append(&mut self, layer: usize, position: usize, keys: &[f32], values: &[f32]) -> Result<()>;

    /// That layer's keys and values for tokens `0..tokens`, in the same layout.
    fn history(&self, layer: usize, tokens: usize) -> Result<(Vec<f32>, Vec<f32>)>;
}

/// A [`KvStore`] in growing vectors. It refuses an append that does not start where the layer ends.
#[derive(Clone, Debug)]
pub struct PlainStore {
    token_len: usize,
    layers: Vec<(Vec<f32>, Vec<f32>)>,
}

impl PlainStore {
    /// An empty store for a model of this shape.
    pub fn new(shape: KvShape) -> Self {
        Self { token_len: shape.token_len(), layers: vec![Default::default(); shape.layers] }
    }
}

impl KvStore for PlainStore {
    fn append(&mut self, layer: usize, position: usize, keys: &[f32], values: &[f32]) -> Result<()> {
        let (old_keys, old_values) =
            self.layers.get_mut(layer).with_context(|| format!("no layer {layer}"))?;
        ensure!(
            old_keys.len() == position * self.token_len,
            "layer {layer} does not end at token {position}"
        );
        ensure!(
            keys.len() == values.len() && keys.len().is_multiple_of(self.token_len),
            "keys and values must cover the same whole tokens"
        );
        old_keys.extend_from_slice(keys);
        old_values.extend_from_slice(values);
        Ok(())
    }

    fn history(&self, layer: usize, tokens: usize) -> Result<(Vec<f32>, Vec<f32>)> {
        let (keys, values) = self.layers.get(layer).with_context(|| format!("no layer {layer}"))?;
        let len = tokens * self.token_len;
        ensure!(len <= keys.len(), "layer {layer} holds fewer than {tokens} tokens");
        Ok((keys[..len].to_vec(), values[..len].to_vec()))
    }
}
