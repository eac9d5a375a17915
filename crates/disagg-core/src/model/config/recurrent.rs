//! What the families with recurrent layers share. A state has one size, whatever the prompt's length.

use super::attention::listed_or;
use super::family::Config;
use crate::model::{Buffer, DType, LifeCycle, Model, Role};
use crate::{Result, error};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Attention,
    Sliding,
    Recurrent,
    Both,
    FeedForward,
}

impl Kind {
    pub fn attention_if(attends: bool) -> Self {
        if attends { Self::Attention } else { Self::Recurrent }
    }
}

pub(super) const KINDS: &[(&str, Kind)] = &[
    ("full_attention", Kind::Attention),
    ("attention", Kind::Attention),
    ("linear_attention", Kind::Recurrent),
    ("mamba", Kind::Recurrent),
    ("mlp", Kind::FeedForward),
    ("moe", Kind::FeedForward),
];

/// The layers as `layer_types` lists them. Without it, those for which `attends` holds have attention.
pub(super) fn kinds(config: &Config, attends: impl Fn(u32) -> bool) -> Result<Vec<Kind>> {
    listed_or(config, KINDS, |layer| Kind::attention_if(attends(layer)))
}

pub(super) fn by_rule(layers: u32, attends: impl Fn(u32) -> bool) -> Vec<Kind> {
    (0..layers).map(attends).map(Kind::attention_if).collect()
}

/// What one recurrent layer caches.
pub(super) struct State {
    pub heads: u32,
    /// The two sides of a head's matrix. A layer that is only a convolution has none.
    pub matrix: Option<[u32; 2]>,
    pub kernel: u32,
    pub sections: Vec<ConvSection>,
}

/// One section of a convolution state, which is a buffer of its own.
pub(super) struct ConvSection {
    pub name: &'static str,
    pub heads: u32,
    /// Per head.
    pub channels: u32,
}

impl State {
    fn buffers(&self, config: &Config, cache_dtype: DType) -> Result<Vec<Buffer>> {
        let buffer = |role: Role, dtype, heads, [rows, columns]: [u32; 2]| -> Result<Buffer> {
            let values = rows.checked_mul(columns);
            let values =
                values.ok_or_else(|| error!(Invalid, "a {role} of {rows} x {columns} is too large"))?;
            Ok(Buffer::new(0, role, dtype, values).by_head(heads).life(LifeCycle::PerRequest))
        };
        // Engines quantise keys and values, and keep the rest as the model computes it.
        let computed = if cache_dtype.bits() >= 16 {
            cache_dtype
        } else {
            stated_dtype(config, &["dtype", "torch_dtype"])?.unwrap_or(DType::Bf16)
        };
        let mut buffers = Vec::new();
        if let Some(matrix) = self.matrix {
            let dtype = stated_dtype(config, &["mamba_ssm_dtype", "mamba_ssm_cache_dtype"])?;
            buffers.push(buffer(Role::SSM_STATE, dtype.unwrap_or(computed), self.heads, matrix)?);
        }
        // The kernel's last column is the token being decoded, so it is never kept.
        let columns = self.kernel - 1;
        if columns > 0 {
            for ConvSection { name, heads, channels } in &self.sections {
                buffers.push(buffer(Role::conv(name), computed, *heads, [*channels, columns])?);
            }
        }
        Ok(buffers)
    }
}

fn stated_dtype(config: &Config, spellings: &[&str]) -> Result<Option<DType>> {
    let key = config.spelling(spellings);
    let Some(name) = config.string(key)?.filter(|name| name != "auto") else { return Ok(None) };
    let found = name.parse().ok().filter(|dtype: &DType| dtype.bits() >= 16);
    Ok(Some(found.ok_or_else(|| config.wrong(key, "it must be bfloat16, float16 or float32"))?))
}

/// `attention` is what each layer of that kind caches.
pub(super) fn model(
    config: &Config,
    kinds: &[Kind],
    attention: &[Buffer],
    state: &State,
    dtype: DType,
) -> Result<Model> {
    let state = state.buffers(config, dtype)?;
    let mut buffers = Vec::new();
    for (layer, kind) in (0..).zip(kinds) {
        let own = match kind {
            Kind::Attention => attention.to_vec(),
            Kind::Sliding => {
                let tokens = config.window()?.ok_or_else(|| config.missing("sliding_window"))?;
                attention
                    .iter()
                    .map(|buffer| buffer.clone().life(LifeCycle::Window { tokens, sinks: 0 }))
                    .collect()
            }
            Kind::Recurrent => state.clone(),
            Kind::Both => [attention, &state].concat(),
            Kind::FeedForward => Vec::new(),
        };
        buffers.extend(own.into_iter().map(|buffer| Buffer { layer, ..buffer }));
    }
    Model::new(kinds.len() as u32, buffers)
}
