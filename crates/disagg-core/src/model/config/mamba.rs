//! Families with Mamba layers, of the first or the second kind.

use std::collections::BTreeSet;

use super::attention::{Attention, meaning};
use super::family::Config;
use super::recurrent::{ConvSection, KINDS, Kind, State, by_rule, kinds, model};
use crate::Result;
use crate::model::{DType, MAX_HEADS, MAX_LAYERS, Model};

/// The first Mamba has no heads: tensor parallelism splits its channels, so each counts as one.
fn first_state(channels: u32, state_size: u32, kernel: u32) -> State {
    let sections = vec![ConvSection { name: "x", heads: channels, channels: 1 }];
    State { heads: channels, matrix: Some([1, state_size]), kernel, sections }
}

fn second_state(heads: u32, head_size: u32, groups: u32, state_size: u32, kernel: u32) -> State {
    let sections = vec![
        ConvSection { name: "x", heads, channels: head_size },
        ConvSection { name: "b", heads: groups, channels: state_size },
        ConvSection { name: "c", heads: groups, channels: state_size },
    ];
    State { heads, matrix: Some([head_size, state_size]), kernel, sections }
}

pub(super) fn mamba(config: &Config, dtype: DType) -> Result<Model> {
    // The stated size wins: released files carry an `expand` that contradicts it.
    let channels = match config.number("intermediate_size", 1..=MAX_HEADS)? {
        Some(channels) => channels,
        None => expanded(config, "expand")?,
    };
    let state = first_state(channels, config.size("state_size", 16)?, config.size("conv_kernel", 4)?);
    model(config, &by_rule(config.layers()?, |_| false), &[], &state, dtype)
}

pub(super) fn mamba2(config: &Config, dtype: DType) -> Result<Model> {
    let state = second_state(
        config.size_up_to("num_heads", 128, MAX_HEADS)?,
        config.size("head_dim", 64)?,
        config.size_up_to("n_groups", 8, MAX_HEADS)?,
        config.size("state_size", 128)?,
        config.size("conv_kernel", 4)?,
    );
    model(config, &by_rule(config.layers()?, |_| false), &[], &state, dtype)
}

pub(super) fn jamba(config: &Config, dtype: DType) -> Result<Model> {
    let period = config.size("attn_layer_period", 8)?;
    let offset = config.number("attn_layer_offset", 0..=period - 1)?;
    let offset = offset.ok_or_else(|| config.missing("attn_layer_offset"))?;
    let channels = expanded(config, "mamba_expand")?;
    let state = first_state(channels, config.size("mamba_d_state", 16)?, config.size("mamba_d_conv", 4)?);
    let kinds = by_rule(config.layers()?, |layer| layer % period == offset);
    model(config, &kinds, &Attention::read(config)?.buffers(0, dtype), &state, dtype)
}

pub(super) fn bamba(config: &Config, dtype: DType) -> Result<Model> {
    let attending: BTreeSet<u32> = config.get("attn_layer_indices", "a list of layers")?.unwrap_or_default();
    hybrid(config, &by_rule(config.layers()?, |layer| attending.contains(&layer)), None, dtype)
}

pub(super) fn granite_hybrid(config: &Config, dtype: DType) -> Result<Model> {
    hybrid(config, &kinds(config, |_| false)?, None, dtype)
}

/// Every layer runs attention and Mamba 2 side by side.
pub(super) fn falcon_h1(config: &Config, dtype: DType) -> Result<Model> {
    let channels = config.setting("mamba_d_ssm", Some(1024))?;
    hybrid(config, &vec![Kind::Both; config.layers()? as usize], channels, dtype)
}

/// Attention and Mamba 2, under Bamba's keys. Without `channels`, they are a multiple of the hidden size.
fn hybrid(config: &Config, kinds: &[Kind], channels: Option<u32>, dtype: DType) -> Result<Model> {
    let heads = config.size_up_to("mamba_n_heads", 128, MAX_HEADS)?;
    let channels = channels.map_or_else(|| expanded(config, "mamba_expand"), Ok)?;
    let automatic = config.string("mamba_d_head").is_ok_and(|size| size.is_none_or(|size| size == "auto"));
    let head_size = if automatic { channels / heads } else { config.size("mamba_d_head", 0)? };
    if heads.checked_mul(head_size) != Some(channels) {
        let why = format_args!("{heads} Mamba heads of {head_size} do not make {channels} channels");
        return Err(config.wrong("mamba_n_heads", why));
    }
    let state = second_state(
        heads,
        head_size,
        config.size_up_to("mamba_n_groups", 1, MAX_HEADS)?,
        config.size("mamba_d_state", 256)?,
        config.size("mamba_d_conv", 4)?,
    );
    model(config, kinds, &Attention::read(config)?.buffers(0, dtype), &state, dtype)
}

pub(super) fn nemotron_h(config: &Config, dtype: DType) -> Result<Model> {
    let kinds = nemotron_h_layers(config)?;
    let head_size = match config.positive(config.spelling(&["head_dim", "attention_head_dim"]))? {
        Some(head_size) => head_size,
        None => config.head_size()?,
    };
    let attention = Attention { heads: config.kv_heads()?, head_size, window: None };
    // Where a file has both spellings, the class prefers the older.
    let key = |old, new| if config.has(old) { old } else { new };
    let state = second_state(
        config.size_up_to("mamba_num_heads", 128, MAX_HEADS)?,
        config.size("mamba_head_dim", 64)?,
        config.size_up_to(key("mamba_n_groups", "n_groups"), 8, MAX_HEADS)?,
        config.size("ssm_state_size", 128)?,
        config.size(key("mamba_d_conv", "conv_kernel"), 4)?,
    );
    model(config, &kinds, &attention.buffers(0, dtype), &state, dtype)
}

/// The layout is never defaulted: the class's own is a four-layer placeholder.
fn nemotron_h_layers(config: &Config) -> Result<Vec<Kind>> {
    const PATTERN: &str = "hybrid_override_pattern";
    const LETTERS: &[(&str, Kind)] =
        &[("M", Kind::Recurrent), ("*", Kind::Attention), ("-", Kind::FeedForward), ("E", Kind::FeedForward)];
    let mut key = config.spelling(&["layer_types", "layers_block_type"]);
    let kinds = match config.get::<Vec<String>>(key, "a list of names")? {
        Some(names) => {
            names.iter().map(|name| meaning(config, key, name, KINDS)).collect::<Result<Vec<_>>>()?
        }
        None => {
            key = PATTERN;
            let pattern = config.string(key)?.ok_or_else(|| config.missing(key))?;
            pattern
                .chars()
                .map(|letter| meaning(config, key, &letter.to_string(), LETTERS))
                .collect::<Result<_>>()?
        }
    };
    let count = kinds.len();
    if !(1..=MAX_LAYERS as usize).contains(&count) {
        return Err(config.wrong(key, format_args!("a model has 1 to {MAX_LAYERS} layers, not {count}")));
    }
    // One of the two was edited, and engines differ in which they believe.
    if config.positive("num_hidden_layers")?.is_some_and(|layers| layers as usize != count) {
        return Err(
            config.wrong("num_hidden_layers", format_args!("{} has {count} layers", config.name(key)))
        );
    }
    Ok(kinds)
}

fn expanded(config: &Config, key: &str) -> Result<u32> {
    let channels = config.size(key, 2)?.checked_mul(config.hidden_size()?);
    channels.ok_or_else(|| config.wrong(key, "times `hidden_size`, it overflows"))
}
