//! Families that cache keys and values, of a shape that varies from layer to layer.

use serde::Deserialize;

use super::attention::{Attention, ends_run, layer_types, sliding_layers};
use super::family::Config;
use crate::Result;
use crate::model::{Buffer, DType, Model, Role};

/// Values are narrower than keys, and the sliding layers have more heads.
pub(super) fn mimo(config: &Config, dtype: DType) -> Result<Model> {
    let layers = config.layers()?;
    let pattern = config.per_layer::<u8>("hybrid_layer_pattern", layers)?;
    let slides = sliding_layers(config, |layer| match &pattern {
        Some(pattern) => pattern[layer as usize] != 0,
        None => layer > 0 && !ends_run(layer, 6),
    })?;
    let full = Attention::read(config)?;
    let full_values = config.size("v_head_dim", 128)?;
    // This key does not count the token being decoded.
    let window = match config.positive("sliding_window_size")? {
        Some(earlier) => earlier.saturating_add(1),
        None => config.window()?.ok_or_else(|| config.missing("sliding_window"))?,
    };
    let sliding = Attention {
        heads: config.positive("swa_num_key_value_heads")?.unwrap_or(2 * full.heads),
        head_size: config.positive("swa_head_dim")?.unwrap_or(full.head_size),
        window: Some(window),
    };
    let sliding_values = config.positive("swa_v_head_dim")?.unwrap_or(full_values);
    let buffers = (0..).zip(slides).flat_map(|(layer, slides)| {
        let (shape, values) = if slides { (sliding, sliding_values) } else { (full, full_values) };
        let [key, value] = shape.buffers(layer, dtype);
        [key, Buffer { values, ..value }]
    });
    Model::new(layers, buffers)
}

/// Its sparse layers also keep an indexer's key.
pub(super) fn minimax_m3(config: &Config, dtype: DType) -> Result<Model> {
    const INDEXES: &[(&str, bool)] =
        &[("full_attention", false), ("indexed_attention", true), ("minimax_m3_sparse", true)];
    let layers = config.layers()?;
    let mut indexes = layer_types(config, "layer_types", layers, INDEXES)?;
    let mut index_key = config.positive("index_head_dim")?;
    if let Some(sparse) = config.child("sparse_attention_config")? {
        let listed = sparse.per_layer::<u8>("sparse_attention_freq", layers)?;
        indexes = indexes.or(listed.map(|list| list.iter().map(|&entry| entry != 0).collect()));
        index_key = sparse.positive("sparse_index_dim")?.or(index_key);
    }
    let indexed = (0..).zip(indexes.unwrap_or_default()).filter(|(_, indexes)| *indexes);
    Model::attention(layers, config.kv_heads()?, config.head_size()?, dtype)?.with_buffers(
        indexed.map(|(layer, _)| Buffer::new(layer, Role::INDEX_KEY, dtype, index_key.unwrap_or(128))),
    )
}

#[derive(Deserialize)]
struct NasBlock {
    attention: NasAttention,
}

#[derive(Deserialize)]
struct NasAttention {
    #[serde(default)]
    no_op: bool,
    n_heads_in_group: Option<u32>,
    window_length: Option<u32>,
}

/// Each block has its own number of heads, or no attention. transformers lacks this type, so it is read as vLLM does.
pub(super) fn nemotron_nas(config: &Config, dtype: DType) -> Result<Model> {
    const KEY: &str = "block_configs";
    let layers = config.layers()?;
    let blocks = config.per_layer::<NasBlock>(KEY, layers)?.ok_or_else(|| config.missing(KEY))?;
    let query_heads = config.heads()?;
    let mut buffers = Vec::new();
    for (layer, NasBlock { attention }) in (0..).zip(blocks).filter(|(_, block)| !block.attention.no_op) {
        let group = attention.n_heads_in_group.filter(|&group| query_heads.is_multiple_of(group));
        let Some(group) = group.filter(|_| attention.window_length.is_none()) else {
            return Err(config.unsupported(KEY, format_args!("block {layer} is not plain grouped attention")));
        };
        buffers.extend(Buffer::attention(layer, query_heads / group, config.head_size()?, dtype));
    }
    Model::new(layers, buffers)
}
