//! Families that cache keys and values, and which of their layers have a sliding window.

use super::family::Config;
use super::section::Section;
use crate::model::{Buffer, DType, LifeCycle, Model};
use crate::{Result, error};

/// What one attention layer caches.
#[derive(Clone, Copy)]
pub(super) struct Attention {
    pub heads: u32,
    pub head_size: u32,
    pub window: Option<u32>,
}

impl Attention {
    /// The model's usual layer, without a window.
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self { heads: config.kv_heads()?, head_size: config.head_size()?, window: None })
    }

    pub fn buffers(self, layer: u32, dtype: DType) -> [Buffer; 2] {
        let life = self.window.map_or(LifeCycle::Full, |tokens| LifeCycle::Window { tokens, sinks: 0 });
        Buffer::attention(layer, self.heads, self.head_size, dtype).map(|buffer| buffer.life(life))
    }
}

/// Reads `layer_types`, if it is there, through the meaning that the family gives each name.
pub(super) fn layer_types<T: Copy>(
    config: &Config,
    key: &str,
    layers: u32,
    meanings: &[(&str, T)],
) -> Result<Option<Vec<T>>> {
    let Some(names) = config.per_layer::<String>(key, layers)? else { return Ok(None) };
    let types: Result<Vec<T>> = names.iter().map(|name| meaning(config, key, name, meanings)).collect();
    types.map(Some)
}

/// What each layer is: as `layer_types` lists it, or else by the family's rule.
pub(super) fn listed_or<T: Copy>(
    config: &Config,
    meanings: &[(&str, T)],
    rule: impl Fn(u32) -> T,
) -> Result<Vec<T>> {
    let layers = config.layers()?;
    Ok(layer_types(config, "layer_types", layers, meanings)?
        .unwrap_or_else(|| (0..layers).map(rule).collect()))
}

pub(super) fn meaning<T: Copy>(config: &Config, key: &str, name: &str, meanings: &[(&str, T)]) -> Result<T> {
    let found = meanings.iter().find(|(known, _)| *known == name).map(|(_, meaning)| *meaning);
    found.ok_or_else(|| config.unsupported(key, format_args!("this family has no {name:?} layer")))
}

/// Whether `layer` is the last of a run of `period` layers.
pub(super) fn ends_run(layer: u32, period: u32) -> bool {
    (layer + 1).is_multiple_of(period)
}

/// Which layers slide: as listed, or else by the family's rule.
pub(super) fn sliding_layers(config: &Config, rule: impl Fn(u32) -> bool) -> Result<Vec<bool>> {
    const SLIDES: &[(&str, bool)] =
        &[("full_attention", false), ("attention", false), ("sliding_attention", true)];
    listed_or(config, SLIDES, rule)
}

fn shapes(config: &Config, slides: &[bool], full: Attention) -> Result<Vec<Attention>> {
    let mut shapes = Vec::new();
    for &layer_slides in slides {
        let window = if layer_slides {
            Some(config.window()?.ok_or_else(|| config.missing("sliding_window"))?)
        } else {
            None
        };
        shapes.push(Attention { window, ..full });
    }
    Ok(shapes)
}

/// A model whose last `shared` layers read the cache of earlier ones.
fn model(shapes: &[Attention], shared: u32, dtype: DType) -> Result<Model> {
    let layers = shapes.len() as u32;
    Model::new(
        layers,
        (0..layers - shared).zip(shapes).flat_map(|(layer, shape)| shape.buffers(layer, dtype)),
    )
}

pub(super) fn by_rule(config: &Config, dtype: DType, slides: impl Fn(u32) -> bool) -> Result<Model> {
    let slides = sliding_layers(config, slides)?;
    let shapes = shapes(config, &slides, Attention::read(config)?)?;
    model(&shapes, 0, dtype)
}

/// These families' attention never reads a stray `sliding_window`.
pub(super) fn full(config: &Config, dtype: DType) -> Result<Model> {
    by_rule(config, dtype, |_| false)
}

pub(super) fn sliding(config: &Config, dtype: DType) -> Result<Model> {
    let windowed = config.window()?.is_some();
    by_rule(config, dtype, |_| windowed)
}

pub(super) fn gpt_bigcode(config: &Config, dtype: DType) -> Result<Model> {
    let heads = if config.flag("multi_query")?.unwrap_or(true) { 1 } else { config.heads()? };
    Model::attention(config.layers()?, heads, config.hidden_per_head()?, dtype)
}

pub(super) fn falcon(config: &Config, dtype: DType) -> Result<Model> {
    // The first releases had no `new_decoder_architecture`: only the grouped models wrote `n_head_kv`.
    let grouped = config.flag("new_decoder_architecture")?.unwrap_or(config.has("n_head_kv"));
    let multi_query = match config.flag("multi_query")? {
        Some(multi_query) => multi_query,
        // Those releases had classes of their own, so the default of this one says nothing about them.
        None if !grouped && config.has("n_head") => return Err(config.missing("multi_query")),
        None => !config.mentions("multi_query"),
    };
    let key = config.spelling(&["num_kv_heads", "n_head_kv"]);
    let heads = if multi_query && !grouped { 1 } else { config.kv_heads_under(key)? };
    Model::attention(config.layers()?, heads, config.hidden_per_head()?, dtype)
}

