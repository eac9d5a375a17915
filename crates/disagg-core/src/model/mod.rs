//! The model: every cached buffer by layer and role, but not where it lies in memory.

mod buffer;
mod config;
mod dtype;
mod identity;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use buffer::{Buffer, LifeCycle, Role};
pub use dtype::DType;

use self::dtype::{ROTARY_VALUES, VALUES_PER_FP32_SCALE};
use self::identity::Fingerprints;
use crate::{Error, Result, ensure, error};

const MAX_LAYERS: u32 = 4096;
pub(crate) const MAX_BUFFERS: usize = 32_768;
/// Kept small, since a buffer is found by a linear search through its layer.
const MAX_LAYER_BUFFERS: usize = 256;
const MAX_HEADS: u32 = 65_536;
const MAX_ROW_BYTES: u64 = 1 << 30;
const MAX_NAME_BYTES: usize = 256;
const VALUES_PER_BLOCK_SCALE: u32 = 16;

/// Everything that a model caches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Model {
    /// Empty unless one was given.
    #[serde(rename = "identity")]
    name: String,
    layers: u32,
    /// Sorted by layer; within a layer, in the order given.
    buffers: Vec<Buffer>,
    #[serde(skip_serializing_if = "Fingerprints::is_empty")]
    fingerprints: Fingerprints,
}

impl Model {
    /// A model of `layers` layers, some of which may cache nothing. It has no [`identity`](Self::identity), so
    /// peers compare only its shape.
    ///
    /// Buffers numbered from `layers` up belong to draft layers, which lie on the last pipeline stage.
    /// Each NVFP4 buffer gains its [block scales](Role::block_scale), unless they are listed.
    ///
    /// # Errors
    /// If a buffer is empty or listed twice, or beyond the limits: 4,096 layers, 32,768 buffers, 256 of them
    /// in a layer, 65,536 heads, 1 GiB per token and head, and 256 bytes in a name.
    pub fn new(layers: u32, buffers: impl IntoIterator<Item = Buffer>) -> Result<Self> {
        ensure!(
            (1..=MAX_LAYERS).contains(&layers),
            Invalid,
            "a model has 1 to {MAX_LAYERS} layers, not {layers}"
        );
        let mut buffers: Vec<_> = buffers.into_iter().take(MAX_BUFFERS + 1).collect();
        let mut seen = BTreeSet::new();
        let mut scales = Vec::new();
        for buffer in &mut buffers {
            scales.extend(take_scales(buffer).map_err(|error| error.context(&buffer))?);
            check(buffer).map_err(|error| error.context(&buffer))?;
            ensure!(seen.insert((buffer.layer, buffer.role.clone())), Invalid, "{buffer} is listed twice");
        }
        let scales: Vec<_> =
            scales.into_iter().filter(|scale| !seen.contains(&(scale.layer, scale.role.clone()))).collect();
        buffers.extend(scales);
        ensure!(
            (1..=MAX_BUFFERS).contains(&buffers.len()),
            Invalid,
            "a model caches 1 to {MAX_BUFFERS} buffers"
        );
        buffers.sort_by_key(|buffer| buffer.layer);
        ensure!(
            buffers.chunk_by(|a, b| a.layer == b.layer).all(|layer| layer.len() <= MAX_LAYER_BUFFERS),
            Invalid,
            "a layer caches at most {MAX_LAYER_BUFFERS} buffers"
        );
        Ok(Self { name: String::new(), layers, buffers, fingerprints: Fingerprints::default() })
    }

