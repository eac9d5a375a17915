//! What a model caches, and which part of it a rank holds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use disagg_transceiver::{self as rust, DType, LifeCycle, Role, Split, Topology};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::convert::{self, List, Result, invalid, to_range};
use crate::{arguments, repr};

/// One cached buffer of one layer: `values` elements for each token and head.
///
/// `role` is any name that both sides use, such as "key", "value" or "latent". `heads` counts the whole model's; a
/// buffer of one head is whole on every TP rank. It keeps every token, or a `window` and its `sinks`, or the current
/// `chunk` of that many tokens, or one entry for each `compress` tokens, or one slot `per_request`.
/// A `one_sided` buffer never moves. An `optional` one, such as a draft layer's, moves if the peer has its layer too.
#[pyclass(module = "disagg", frozen, eq, from_py_object)]
#[derive(Clone, PartialEq)]
pub struct Buffer(rust::Buffer);

#[pymethods]
impl Buffer {
    #[new]
    #[pyo3(signature = (layer, role, dtype, values, *, heads=1, window=None, sinks=0, chunk=None, compress=None, per_request=false, one_sided=false, optional=false))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        layer: u32,
        role: &str,
        #[pyo3(from_py_with = arguments::dtype)] dtype: DType,
        values: u32,
        heads: u32,
        #[pyo3(from_py_with = arguments::optional_count)] window: Option<u32>,
        sinks: u32,
        #[pyo3(from_py_with = arguments::optional_count)] chunk: Option<u32>,
        compress: Option<u32>,
        per_request: bool,
        one_sided: bool,
        optional: bool,
    ) -> Result<Self> {
        let life = match (window, sinks, chunk, compress, per_request) {
            (None, 0, None, None, false) => LifeCycle::Full,
            (None, 0, None, None, true) => LifeCycle::PerRequest,
            (None, 0, Some(tokens), None, false) => LifeCycle::Chunked { tokens },
            (None, 0, None, Some(tokens), false) => LifeCycle::Compressed { tokens },
            (Some(tokens), _, None, None, false) => LifeCycle::Window { tokens, sinks },
            _ => {
                return Err(invalid(
                    "sinks need a window, and only one of window, chunk, compress and per_request applies",
                ));
            }
        };
        let mut buffer = rust::Buffer::new(layer, Role::new(role), dtype, values).by_head(heads).life(life);
        buffer.one_sided = one_sided;
        buffer.optional = optional;
        Ok(Self(buffer))
    }

    /// Its layer's number in the whole model.
    #[getter]
    fn layer(&self) -> u32 {
        self.0.layer
    }

    /// What it holds.
    #[getter]
    fn role(&self) -> &str {
        self.0.role.as_str()
    }

    /// Its element type.
    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype.to_string()
    }

    /// Its elements for each token and head.
    #[getter]
    fn values(&self) -> u32 {
        self.0.values
    }

    /// Its heads in the whole model.
    #[getter]
    fn heads(&self) -> u32 {
        self.0.heads
    }

    /// The tokens in its sliding window, if it has one.
    #[getter]
    fn window(&self) -> Option<u32> {
        if let LifeCycle::Window { tokens, .. } = self.0.life { Some(tokens) } else { None }
    }

    /// The first tokens that it keeps besides a window.
    #[getter]
    fn sinks(&self) -> u32 {
        if let LifeCycle::Window { sinks, .. } = self.0.life { sinks } else { 0 }
    }

    /// The tokens in a chunk, if it keeps only the current one.
    #[getter]
    fn chunk(&self) -> Option<u32> {
        if let LifeCycle::Chunked { tokens } = self.0.life { Some(tokens) } else { None }
    }

    /// The tokens for which it keeps one entry, if it is compressed.
    #[getter]
    fn compress(&self) -> Option<u32> {
        if let LifeCycle::Compressed { tokens } = self.0.life { Some(tokens) } else { None }
    }

    /// Whether it is one slot for each request, as a recurrent state is.
    #[getter]
    fn per_request(&self) -> bool {
        self.0.life == LifeCycle::PerRequest
    }

    /// Whether it never moves.
    #[getter]
    fn one_sided(&self) -> bool {
        self.0.one_sided
    }

    /// Whether it moves only if the peer has its layer too.
    #[getter]
    fn optional(&self) -> bool {
        self.0.optional
    }

    fn __repr__(&self) -> String {
        let rust::Buffer { heads, values, dtype, life, .. } = &self.0;
        format!("<disagg.Buffer {}: {heads} x {values} {dtype}, {life}>", self.0)
    }
}

