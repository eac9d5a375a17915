//! Families with linear attention, gated recurrences or short convolutions.

use std::collections::BTreeSet;

use super::attention::{Attention, ends_run, layer_types, listed_or, meaning};
use super::family::Config;
use super::latent::latent_size;
use super::recurrent::{ConvSection, KINDS, Kind, State, kinds, model};
use crate::Result;
use crate::model::{Buffer, DType, MAX_HEADS, Model, Role};

/// A delta rule's state. `keys` and `values` each give their heads, and the size of one.
fn delta_state([key_heads, key_size]: [u32; 2], [heads, value_size]: [u32; 2], kernel: u32) -> State {
    let sections = vec![
        ConvSection { name: "q", heads: key_heads, channels: key_size },
        ConvSection { name: "k", heads: key_heads, channels: key_size },
        ConvSection { name: "v", heads, channels: value_size },
    ];
    State { heads, matrix: Some([key_size, value_size]), kernel, sections }
}

pub(super) fn qwen3_next(config: &Config, dtype: DType) -> Result<Model> {
    let period = config.positive("full_attention_interval")?.unwrap_or(4);
    gated_delta(config, &kinds(config, |layer| ends_run(layer, period))?, dtype)
}

/// A model of fewer than four layers still has one with attention.
pub(super) fn olmo_hybrid(config: &Config, dtype: DType) -> Result<Model> {
    let period = config.layers()?.min(4);
    gated_delta(config, &kinds(config, |layer| ends_run(layer, period))?, dtype)
}

pub(super) fn lara_mini(config: &Config, dtype: DType) -> Result<Model> {
    use Kind::{Attention, Recurrent, Sliding};
    const BLOCKS: &[(&str, Kind)] =
        &[("linear_attention", Recurrent), ("full_attention", Attention), ("sliding_attention", Sliding)];
    let run = [Recurrent, Sliding, Recurrent, Attention, Sliding];
    gated_delta(config, &listed_or(config, BLOCKS, |layer| run[layer as usize % run.len()])?, dtype)
}

fn gated_delta(config: &Config, kinds: &[Kind], dtype: DType) -> Result<Model> {
    let key_heads = config.size_up_to("linear_num_key_heads", 16, MAX_HEADS)?;
    let value_heads = config.size_up_to("linear_num_value_heads", 32, MAX_HEADS)?;
    let state = delta_state(
        [key_heads, config.size("linear_key_head_dim", 128)?],
        [value_heads, config.size("linear_value_head_dim", 128)?],
        config.size("linear_conv_kernel_dim", 4)?,
    );
    model(config, kinds, &Attention::read(config)?.buffers(0, dtype), &state, dtype)
}

/// Released files keep the linear layers' sizes in an object of their own, which counts the layers from 1.
pub(super) fn kimi_linear(config: &Config, dtype: DType) -> Result<Model> {
    const ATTENDING: &str = "full_attn_layers";
    let Some(linear) = config.child("linear_attn_config")? else {
        let kinds = layer_types(config, "layer_types", config.layers()?, KINDS)?;
        let kinds = kinds.ok_or_else(|| config.missing("linear_attn_config"))?;
        let head = [config.size("linear_num_heads", 32)?, config.size("linear_head_dim", 128)?];
        return beside_latent(config, &kinds, head, config.size("linear_conv_kernel_dim", 4)?, dtype);
    };
    let attending: BTreeSet<u32> =
        linear.get(ATTENDING, "a list of layers")?.ok_or_else(|| linear.missing(ATTENDING))?;
    let kinds = kinds(config, |layer| attending.contains(&(layer + 1)))?;
    let head = [linear.size("num_heads", 32)?, linear.size("head_dim", 128)?];
    beside_latent(config, &kinds, head, linear.size("short_conv_kernel_size", 4)?, dtype)
}