    /// A plain transformer: keys and values for every token of every layer.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn attention(layers: u32, kv_heads: u32, head_size: u32, dtype: DType) -> Result<Self> {
        Self::new(layers, (0..layers).flat_map(|layer| Buffer::attention(layer, kv_heads, head_size, dtype)))
    }

    /// Adds buffers, such as a draft layer or per-request hidden states.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_buffers(self, more: impl IntoIterator<Item = Buffer>) -> Result<Self> {
        let buffers = Self::new(self.layers, self.buffers.into_iter().chain(more))?.buffers;
        Ok(Self { buffers, ..self })
    }

    /// Appends the layers of a draft model, such as an EAGLE head, as draft layers. Its fingerprints join ours.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_draft(self, draft: &Self) -> Result<Self> {
        let first = self.next_draft_layer();
        let buffers =
            draft.buffers.iter().map(|buffer| Buffer { layer: first + buffer.layer, ..buffer.clone() });
        let fingerprints =
            draft.fingerprints.iter().map(|(name, value)| (format!("draft {first}: {name}"), value));
        self.with_buffers(buffers)?.with_fingerprints(fingerprints)
    }

    /// Appends one draft layer that caches what `layer` does, as a layer for multi-token prediction usually does.
    ///
    /// # Errors
    /// If that layer caches nothing, or as for [`new`](Self::new).
    pub fn with_draft_like(self, layer: u32) -> Result<Self> {
        let draft = self.next_draft_layer();
        let own = self.buffers.iter().filter(|buffer| buffer.layer == layer);
        let buffers = Vec::from_iter(own.map(|buffer| Buffer { layer: draft, ..buffer.clone() }));
        ensure!(
            !buffers.is_empty(),
            Invalid,
            "layer {layer} caches nothing, so no draft layer can be like it"
        );
        self.with_buffers(buffers)
    }

    fn next_draft_layer(&self) -> u32 {
        self.buffers.last().map_or(0, |last| last.layer + 1).max(self.layers)
    }

    /// Gives every [recurrent state](Role::SSM_STATE) this element type. Convolution states keep theirs.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_state_dtype(self, dtype: DType) -> Result<Self> {
        let retyped =
            |buffer: Buffer| if buffer.role == Role::SSM_STATE { Buffer { dtype, ..buffer } } else { buffer };
        let buffers = Self::new(self.layers, self.buffers.into_iter().map(retyped))?.buffers;
        Ok(Self { buffers, ..self })
    }

    /// The layers that pipeline parallelism divides: all but the draft layers.
    pub fn layers(&self) -> Range<u32> {
        0..self.layers
    }

    /// Every buffer, by layer.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// One layer's buffer of a role.
    pub fn buffer(&self, layer: u32, role: &Role) -> Option<&Buffer> {
        let first = self.buffers.partition_point(|buffer| buffer.layer < layer);
        self.buffers[first..]
            .iter()
            .take_while(|buffer| buffer.layer == layer)
            .find(|buffer| buffer.role == *role)
    }

    /// The bytes that one token adds to the whole model, each head counted once, windows included. A compressed
    /// entry is shared out among its tokens.
    pub fn bytes_per_token(&self) -> u64 {
        let share = |buffer: &Buffer| {
            let bytes = buffer.row_bytes() * u64::from(buffer.heads);
            match buffer.life {
                LifeCycle::PerRequest => 0,
                LifeCycle::Compressed { tokens } => bytes.div_ceil(tokens.into()),
                _ => bytes,
            }
        };
        self.buffers.iter().map(share).sum()
    }

    /// The buffers that are transferred.
    pub(crate) fn shared(&self) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter().filter(|buffer| !buffer.one_sided)
    }

    /// Checks that `other` caches the same thing. `names` are what the refusal calls the two sides.
    ///
    /// # Errors
    /// Names the first field that differs, and both its values.
    #[doc(hidden)]
    pub fn check_same(&self, other: &Self, names: [&str; 2]) -> Result<()> {
        let [we, they] = names;
        // Both ways round, since either side may have a buffer that the other lacks.
        for (model, peer, we, they) in [(self, other, we, they), (other, self, they, we)] {
            // A draft's layers lie beyond the model's own.
            let peers_layers: BTreeSet<u32> =
                peer.shared().map(|buffer| buffer.layer).chain(peer.layers()).collect();
            for ours in model.shared().filter(|ours| !ours.optional || peers_layers.contains(&ours.layer)) {
                let theirs = peer.buffer(ours.layer, &ours.role).filter(|buffer| !buffer.one_sided);
                let theirs = theirs.ok_or_else(|| {
                    error!(Mismatch, "{we} transfers {ours}, {they} does not; declare it one-sided, or serve the same model")
                })?;
                if let Some(Difference { field, values: [a, b] }) = difference(ours, theirs) {
                    return Err(error!(
                        Mismatch,
                        "the {field} of {ours} is {a} on {we} and {b} on {they}; start both with the same cache"
                    ));
                }
            }
        }
        self.check_identity(other, names)
    }
}

/// A field in which two buffers differ, and its value in each.
struct Difference {
    field: &'static str,
    values: [String; 2],
}

fn difference(a: &Buffer, b: &Buffer) -> Option<Difference> {
    fn field<T: PartialEq + ToString>(field: &'static str, a: T, b: T) -> Option<Difference> {
        (a != b).then(|| Difference { field, values: [a.to_string(), b.to_string()] })
    }
    field("element type", a.dtype, b.dtype)
        .or_else(|| field("head count", a.heads, b.heads))
        .or_else(|| field("head size", a.values, b.values))
        .or_else(|| field("life cycle", a.life, b.life))
}

/// The block scales that a buffer keeps outside its rows, if it does.
fn take_scales(buffer: &mut Buffer) -> Result<Option<Buffer>> {
    let (dtype, values_per_scale) = match buffer.dtype {
        DType::Nvfp4 => (DType::Fp8, VALUES_PER_BLOCK_SCALE),
        DType::Fp8DsMla if buffer.role == Role::INDEX_KEY => (DType::Fp32, VALUES_PER_FP32_SCALE),
        _ => return Ok(None),
    };
    ensure!(
        buffer.values.is_multiple_of(values_per_scale),
        Invalid,
        "{} needs a multiple of {values_per_scale} values per head, not {}",
        buffer.dtype,
        buffer.values
    );
    if buffer.dtype == DType::Fp8DsMla {
        buffer.dtype = DType::Fp8;
    }
    Ok(Some(Buffer {
        role: buffer.role.block_scale(),
        dtype,
        values: buffer.values / values_per_scale,
        ..buffer.clone()
    }))
}