/// Everything that a model of `layers` layers caches, on all ranks together.
#[pyclass(module = "disagg", frozen, eq)]
#[derive(PartialEq)]
pub struct Model(pub rust::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(layers: u32, buffers: List<Buffer>) -> Result<Self> {
        Ok(Self(rust::Model::new(layers, buffers.0.into_iter().map(|buffer| buffer.0))?))
    }

    /// A plain transformer, with a "key" and a "value" buffer in every layer.
    #[staticmethod]
    fn attention(
        layers: u32,
        kv_heads: u32,
        head_size: u32,
        #[pyo3(from_py_with = arguments::dtype)] dtype: DType,
    ) -> Result<Self> {
        Ok(Self(rust::Model::attention(layers, kv_heads, head_size, dtype)?))
    }

    /// A built-in shape, such as "llama-3.1-8b".
    #[staticmethod]
    fn named(name: &str, #[pyo3(from_py_with = arguments::dtype)] dtype: DType) -> Result<Self> {
        Ok(Self(rust::Model::named(name, dtype)?))
    }

    /// The model that a Hugging Face `config.json`, or its folder, describes.
    #[staticmethod]
    fn from_config(path: PathBuf, #[pyo3(from_py_with = arguments::dtype)] dtype: DType) -> Result<Self> {
        Ok(Self(rust::load_model(path, dtype)?))
    }

    /// A copy with the layers of a draft model, such as an EAGLE head, as its draft layers.
    fn with_draft(&self, draft: &Self) -> Result<Self> {
        Ok(Self(self.0.clone().with_draft(&draft.0)?))
    }

    /// A copy with one more draft layer, which caches what `layer` does.
    fn with_draft_like(&self, layer: u32) -> Result<Self> {
        Ok(Self(self.0.clone().with_draft_like(layer)?))
    }

    /// A copy whose recurrent states have this element type. Convolution states keep theirs.
    fn with_state_dtype(&self, #[pyo3(from_py_with = arguments::dtype)] dtype: DType) -> Result<Self> {
        Ok(Self(self.0.clone().with_state_dtype(dtype)?))
    }

    /// A copy with a name that replaces its fingerprints. Only a peer of the same `identity` is accepted.
    fn with_identity(&self, identity: &str) -> Self {
        Self(self.0.clone().with_identity(identity))
    }

    /// A copy with more named values that shape the cache's contents, such as digests of the weights.
    ///
    /// Two peers must agree on every fingerprint that both have. A model from a config has that config's already.
    fn with_fingerprints(&self, fingerprints: BTreeMap<String, String>) -> Result<Self> {
        Ok(Self(self.0.clone().with_fingerprints(fingerprints)?))
    }

    /// The name that it was given, or else a digest of its fingerprints. A model described by hand has neither.
    #[getter]
    fn identity(&self) -> &str {
        self.0.identity()
    }

    /// All its layers but the draft ones.
    #[getter]
    fn layers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyRange>> {
        to_range(py, self.0.layers())
    }

    /// Every buffer, by layer.
    #[getter]
    fn buffers(&self) -> Vec<Buffer> {
        self.0.buffers().iter().cloned().map(Buffer).collect()
    }

    /// The bytes that one token adds to the whole model.
    #[getter]
    fn bytes_per_token(&self) -> u64 {
        self.0.bytes_per_token()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["layers", "bytes_per_token", "identity"])
    }
}

/// More than a holding accepts, so that the error comes from the holding's own check, which names the real limit.
const MAX_LAYER_NUMBERS: usize = 1 << 20;

/// The part of a model that one rank holds. `Holding.of` computes the usual ones.
///
/// Each pair is (this rank's part, the number of parts): of the `heads`, of the heads of per-request `state` where
/// that differs, and of the `blocks` under context parallelism. `dp_rank` is its attention-DP group.
#[pyclass(module = "disagg", frozen, eq)]
#[derive(PartialEq)]
pub struct Holding(pub rust::Holding);

#[pymethods]
impl Holding {
    #[new]
    #[pyo3(signature = (layers, *, heads=(0, 1), state=None, blocks=(0, 1), dp_rank=0))]
    fn new(
        layers: &Bound<'_, PyAny>,
        heads: (u32, u32),
        state: Option<(u32, u32)>,
        blocks: (u32, u32),
        dp_rank: u32,
    ) -> Result<Self> {
        let [heads, state, blocks] =
            [heads, state.unwrap_or(heads), blocks].map(|(index, of)| Split { index, of });
        let holding = rust::Holding::layers(convert::items::<u32>(layers, MAX_LAYER_NUMBERS)?)
            .split_heads(heads)
            .split_state(state)
            .split_blocks(blocks);
        holding.check()?;
        Ok(Self(holding.in_dp_group(dp_rank)))
    }

    /// What `rank` holds under a `topology` such as "tp2pp2". Ranks count CP fastest, then TP, DP and PP.
    #[staticmethod]
    fn of(model: &Model, topology: &str, rank: u32) -> Result<Self> {
        Ok(Self(topology.parse::<Topology>()?.rank(rank).holding(&model.0)?))
    }

    /// A copy that has every block of `layers`, although context parallelism deals out those of the others, as
    /// with a draft model's. They need layer groups of their own.
    fn keep_whole(&self, layers: &Bound<'_, PyAny>) -> Result<Self> {
        let holding = self.0.clone().keep_whole(convert::items::<u32>(layers, MAX_LAYER_NUMBERS)?);
        holding.check()?;
        Ok(Self(holding))
    }

    /// The heads of `buffer` that it holds; none if it lacks the layer.
    fn heads<'py>(&self, py: Python<'py>, buffer: &Buffer) -> PyResult<Bound<'py, PyRange>> {
        to_range(py, self.0.heads(&buffer.0))
    }

    /// The layers that it holds some of, in order.
    #[getter]
    fn layers(&self) -> Vec<u32> {
        self.0.held_layers().collect()
    }

    /// Its part of the blocks under context parallelism, and the number of parts.
    #[getter]
    fn blocks(&self) -> (u32, u32) {
        let Split { index, of } = self.0.blocks(LifeCycle::Full);
        (index, of)
    }

    /// Its attention-DP group.
    #[getter]
    fn dp_rank(&self) -> u32 {
        self.0.dp_rank()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["layers", "blocks", "dp_rank"])
    }
}