pub(super) fn bailing_hybrid(config: &Config, dtype: DType) -> Result<Model> {
    let period = config.size("layer_group_size", 6)?;
    // The class saves the latent's rotary size as `head_dim`, and keeps the file's under the other name.
    let head = [config.heads()?, config.size(config.spelling(&["linear_head_dim", "head_dim"]), 128)?];
    let kinds = kinds(config, |layer| ends_run(layer, period))?;
    beside_latent(config, &kinds, head, config.size("short_conv_kernel_size", 4)?, dtype)
}

fn beside_latent(
    config: &Config,
    kinds: &[Kind],
    head: [u32; 2],
    kernel: u32,
    dtype: DType,
) -> Result<Model> {
    let latent = Buffer::new(0, Role::LATENT, dtype, latent_size(config, 512)?);
    model(config, kinds, &[latent], &delta_state(head, head, kernel), dtype)
}

pub(super) fn lfm2(config: &Config, dtype: DType) -> Result<Model> {
    const BLOCKS: &[(&str, Kind)] = &[("conv", Kind::Recurrent), ("full_attention", Kind::Attention)];
    let attending: Option<BTreeSet<u32>> = config.get("full_attn_idxs", "a list of layers")?;
    let rule = |layer| Kind::attention_if(attending.as_ref().is_none_or(|listed| listed.contains(&layer)));
    beside_convolution(config, &listed_or(config, BLOCKS, rule)?, dtype)
}

pub(super) fn lfm3(config: &Config, dtype: DType) -> Result<Model> {
    const BLOCKS: &[(&str, Kind)] = &[
        ("conv", Kind::Recurrent),
        ("full_attention", Kind::Attention),
        ("sliding_attention", Kind::Sliding),
    ];
    let rule = |layer: u32| match layer % 4 {
        2 => Kind::Attention,
        0 if layer > 0 => Kind::Sliding,
        _ => Kind::Recurrent,
    };
    beside_convolution(config, &listed_or(config, BLOCKS, rule)?, dtype)
}

/// Tensor parallelism splits the convolution's channels, so each counts as a head.
fn beside_convolution(config: &Config, kinds: &[Kind], dtype: DType) -> Result<Model> {
    let heads = config.hidden_size()?;
    let sections = vec![ConvSection { name: "x", heads, channels: 1 }];
    let state = State { heads, matrix: None, kernel: config.size("conv_L_cache", 3)?, sections };
    model(config, kinds, &Attention::read(config)?.buffers(0, dtype), &state, dtype)
}

/// The recurrence keeps one value per channel, and its gates mix channels only within a head.
pub(super) fn recurrent_gemma(config: &Config, dtype: DType) -> Result<Model> {
    const BLOCKS: &[(&str, Kind)] = &[("recurrent", Kind::Recurrent), ("attention", Kind::Attention)];
    const WINDOW: &str = "attention_window_size";
    let run = match config.get::<Vec<String>>("block_types", "a list of names")? {
        Some(names) if names.is_empty() => return Err(config.wrong("block_types", "it must not be empty")),
        Some(names) => names.iter().map(|name| meaning(config, "block_types", name, BLOCKS)).collect(),
        None => Ok(vec![Kind::Recurrent, Kind::Recurrent, Kind::Attention]),
    }?;
    let kinds: Vec<_> = run.into_iter().cycle().take(config.layers()? as usize).collect();
    let key = if config.mentions("sliding_window") { "sliding_window" } else { WINDOW };
    let window = config.window_under(key)?.ok_or_else(|| config.missing(key))?;
    let attention = Attention { window: Some(window), ..Attention::read(config)? };
    let heads = config.heads()?;
    let width = match config.positive("lru_width")? {
        Some(channels) if channels.is_multiple_of(heads) => channels / heads,
        Some(_) => return Err(config.wrong("lru_width", format_args!("{heads} heads do not divide it"))),
        None => config.hidden_per_head()?,
    };
    let kernel = config.size("conv1d_width", 4)?;
    let state = State {
        heads,
        matrix: Some([width, 1]),
        kernel,
        sections: vec![ConvSection { name: "x", heads, channels: width }],
    };
    model(config, &kinds, &attention.buffers(0, dtype), &state, dtype)
}
