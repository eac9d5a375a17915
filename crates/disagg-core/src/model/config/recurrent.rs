//! Families with recurrent layers, whose state has one size whatever the prompt's length.

use super::attention::{Attention, ends_run, layer_types, meaning};
use super::family::Config;
use crate::model::{Buffer, DType, LifeCycle, MAX_HEADS, MAX_LAYERS, Model, Role};
use crate::{Result, error};

#[derive(Clone, Copy)]
enum Kind {
    Attention,
    Recurrent,
    Both,
    FeedForward,
}

const KINDS: &[(&str, Kind)] = &[
    ("full_attention", Kind::Attention),
    ("attention", Kind::Attention),
    ("linear_attention", Kind::Recurrent),
    ("mamba", Kind::Recurrent),
    ("mlp", Kind::FeedForward),
    ("moe", Kind::FeedForward),
];

/// What one recurrent layer caches.
struct State {
    heads: u32,
    /// The two sides of a head's matrix.
    matrix: [u32; 2],
    kernel: u32,
    sections: Vec<ConvSection>,
}

/// One section of a convolution state, which is a buffer of its own.
struct ConvSection {
    name: &'static str,
    heads: u32,
    /// Per head.
    channels: u32,
}

impl State {
    fn mamba2(heads: u32, head_size: u32, groups: u32, state_size: u32, kernel: u32) -> Self {
        let sections = vec![
            ConvSection { name: "x", heads, channels: head_size },
            ConvSection { name: "b", heads: groups, channels: state_size },
            ConvSection { name: "c", heads: groups, channels: state_size },
        ];
        Self { heads, matrix: [head_size, state_size], kernel, sections }
    }

    fn buffers(&self, layer: u32, dtype: DType) -> Result<Vec<Buffer>> {
        let buffer = |role: Role, heads, [rows, columns]: [u32; 2]| -> Result<Buffer> {
            let values = rows.checked_mul(columns);
            let values =
                values.ok_or_else(|| error!(Invalid, "a {role} of {rows} x {columns} is too large"))?;
            Ok(Buffer::new(layer, role, dtype, values).by_head(heads).life(LifeCycle::PerRequest))
        };
        // The kernel's last column is the token being decoded, so it is never kept.
        let columns = self.kernel - 1;
        let mut buffers = vec![buffer(Role::SSM_STATE, self.heads, self.matrix)?];
        if columns > 0 {
            for section in &self.sections {
                buffers.push(buffer(Role::conv(section.name), section.heads, [section.channels, columns])?);
            }
        }
        Ok(buffers)
    }
}

fn model(kinds: &[Kind], attention: Option<Attention>, state: &State, dtype: DType) -> Result<Model> {
    let mut buffers = Vec::new();
    for (layer, kind) in (0..).zip(kinds) {
        if matches!(kind, Kind::Attention | Kind::Both)
            && let Some(attention) = attention
        {
            buffers.extend(attention.buffers(layer, dtype));
        }
        if let Kind::Recurrent | Kind::Both = kind {
            buffers.extend(state.buffers(layer, dtype)?);
        }
    }
    Model::new(kinds.len() as u32, buffers)
}

pub(super) fn qwen3_next(config: &Config, dtype: DType) -> Result<Model> {
    let layers = config.layers()?;
    let period = config.positive("full_attention_interval")?.unwrap_or(4);
    let by_rule = |layer| if ends_run(layer, period) { Kind::Attention } else { Kind::Recurrent };
    let kinds = layer_types(config, "layer_types", layers, KINDS)?;
    let kinds = kinds.unwrap_or_else(|| (0..layers).map(by_rule).collect());
    let key_heads = config.size_up_to("linear_num_key_heads", 16, MAX_HEADS)?;
    let heads = config.size_up_to("linear_num_value_heads", 32, MAX_HEADS)?;
    let key_size = config.size("linear_key_head_dim", 128)?;
    let value_size = config.size("linear_value_head_dim", 128)?;
    let state = State {
        heads,
        matrix: [key_size, value_size],
        kernel: config.size("linear_conv_kernel_dim", 4)?,
        sections: vec![
            ConvSection { name: "q", heads: key_heads, channels: key_size },
            ConvSection { name: "k", heads: key_heads, channels: key_size },
            ConvSection { name: "v", heads, channels: value_size },
        ],
    };
    model(&kinds, Some(Attention::read(config)?), &state, dtype)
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
    let state = State::mamba2(
        config.size_up_to("mamba_num_heads", 128, MAX_HEADS)?,
        config.size("mamba_head_dim", 64)?,
        config.size_up_to(key("mamba_n_groups", "n_groups"), 8, MAX_HEADS)?,
        config.size("ssm_state_size", 128)?,
        config.size(key("mamba_d_conv", "conv_kernel"), 4)?,
    );
    model(&kinds, Some(attention), &state, dtype)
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

/// Every layer runs attention and Mamba 2 side by side.
pub(super) fn falcon_h1(config: &Config, dtype: DType) -> Result<Model> {
    let heads = config.size_up_to("mamba_n_heads", 128, MAX_HEADS)?;
    let channels = match config.setting("mamba_d_ssm", Some(1024))? {
        Some(channels) => channels,
        None => expanded(config, "mamba_expand")?,
    };
    let automatic = config.string("mamba_d_head").is_ok_and(|size| size.is_none_or(|size| size == "auto"));
    let head_size = if automatic { channels / heads } else { config.size("mamba_d_head", 0)? };
    if heads.checked_mul(head_size) != Some(channels) {
        let why = format_args!("{heads} Mamba heads of {head_size} do not make {channels} channels");
        return Err(config.wrong("mamba_d_ssm", why));
    }
    let state = State::mamba2(
        heads,
        head_size,
        config.size_up_to("mamba_n_groups", 1, MAX_HEADS)?,
        config.size("mamba_d_state", 256)?,
        config.size("mamba_d_conv", 4)?,
    );
    model(&vec![Kind::Both; config.layers()? as usize], Some(Attention::read(config)?), &state, dtype)
}

/// The first Mamba has no heads: tensor parallelism splits its channels, so each counts as one.
pub(super) fn falcon_mamba(config: &Config, dtype: DType) -> Result<Model> {
    // The stated size wins: released files carry an `expand` that contradicts it.
    let channels = match config.number("intermediate_size", 1..=MAX_HEADS)? {
        Some(channels) => channels,
        None => expanded(config, "expand")?,
    };
    let state = State {
        heads: channels,
        matrix: [1, config.size("state_size", 16)?],
        kernel: config.size("conv_kernel", 4)?,
        sections: vec![ConvSection { name: "x", heads: channels, channels: 1 }],
    };
    model(&vec![Kind::Recurrent; config.layers()? as usize], None, &state, dtype)
}

fn expanded(config: &Config, key: &str) -> Result<u32> {
    let channels = config.size(key, 2)?.checked_mul(config.hidden_size()?);
    channels.ok_or_else(|| config.wrong(key, "times `hidden_size`, it overflows"))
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
        matrix: [width, 1],
        kernel,
        sections: vec![ConvSection { name: "x", heads, channels: width }],
    };
    model(&kinds, Some(attention), &state, dtype)
}
