//! Small models with each kind of cache.

use disagg_testkit::oracle::COMPRESSIBLE;
use disagg_transceiver::{Buffer, DType, LifeCycle, Model, Role};

/// TensorRT-LLM's tests have 128, which only gives the oracle more to hash.
const HEAD_SIZE: u32 = 16;

/// Four fp32 heads in each layer.
pub fn attention(layers: u32) -> Model {
    typed(layers, DType::Fp32)
}

/// The same in another type.
pub fn typed(layers: u32, dtype: DType) -> Model {
    Model::attention(layers, 4, HEAD_SIZE, dtype).expect("a valid model")
}

/// The model of TensorRT-LLM's tests at its full size, which is beyond what is copied without threads.
pub fn wide() -> Model {
    Model::attention(4, 4, 128, DType::Fp32).expect("a valid model")
}

/// One replicated latent in each layer.
pub fn mla(layers: u32) -> Model {
    let latent = |layer| Buffer::new(layer, Role::LATENT, DType::Fp32, HEAD_SIZE);
    Model::new(layers, (0..layers).map(latent)).expect("a valid model")
}

/// Four MLA layers, with an indexer's keys on these.
pub fn indexed(layers: &[u32]) -> Model {
    let keys = layers.iter().map(|&layer| Buffer::new(layer, Role::INDEX_KEY, DType::Byte, 132));
    mla(4).with_buffers(keys).expect("a valid model")
}

/// Two attention layers, each after a Mamba layer.
pub fn mamba() -> Model {
    let sections = [
        (Role::SSM_STATE, 8, 64),
        (Role::conv("x"), 8, 12),
        (Role::conv("b"), 4, 6),
        (Role::conv("c"), 4, 6),
    ];
    let states = [0, 2].into_iter().flat_map(|layer| {
        sections.clone().map(|(role, heads, values)| {
            Buffer::new(layer, role, DType::Fp32, values).by_head(heads).life(LifeCycle::PerRequest)
        })
    });
    let attention = [1, 3].map(|layer| Buffer::attention(layer, 4, HEAD_SIZE, DType::Fp32));
    Model::new(4, states.chain(attention.into_iter().flatten())).expect("a valid model")
}

/// `model` with these windows dealt out to its layers in turn. Without any it is unchanged.
pub fn windowed(model: &Model, windows: &[u32], sinks: u32) -> Model {
    let window = |buffer: &Buffer| match windows.iter().cycle().nth(buffer.layer as usize) {
        Some(&tokens) if buffer.life == LifeCycle::Full => {
            buffer.clone().life(LifeCycle::Window { tokens, sinks })
        }
        _ => buffer.clone(),
    };
    Model::new(model.layers().end, model.buffers().iter().map(window)).expect("a valid model")
}

/// `model`, which is in fp32, as the same number of bytes in bf16 values that can be compressed.
pub(crate) fn compressible(model: &Model) -> Model {
    let convert = |buffer: &Buffer| {
        let role = Role::new(format!("{COMPRESSIBLE}{}", buffer.role));
        Buffer::new(buffer.layer, role, DType::Bf16, 2 * buffer.values)
            .by_head(buffer.heads)
            .life(buffer.life)
    };
    Model::new(model.layers().end, model.buffers().iter().map(convert)).expect("a valid model")
}