/// Qwen's window exists only when switched on. `slides` takes a layer and `max_window_layers`.
fn qwen_by_rule(
    config: &Config,
    dtype: DType,
    max_window_layers: u32,
    slides: fn(u32, u32) -> bool,
) -> Result<Model> {
    let windowed = config.flag("use_sliding_window")? == Some(true) && config.window()?.is_some();
    let bound = config.number("max_window_layers", 0..=u32::MAX)?.unwrap_or(max_window_layers);
    let slides = sliding_layers(config, |layer| windowed && slides(layer, bound))?;
    if !windowed && slides.contains(&true) {
        let [list, switch, window] =
            ["layer_types", "use_sliding_window", "sliding_window"].map(|key| config.name(key));
        return Err(error!(Invalid, "{list} has sliding layers, which need both {switch} and {window}"));
    }
    model(&shapes(config, &slides, Attention::read(config)?)?, 0, dtype)
}

pub(super) fn qwen(config: &Config, dtype: DType) -> Result<Model> {
    qwen_by_rule(config, dtype, 28, |layer, bound| layer >= bound)
}

pub(super) fn qwen2_vl(config: &Config, dtype: DType) -> Result<Model> {
    qwen_by_rule(config, dtype, 80, |layer, bound| layer >= bound)
}

pub(super) fn qwen2_moe(config: &Config, dtype: DType) -> Result<Model> {
    qwen_by_rule(config, dtype, 28, |layer, bound| layer < bound && !ends_run(layer, 2))
}

pub(super) fn qwen3_moe(config: &Config, dtype: DType) -> Result<Model> {
    qwen_by_rule(config, dtype, 0, |_, _| true)
}

const BIDIRECTIONAL: &str = "use_bidirectional_attention";
const NOT_CAUSAL: &str = "a model whose tokens all see later ones has no cache to hand over";

pub(super) fn gemma3(config: &Config, dtype: DType) -> Result<Model> {
    if config.flag(BIDIRECTIONAL)? == Some(true) {
        return Err(config.wrong(BIDIRECTIONAL, NOT_CAUSAL));
    }
    let period = config.positive("sliding_window_pattern")?.unwrap_or(6);
    by_rule(config, dtype, |layer| !ends_run(layer, period))
}

pub(super) fn gemma3n(config: &Config, dtype: DType) -> Result<Model> {
    let slides = sliding_layers(config, |layer| !ends_run(layer, 5))?;
    model(&shapes(config, &slides, Attention::read(config)?)?, shared_layers(config, 15)?, dtype)
}

/// Keys and values both stay under `attention_k_eq_v`: they share a projection, but not what follows it.
pub(super) fn gemma4(config: &Config, dtype: DType) -> Result<Model> {
    if config.string(BIDIRECTIONAL)?.as_deref() == Some("all") {
        return Err(config.wrong(BIDIRECTIONAL, NOT_CAUSAL));
    }
    let mut slides = sliding_layers(config, |layer| !ends_run(layer, 6))?;
    // The class makes the last layer full, even against the list.
    if let Some(last) = slides.last_mut() {
        *last = false;
    }
    let mut shapes = shapes(config, &slides, Attention::read(config)?)?;
    if let Some(overrides) = config.child("per_layer_config")? {
        override_layers(&mut shapes, &overrides)?;
    } else if !config.mentions("per_layer_config") {
        let head_size = config.positive("global_head_dim")?.unwrap_or(512);
        let own_heads = config.flag("attention_k_eq_v")? == Some(true);
        let global_heads = config.positive("num_global_key_value_heads")?;
        let heads = if own_heads { global_heads } else { None };
        for shape in shapes.iter_mut().filter(|shape| shape.window.is_none()) {
            *shape = Attention { heads: heads.unwrap_or(shape.heads), head_size, window: None };
        }
    }
    model(&shapes, shared_layers(config, 0)?, dtype)
}

fn override_layers(shapes: &mut [Attention], overrides: &Section) -> Result<()> {
    for number in overrides.keys() {
        let shape = number.parse().ok().and_then(|layer: usize| shapes.get_mut(layer));
        let shape = shape.ok_or_else(|| overrides.wrong(number, "the model has no such layer"))?;
        let layer = overrides.child(number)?.ok_or_else(|| overrides.missing(number))?;
        for key in layer.keys() {
            let value = || layer.positive(key)?.ok_or_else(|| layer.missing(key));
            match key {
                "head_dim" => shape.head_size = value()?,
                "num_key_value_heads" => shape.heads = value()?,
                _ => return Err(layer.unsupported(key, "its effect on one layer's cache is unknown")),
            }
        }
    }
    Ok(())
}

fn shared_layers(config: &Config, default: u32) -> Result<u32> {
    const KEY: &str = "num_kv_shared_layers";
    let layers = config.layers()?;
    let shared = config.number(KEY, 0..=u32::MAX)?.unwrap_or(default);
    if shared >= layers {
        return Err(config.wrong(KEY, format_args!("if {shared} of {layers} layers share, none has a cache")));
    }
    Ok(shared)
}
