//! Families with multi-head latent attention, some with the keys of a sparse-attention indexer.

use super::attention::{layer_types, meaning};
use super::family::Config;
use crate::Result;
use crate::model::{Buffer, DType, MAX_LAYERS, Model, Role};

const INDEXED: &[(&str, ())] = &[("indexed_attention", ()), ("deepseek_sparse_attention", ())];
const RUNS_INDEXER: &[(&str, bool)] = &[("full", true), ("shared", false)];

pub(super) fn deepseek(config: &Config, dtype: DType) -> Result<Model> {
    dense(config, 512, dtype)
}

pub(super) fn glm4_moe_lite(config: &Config, dtype: DType) -> Result<Model> {
    if config.has("head_dim") && config.positive("head_dim")? != config.positive("qk_rope_head_dim")? {
        return Err(config.wrong("head_dim", "this type takes it as another name for `qk_rope_head_dim`"));
    }
    deepseek(config, dtype)
}

pub(super) fn mistral4(config: &Config, dtype: DType) -> Result<Model> {
    dense(config, 256, dtype)
}

fn dense(config: &Config, default_rank: u32, dtype: DType) -> Result<Model> {
    // Some engines take this key as the sign of an indexer, whereas transformers ignores it.
    if config.has("index_topk") {
        let why = "this type has no indexer; if the model has one, its `model_type` is \"deepseek_v32\"";
        return Err(config.wrong("index_topk", why));
    }
    let layers = config.layers()?;
    let latent = latent_size(config, default_rank)?;
    layer_types(config, "layer_types", layers, &[("full_attention", ())])?;
    Model::new(layers, (0..layers).map(|layer| Buffer::new(layer, Role::LATENT, dtype, latent)))
}

pub(super) fn deepseek_v32(config: &Config, dtype: DType) -> Result<Model> {
    sparse(config, dtype, |_| true, |_| true)
}

pub(super) fn glm_moe_dsa(config: &Config, dtype: DType) -> Result<Model> {
    let indexers = indexers(config, config.layers()?)?;
    sparse(config, dtype, |_| true, |layer| indexers[layer as usize])
}

pub(super) fn hy_v4(config: &Config, dtype: DType) -> Result<Model> {
    let listed = layer_types(config, "indexer_types", config.layers()?, RUNS_INDEXER)?;
    let has_indexer =
        |layer: u32| listed.as_ref().map_or(layer == 0 || layer % 4 == 1, |list| list[layer as usize]);
    sparse(config, dtype, |_| true, has_indexer)
}

/// Each of its `num_layers` has two attention blocks, which engines number as layers.
pub(super) fn longcat(config: &Config, dtype: DType) -> Result<Model> {
    let layers = 2 * config.size_up_to("num_layers", 28, MAX_LAYERS / 2)?;
    let latent = latent_size(config, 512)?;
    Model::new(layers, (0..layers).map(|layer| Buffer::new(layer, Role::LATENT, dtype, latent)))
}

/// A layer may borrow an earlier layer's latent, and, apart from that, its choice of tokens.
pub(super) fn mistral_large4(config: &Config, dtype: DType) -> Result<Model> {
    let layers = config.layers()?;
    let sources =
        config.per_layer::<u32>("kv_source_layers", layers)?.unwrap_or_else(|| (0..layers).collect());
    let owns = |layer: u32| sources[layer as usize] == layer;
    if !(0..layers).zip(&sources).all(|(layer, &source)| source <= layer && owns(source)) {
        return Err(config.wrong("kv_source_layers", "a layer borrows only from an earlier one with a cache"));
    }
    let indexers = indexers(config, layers)?;
    sparse(config, dtype, owns, |layer| indexers[layer as usize])
}

/// Which layers run an indexer, from the first of four ways of saying so.
fn indexers(config: &Config, layers: u32) -> Result<Vec<bool>> {
    const PATTERN: &str = "index_topk_pattern";
    let key = config.spelling(&["indexer_types", PATTERN]);
    if let Ok(Some(pattern)) = config.string(key) {
        if pattern.len() != layers as usize {
            return Err(config.wrong(key, format_args!("it must have a letter for each of {layers} layers")));
        }
        let letter = |letter: char| meaning(config, key, &letter.to_string(), &[("F", true), ("S", false)]);
        return pattern.chars().map(letter).collect();
    }
    if let Some(listed) = layer_types(config, key, layers, RUNS_INDEXER)? {
        return Ok(listed);
    }
    let period = config.number("index_topk_freq", 0..=u32::MAX)?.unwrap_or(1).max(1);
    let offset = config.number("index_skip_topk_offset", 0..=u32::MAX)?.unwrap_or(2);
    Ok((0..layers).map(|layer| (layer + 1).saturating_sub(offset).is_multiple_of(period)).collect())
}

fn sparse(
    config: &Config,
    dtype: DType,
    has_latent: impl Fn(u32) -> bool,
    has_indexer: impl Fn(u32) -> bool,
) -> Result<Model> {
    let layers = config.layers()?;
    let latent = latent_size(config, 512)?;
    layer_types(config, "layer_types", layers, INDEXED)?;
    // All of the indexer's heads score against one key.
    let index_key = config.size("index_head_dim", 128)?;
    let buffers = (0..layers).flat_map(|layer| {
        [
            has_latent(layer).then(|| Buffer::new(layer, Role::LATENT, dtype, latent)),
            has_indexer(layer).then(|| Buffer::new(layer, Role::INDEX_KEY, dtype, index_key)),
        ]
    });
    Model::new(layers, buffers.flatten())
}

pub(super) fn latent_size(config: &Config, default_rank: u32) -> Result<u32> {
    let rank = config.size("kv_lora_rank", default_rank)?;
    let rotary = config.size("qk_rope_head_dim", 64)?;
    rank.checked_add(rotary)
        .ok_or_else(|| config.wrong("kv_lora_rank", "with `qk_rope_head_dim`, it overflows"))
}
