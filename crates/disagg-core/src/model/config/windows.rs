//! Families whose caches differ only in which layers have a window or chunks, where the file does not list them.

use super::attention::{Attention, by_rule, ends_run, layer_types};
use super::family::Config;
use crate::Result;
use crate::model::{DType, LifeCycle, Model};

/// The last layer of each run is full.
pub(super) fn last_of<const PERIOD: u32>(config: &Config, dtype: DType) -> Result<Model> {
    by_rule(config, dtype, |layer| !ends_run(layer, PERIOD))
}

pub(super) fn first_of_four(config: &Config, dtype: DType) -> Result<Model> {
    by_rule(config, dtype, |layer| !layer.is_multiple_of(4))
}

pub(super) fn by_pattern(config: &Config, dtype: DType) -> Result<Model> {
    last_of_run(config, dtype, "sliding_window_pattern")
}

pub(super) fn afmoe(config: &Config, dtype: DType) -> Result<Model> {
    last_of_run(config, dtype, "global_attn_every_n_layers")
}

pub(super) fn ergo(config: &Config, dtype: DType) -> Result<Model> {
    last_of_run(config, dtype, "global_attention_every_n_layers")
}

fn last_of_run(config: &Config, dtype: DType, period_key: &str) -> Result<Model> {
    // Beside the list it is never read, and may be a text such as "LLLG".
    let period = if config.has("layer_types") { None } else { config.positive(period_key)? };
    by_rule(config, dtype, |layer| !ends_run(layer, period.unwrap_or(4)))
}

pub(super) fn beam(config: &Config, dtype: DType) -> Result<Model> {
    let last = config.layers()? - 1;
    by_rule(config, dtype, |layer| !ends_run(layer, 6) && layer != last)
}

pub(super) fn flint(config: &Config, dtype: DType) -> Result<Model> {
    let last = config.layers()? - 1;
    by_rule(config, dtype, |layer| layer >= 2 && layer % 4 != 1 && layer != last)
}

/// The leading dense layers have a pattern of their own.
pub(super) fn cohere2_moe(config: &Config, dtype: DType) -> Result<Model> {
    let dense = config.number("first_k_dense_replace", 0..=u32::MAX)?.unwrap_or(0);
    let dense_period = config.positive("prefix_dense_sliding_window_pattern")?.unwrap_or(1);
    let period = config.positive("sliding_window_pattern")?.unwrap_or(4);
    by_rule(config, dtype, |layer| match layer.checked_sub(dense) {
        Some(later) => !ends_run(later, period),
        None => !ends_run(layer, dense_period),
    })
}

pub(super) fn dots1(config: &Config, dtype: DType) -> Result<Model> {
    let windowed = config.window()?.is_some();
    let first = config.number("max_window_layers", 0..=u32::MAX)?.unwrap_or(62);
    by_rule(config, dtype, |layer| windowed && layer >= first)
}

/// The layers without a rotary embedding slide, once that is switched on.
pub(super) fn smollm3(config: &Config, dtype: DType) -> Result<Model> {
    let windowed = config.flag("use_sliding_window")? == Some(true) && config.window()?.is_some();
    let has_rotary = rotary_layers(config)?;
    by_rule(config, dtype, |layer| windowed && !has_rotary[layer as usize])
}

/// The layers with a rotary embedding attend in chunks.
pub(super) fn llama4(config: &Config, dtype: DType) -> Result<Model> {
    const CHUNKED: &[(&str, bool)] = &[("full_attention", false), ("chunked_attention", true)];
    let layers = config.layers()?;
    let chunk = config.setting("attention_chunk_size", Some(8192))?;
    let chunked =
        layer_types(config, "layer_types", layers, CHUNKED)?.map_or_else(|| rotary_layers(config), Ok)?;
    let attention = Attention::read(config)?;
    let buffers = (0..).zip(chunked).flat_map(|(layer, is_chunked)| {
        let life =
            chunk.filter(|_| is_chunked).map_or(LifeCycle::Full, |tokens| LifeCycle::Chunked { tokens });
        attention.buffers(layer, dtype).map(|buffer| buffer.life(life))
    });
    Model::new(layers, buffers)
}

/// Despite its name, `no_rope_layers` has a 1 for each layer with a rotary embedding. Released files leave it empty.
fn rotary_layers(config: &Config) -> Result<Vec<bool>> {
    const KEY: &str = "no_rope_layers";
    let layers = config.layers()?;
    let listed: Vec<u8> = config.get(KEY, "a list of 0 and 1")?.unwrap_or_default();
    if listed.is_empty() {
        let period = config.positive("no_rope_layer_interval")?.unwrap_or(4);
        return Ok((0..layers).map(|layer| !ends_run(layer, period)).collect());
    }
    let listed = listed.get(..layers as usize);
    let listed = listed.ok_or_else(|| config.wrong(KEY, format_args!("the model has {layers} layers")))?;
    Ok(listed.iter().map(|&entry| entry != 0).collect())
}
