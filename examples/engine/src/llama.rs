//! The Llama forward pass, whose attention reads its history only from a [`KvStore`].

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{D, Device, Tensor};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::store::{KvShape, KvStore};
use crate::weights::Weights;

/// Tokens that attend at a time, so that the scores' memory is not quadratic in the prompt.
const QUERY_BLOCK: usize = 128;

/// A model's weights. It holds nothing of any sequence, so threads may share it.
pub struct Llama {
    config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    unembedding: Tensor,
    tokens_run: AtomicUsize,
}

struct Layer {
    attention_norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    mlp_norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Llama {
    /// Reads the weights as f32. Fails on a variant that is not implemented, such as scaled RoPE.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let config = fs::read_to_string(&checkpoint.config)
            .map_err(Into::into)
            .and_then(|text| Config::parse(&text))
            .with_context(|| format!("cannot use {}", checkpoint.config.display()))?;
        Weights::open(&checkpoint.weights)
            .and_then(|weights| Self::from_weights(config, weights))
            .with_context(|| format!("cannot use {}", checkpoint.weights.display()))
    }

    fn from_weights(config: Config, mut weights: Weights) -> Result<Self> {
        let Config { kv, heads, hidden, intermediate, vocabulary, tied_embeddings, .. } = config;
        let embedding = weights.read("model.embed_tokens", &[vocabulary, hidden])?;
        let unembedding = if tied_embeddings {
            embedding.clone()
        } else {
            weights.read("lm_head", &[vocabulary, hidden])?
        };
        let norm = weights.read("model.norm", &[hidden])?;
        let mut layers = Vec::new();
        for index in 0..kv.layers {
            let mut read =
                |name, shape: &[usize]| weights.read(&format!("model.layers.{index}.{name}"), shape);
            layers.push(Layer {
                attention_norm: read("input_layernorm", &[hidden])?,
                query: read("self_attn.q_proj", &[heads * kv.head_size, hidden])?,
                key: read("self_attn.k_proj", &[kv.token_len(), hidden])?,
                value: read("self_attn.v_proj", &[kv.token_len(), hidden])?,
                output: read("self_attn.o_proj", &[hidden, heads * kv.head_size])?,
                mlp_norm: read("post_attention_layernorm", &[hidden])?,
                gate: read("mlp.gate_proj", &[intermediate, hidden])?,
                up: read("mlp.up_proj", &[intermediate, hidden])?,
                down: read("mlp.down_proj", &[hidden, intermediate])?,
            });
        }
        Ok(Self { config, embedding, layers, norm, unembedding, tokens_run: AtomicUsize::new(0) })
    }

    /// The dimensions of what this model puts in a [`KvStore`].
    pub fn shape(&self) -> KvShape {
        self.config.kv
    }

    /// Whether the model ends its text with `token`.
    pub fn is_end(&self, token: u32) -> bool {
        self.config.end_tokens.contains(&token)
    }

    /// How many tokens have been through a successful [`forward`](Self::forward).
    pub fn tokens_run(&self) -> usize {
        self.tokens_run.load(Ordering::Relaxed)
    }

    /// Runs `tokens`, which follow the `position` tokens in `store`, and returns the last one's logits.
    ///
    /// For each layer in order it calls [`KvStore::append`] once and then [`KvStore::history`], so a
    /// failure may leave only the first layers appended. On one kind of CPU the same calls give the same
    /// bits in any process, but the same tokens divided into other calls may round differently.
    pub fn forward(&self, tokens: &[u32], position: usize, store: &mut dyn KvStore) -> Result<Vec<f32>> {
        let Config { kv, vocabulary, max_tokens, .. } = self.config;
        let total = position.saturating_add(tokens.len());
        ensure!(!tokens.is_empty(), "there are no tokens to run");
        ensure!(total <= max_tokens, "{total} tokens exceed the model's limit of {max_tokens}");
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            bail!("token {token} is outside the model's vocabulary of {vocabulary}");
        }

        let rope = Rope::new(&self.config, position..total);
        let mut x = self.embedding.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = self.rms_norm(&x, &layer.attention_norm)?;
            let queries = rope.rotate(to_vec(&linear(&normed, &layer.query)?)?);
            let keys = rope.rotate(to_vec(&linear(&normed, &layer.key)?)?);
            store.append(index, position, &keys, &to_vec(&linear(&normed, &layer.value)?)?)?;