fn check(buffer: &Buffer) -> Result<()> {
    let Buffer { layer, heads, values, .. } = *buffer;
    ensure!(layer < MAX_LAYERS, Invalid, "layers are numbered below {MAX_LAYERS}");
    ensure!(
        buffer.role.as_str().len() <= MAX_NAME_BYTES,
        Invalid,
        "a role has at most {MAX_NAME_BYTES} bytes"
    );
    ensure!((1..=MAX_HEADS).contains(&heads), Invalid, "a buffer has 1 to {MAX_HEADS} heads, not {heads}");
    let is_whole_latent = buffer.role == Role::LATENT && values % VALUES_PER_FP32_SCALE == ROTARY_VALUES;
    ensure!(
        buffer.dtype != DType::Fp8DsMla || is_whole_latent,
        Invalid,
        "fp8_ds_mla is for a latent vector of a multiple of {VALUES_PER_FP32_SCALE} values and {ROTARY_VALUES} rotary ones"
    );
    ensure!(
        (1..=MAX_ROW_BYTES).contains(&buffer.row_bytes()),
        Invalid,
        "a head takes 1 byte to 1 GiB, not {values} values"
    );
    ensure!(!matches!(buffer.life, LifeCycle::Window { tokens: 0, .. }), Invalid, "its window is empty");
    ensure!(buffer.life != LifeCycle::Chunked { tokens: 0 }, Invalid, "its chunks are empty");
    ensure!(buffer.life != LifeCycle::Compressed { tokens: 0 }, Invalid, "its groups are empty");
    Ok(())
}

#[derive(Deserialize)]
struct Unchecked {
    identity: String,
    layers: u32,
    buffers: Vec<Buffer>,
    #[serde(default)]
    fingerprints: BTreeMap<String, String>,
}

impl TryFrom<Unchecked> for Model {
    type Error = Error;

    fn try_from(model: Unchecked) -> Result<Self> {
        Self::new(model.layers, model.buffers)?
            .with_identity(model.identity)
            .with_fingerprints(model.fingerprints)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn small(dtype: DType) -> Model {
        Model::attention(2, 4, 16, dtype).unwrap()
    }

    #[test]
    fn nvfp4_buffers_gain_their_block_scales_once() {
        let model = small(DType::Nvfp4).with_buffers([]).unwrap();
        assert_eq!(model.buffer(1, &Role::VALUE.block_scale()).unwrap().row_bytes(), 1);
        assert_eq!(model.bytes_per_token(), 2 * 2 * 4 * (8 + 1));
    }

    #[test]
    fn a_refusal_names_the_field_and_both_values() {
        let draft = Buffer::attention(2, 4, 16, DType::Bf16);
        for (other, expected) in [
            (small(DType::Fp16), "the element type of layer 0 key is bf16 on A and fp16 on B"),
            (
                Model::attention(2, 8, 16, DType::Bf16).unwrap(),
                "head count of layer 0 key is 4 on A and 8 on B",
            ),
            (small(DType::Bf16).with_identity("v2"), r#"A has model identity "", B has "v2""#),
            (small(DType::Bf16).with_buffers(draft.clone()).unwrap(), "B transfers layer 2 key, A does not"),
        ] {
            let error = small(DType::Bf16).check_same(&other, ["A", "B"]).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
        for declare in [Buffer::one_sided, Buffer::optional] {
            let declared = small(DType::Bf16).with_buffers(draft.clone().map(declare)).unwrap();
            assert_eq!(small(DType::Bf16).check_same(&declared, ["A", "B"]), Ok(()));
        }
    }

    #[test]
    fn an_optional_buffer_must_match_if_the_peer_has_its_layer() {
        let with_draft = |heads| {
            let draft = Buffer::attention(2, heads, 16, DType::Bf16).map(Buffer::optional);
            small(DType::Bf16).with_buffers(draft).unwrap()
        };
        assert_eq!(with_draft(2).check_same(&with_draft(2), ["A", "B"]), Ok(()));
        let error = with_draft(2).check_same(&with_draft(4), ["A", "B"]).unwrap_err();
        assert!(error.to_string().contains("head count of layer 2 key is 2 on A and 4 on B"), "{error}");
    }

    #[test]
    fn impossible_buffers_are_refused() {
        let key = |values| Buffer::new(0, Role::KEY, DType::Bf16, values);
        for (buffers, expected) in [
            (vec![], "1 to 32768 buffers"),
            (vec![key(8), key(8)], "listed twice"),
            ((0..257).map(|n| Buffer { role: Role::new(n.to_string()), ..key(8) }).collect(), "at most 256"),
            (vec![key(0)], "not 0 values"),
            (vec![key(8).life(LifeCycle::Chunked { tokens: 0 })], "chunks are empty"),
            (vec![key(8).by_head(0)], "heads, not 0"),
            (vec![Buffer::new(0, Role::KEY, DType::Nvfp4, 24)], "multiple of 16"),
        ] {
            let error = Model::new(1, buffers).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
