//! Families that compress a group of tokens into one entry, beside a short window of whole ones.

use super::attention::{layer_types, meaning};
use super::family::Config;
use crate::Result;
use crate::model::{Buffer, DType, LifeCycle, Model, Role};

const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";

#[derive(Clone, Copy)]
enum Kind {
    OnlyWindow,
    /// Its groups overlap, and an indexer chooses among the entries.
    Sparse,
    Heavy,
}

/// One vector serves as both key and value.
pub(super) fn deepseek_v4(config: &Config, dtype: DType) -> Result<Model> {
    let width = config.head_size()?;
    let window = config.window()?.ok_or_else(|| config.missing("sliding_window"))?;
    let index_width = config.size("index_head_dim", 128)?;
    let sparse = Compressor { tokens: rate(config, SPARSE, "compress_rate_csa", 4)?, open_groups: 2, dtype };
    let heavy = Compressor { tokens: rate(config, HEAVY, "compress_rate_hca", 128)?, open_groups: 1, dtype };
    let mut buffers = Vec::new();
    for (layer, kind) in (0..).zip(kinds(config)?) {
        buffers.push(
            Buffer::new(layer, Role::KEY, dtype, width).life(LifeCycle::Window { tokens: window, sinks: 0 }),
        );
        match kind {
            Kind::OnlyWindow => {}
            Kind::Sparse => {
                buffers.extend(sparse.buffers(layer, Role::COMPRESSED, width));
                buffers.extend(sparse.buffers(layer, Role::INDEX_KEY, index_width));
            }
            Kind::Heavy => buffers.extend(heavy.buffers(layer, Role::COMPRESSED, width)),
        }
    }
    Model::new(config.layers()?, buffers)
}

struct Compressor {
    tokens: u32,
    /// The groups whose inputs it still needs. Each token has a projection for each of them.
    open_groups: u32,
    dtype: DType,
}

impl Compressor {
    /// The entries, and the inputs of the open groups: for each token a value and a gate, which are never quantised.
    fn buffers(&self, layer: u32, role: Role, width: u32) -> [Buffer; 2] {
        let factors = [self.open_groups, self.tokens, self.open_groups, 2, width];
        let inputs = factors.into_iter().fold(1, u32::saturating_mul);
        [
            Buffer::new(layer, role.clone(), self.dtype, width)
                .life(LifeCycle::Compressed { tokens: self.tokens }),
            Buffer::new(layer, role.open_group(), DType::Fp32, inputs).life(LifeCycle::PerRequest),
        ]
    }
}

fn rate(config: &Config, kind: &str, older_key: &str, default: u32) -> Result<u32> {
    if let Some(rate) = config.positive(older_key)? {
        return Ok(rate);
    }
    match config.child("compress_rates")? {
        Some(rates) => rates.size(kind, default),
        None => Ok(default),
    }
}

fn kinds(config: &Config) -> Result<Vec<Kind>> {
    const RATIOS: &str = "compress_ratios";
    let layers = config.layers()?;
    let names = [("sliding_attention", Kind::OnlyWindow), (SPARSE, Kind::Sparse), (HEAVY, Kind::Heavy)];
    if let Some(listed) = layer_types(config, "layer_types", layers, &names)? {
        return Ok(listed);
    }
    let Some(ratios) = config.get::<Vec<u32>>(RATIOS, "a list of whole numbers")? else {
        return Ok((0..layers)
            .map(|layer| if layer > 2 && layer % 2 == 1 { Kind::Sparse } else { Kind::Heavy })
            .collect());
    };
    // The list goes on with the draft layers.
    let ratios = ratios
        .get(..layers as usize)
        .ok_or_else(|| config.wrong(RATIOS, format_args!("the model has {layers} layers")))?;
    let known = [("0", Kind::OnlyWindow), ("4", Kind::Sparse), ("128", Kind::Heavy)];
    ratios.iter().map(|ratio| meaning(config, RATIOS, &ratio.to_string(), &known)).collect()
}