            let (keys, values) = store.history(index, total)?;
            ensure!(
                [keys.len(), values.len()] == [total * kv.token_len(); 2],
                "the store's history of layer {index} is not {total} tokens long"
            );
            x = (x + linear(&self.attend(queries, keys, values, position)?, &layer.output)?)?;

            let normed = self.rms_norm(&x, &layer.mlp_norm)?;
            let gated = (linear(&normed, &layer.gate)?.silu()? * linear(&normed, &layer.up)?)?;
            x = (x + linear(&gated, &layer.down)?)?;
        }
        let last = self.rms_norm(&x.narrow(0, tokens.len() - 1, 1)?, &self.norm)?;
        let logits = to_vec(&linear(&last, &self.unembedding)?)?;
        self.tokens_run.fetch_add(tokens.len(), Ordering::Relaxed);
        Ok(logits)
    }

    /// Causal attention for the tokens from `position` on, as `[token][head * head size]`.
    fn attend(&self, queries: Vec<f32>, keys: Vec<f32>, values: Vec<f32>, position: usize) -> Result<Tensor> {
        let KvShape { kv_heads, head_size, .. } = self.config.kv;
        let group = self.config.heads / kv_heads;
        let total = keys.len() / (kv_heads * head_size);
        let by_kv_head = |data, tokens: usize| {
            Tensor::from_vec(data, (tokens, kv_heads, ()), &Device::Cpu)?.transpose(0, 1)
        };
        let queries = by_kv_head(queries, total - position)?;
        let keys = by_kv_head(keys, total)?;
        let values = by_kv_head(values, total)?;

        let mut blocks = Vec::new();
        for start in (position..total).step_by(QUERY_BLOCK) {
            let end = total.min(start + QUERY_BLOCK);
            let len = end - start;
            // The heads that share a KV head become rows of one matrix, so no key is repeated.
            let rows =
                queries.narrow(1, start - position, len)?.reshape((kv_heads, len * group, head_size))?;
            let mut scores =
                to_vec(&(rows / (head_size as f64).sqrt())?.matmul(&keys.narrow(1, 0, end)?.t()?)?)?;
            for (index, row) in scores.chunks_exact_mut(end).enumerate() {
                let token = start + index / group % len;
                let (past, future) = row.split_at_mut(token + 1);
                softmax(past);
                future.fill(0.0);
            }
            let shares = Tensor::from_vec(scores, (kv_heads, len * group, end), &Device::Cpu)?;
            let mixed = shares.matmul(&values.narrow(1, 0, end)?)?;
            blocks.push(mixed.reshape((kv_heads, len, ()))?.transpose(0, 1)?.flatten_from(1)?);
        }
        Ok(Tensor::cat(&blocks, 0)?)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + self.config.norm_epsilon)?.sqrt()?;
        Ok(x.broadcast_div(&rms)?.broadcast_mul(weight)?)
    }
}

/// The rotary position embedding of a run of tokens: a sine and cosine per token and pair of elements.
struct Rope(Vec<Vec<(f32, f32)>>);

impl Rope {
    fn new(config: &Config, positions: std::ops::Range<usize>) -> Self {
        let pairs = config.kv.head_size / 2;
        let turn = |position: usize, pair: usize| {
            let (sin, cos) = (position as f64 / config.rope_theta.powf(pair as f64 / pairs as f64)).sin_cos();
            (sin as f32, cos as f32)
        };
        Self(positions.map(|position| (0..pairs).map(|pair| turn(position, pair)).collect()).collect())
    }

    /// Rotates `[token][head][head size]`. Hub checkpoints pair a head's first half with its second.
    fn rotate(&self, mut data: Vec<f32>) -> Vec<f32> {
        let token_len = data.len() / self.0.len();
        for (token, turns) in data.chunks_exact_mut(token_len).zip(&self.0) {
            for head in token.chunks_exact_mut(2 * turns.len()) {
                let (first, second) = head.split_at_mut(turns.len());
                for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(turns) {
                    let rotated_a = *a * cos - *b * sin;
                    *b = *a * sin + *b * cos;
                    *a = rotated_a;
                }
            }
        }
        data
    }
}

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(x.matmul(&weight.t()?)?)
}

fn softmax(scores: &mut [f32]) {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for score in scores.iter_mut() {
        *score = (*score - max).exp();
    }
    let sum: f32 = scores.iter().sum();
    for score in scores {
        *score /= sum;
    }
}

fn to_vec(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}
