//! Caches, the engine's own or ours, and a request's pages in them.

use disagg_transceiver::{self as rust, BlockList, DType, Rank, Role};
use pyo3::prelude::*;

use crate::convert::{self, List, Result};
use crate::dlpack::{self, Tensor};
use crate::model::{Holding, Model};
use crate::{arguments, repr};

/// One buffer of this rank: any view of PyTorch's, CuPy's or NumPy's, taken through DLPack with no copy.
///
/// `axes` has a letter for each dimension, in the tensor's order: B for blocks, H for heads, N for a block's tokens,
/// D for values, and S where kernels divide a block into sub-blocks. H, N and S may be left out; there may be
/// several D, as in "BHDND". The buffers of a `group` share a block list. An `opaque` (block, head) is in an order that
/// only its kernel knows, and moves whole. `scale` is a quantised cache's, which the peer must share.
#[pyclass(module = "disagg", frozen, from_py_object)]
#[derive(Clone)]
pub struct BufferTensor(rust::BufferTensor);

#[pymethods]
impl BufferTensor {
    #[new]
    #[pyo3(signature = (layer, role, tensor, axes="BHND", *, group=0, opaque=false, scale=None))]
    fn new(
        layer: u32,
        role: &str,
        tensor: &Bound<'_, PyAny>,
        axes: &str,
        group: usize,
        opaque: bool,
        scale: Option<f32>,
    ) -> Result<Self> {
        let mut view =
            rust::BufferTensor::new(layer, Role::new(role), dlpack::import(tensor)?, axes).in_group(group);
        if let Some(scale) = scale {
            view = view.scale(scale);
        }
        if opaque {
            view = view.opaque();
        }
        Ok(Self(view))
    }

    /// For NVFP4 rows that end with their block scales: the values' buffer, and the scales'.
    fn with_packed_scales(&self) -> Result<(Self, Self)> {
        Ok(self.0.clone().with_packed_scales()?.map(Self).into())
    }

    /// Its layer's number in the whole model.
    #[getter]
    fn layer(&self) -> u32 {
        self.0.placement().layer
    }

    /// What it holds.
    #[getter]
    fn role(&self) -> &str {
        self.0.placement().role.as_str()
    }

    /// The letter of each dimension.
    #[getter]
    fn axes(&self) -> &str {
        self.0.axes()
    }

    /// Which of a request's block lists it follows.
    #[getter]
    fn group(&self) -> usize {
        self.0.placement().group
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["layer", "role", "axes", "group"])
    }
}

/// One rank's cache in the engine's own `tensors`, which it keeps alive for as long as a transfer can reach them.
///
/// There is one for each buffer in `holding`, which by default is the whole model.
#[pyclass(module = "disagg", frozen, subclass)]
pub struct KvCache(pub rust::KvCache);

#[pymethods]
impl KvCache {
    #[new]
    #[pyo3(signature = (model, tensors, holding=None))]
    fn new(model: &Model, tensors: List<BufferTensor>, holding: Option<&Holding>) -> Result<Self> {
        let tensors = tensors.0.into_iter().map(|tensor| tensor.0);
        Ok(Self(rust::KvCache::from_tensors(&model.0, held(model, holding)?, tensors)?))
    }

    /// The whole model.
    #[getter]
    fn model(&self) -> Model {
        Model(self.0.description().model().clone())
    }

    /// The part of the model that this rank holds.
    #[getter]
    fn holding(&self) -> Holding {
        Holding(self.0.description().holding().clone())
    }

    /// The tokens in a block, for each group.
    #[getter]
    fn block_tokens(&self) -> Vec<u32> {
        self.0.description().table().groups.iter().map(|group| group.block_tokens).collect()
    }

    /// "cpu", or "cuda:0" and so on.
    #[getter]
    fn device(&self) -> String {
        convert::device_name(self.0.device())
    }

    /// Which of a request's block lists is this buffer's.
    fn group(&self, layer: u32, role: &str) -> Result<usize> {
        let (_, placement) = self.0.find(layer, &Role::new(role))?;
        Ok(placement.group)
    }

    /// One buffer, as (blocks, heads, tokens, values) in whatever order it lies. `as_bytes` suits NumPy, which has
    /// no bf16 or fp8.
    #[pyo3(signature = (layer, role, *, as_bytes=false))]
    fn tensor(&self, layer: u32, role: &str, as_bytes: bool) -> Result<Tensor> {
        let tensor = self.0.tensor(layer, &Role::new(role))?;
        Ok(Tensor(if as_bytes { tensor.into_bytes() } else { tensor }))
    }

    /// All its memory, as rows of bytes.
    fn pools(&self) -> Vec<Tensor> {
        let whole =
            |pool: &rust::Region| Tensor(rust::Tensor::new(pool.clone(), DType::Byte, [(pool.len(), 1)]));
        self.0.regions().iter().map(whole).collect()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["device", "block_tokens", "holding"])
    }
}

fn held(model: &Model, holding: Option<&Holding>) -> rust::Result<rust::Holding> {
    match holding {
        Some(holding) => Ok(holding.0.clone()),
        None => Rank::default().holding(&model.0),
    }
}

/// TensorRT-LLM's manager-v2 cache. It allocates pools that peers on this host can map, and pages in them.
///
/// `capacity_tokens` is the room in every layer, and `max_requests` that for per-request state. `device` is
/// "cpu", "cuda:N", or PyTorch's or CuPy's device. A page returns once no `Pages` and no session holds it.
#[pyclass(module = "disagg", frozen, extends = KvCache)]
pub struct KvCacheManager(rust::KvCacheManager);

#[pymethods]
impl KvCacheManager {
    #[new]
    #[pyo3(signature = (model, holding=None, *, capacity_tokens, device=None, layout="v2", block_tokens=32, max_requests=16))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        model: &Model,
        holding: Option<&Holding>,
        #[pyo3(from_py_with = arguments::count)] capacity_tokens: u32,
        device: Option<&Bound<'_, PyAny>>,
        layout: &str,
        #[pyo3(from_py_with = arguments::count)] block_tokens: u32,
        #[pyo3(from_py_with = arguments::count)] max_requests: u32,
    ) -> Result<PyClassInitializer<Self>> {
        let builder = rust::KvCacheManager::builder(&model.0)
            .holding(held(model, holding)?)
            .device(convert::device(device)?)
            .layout(layout.parse()?)
            .block_tokens(block_tokens)
            .capacity_tokens(capacity_tokens)
            .max_requests(max_requests);
        let manager = py.detach(|| builder.build())?;
        Ok(PyClassInitializer::from(KvCache((*manager).clone())).add_subclass(Self(manager)))
    }

    /// The pages that a request needs once `tokens` have been computed. Raises `ExhaustedError` if the cache is full.
    fn allocate(&self, tokens: u32) -> Result<Pages> {
        Ok(Pages(self.0.allocate(tokens)?))
    }

    /// The same request with `history` tokens computed and room for `tokens`. It lets go of what has left a window.
    fn advance(&self, pages: &Pages, history: u32, tokens: u32) -> Result<Pages> {
        Ok(Pages(self.0.advance(&pages.0, history, tokens)?))
    }

    /// As `allocate`, but sharing the whole blocks of the first `cached_tokens` of `prefix`.
    fn allocate_after(&self, prefix: &Pages, cached_tokens: u32, tokens: u32) -> Result<Pages> {
        Ok(Pages(self.0.allocate_after(&prefix.0, cached_tokens, tokens)?))
    }

    /// Hands the free pages out in a random order from now on, as a long-running cache does. For benchmarks.
    fn shuffle_free_pages(&self, seed: u64) {
        self.0.shuffle_free_pages(seed);
    }

    /// The pages that are free, over all pools.
    #[getter]
    fn free_pages(&self) -> usize {
        self.0.free_pages()
    }

    /// All pages, over all pools.
    #[getter]
    fn total_pages(&self) -> usize {
        self.0.total_pages()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["device", "block_tokens", "free_pages", "total_pages"])
    }
}

/// The pages of a request of `tokens` tokens: the block ids of each group, in which None is a hole.
///
/// Those of a group may be any array of integers, on the host or a GPU, in which -1 is a hole.
///
/// Nothing pins plain ids, so do not reuse them until the request is *released*. Without `blocks`, each slice brings
/// its own.
#[pyclass(module = "disagg", frozen, from_py_object)]
#[derive(Clone)]
pub struct Pages(pub rust::Pages);

#[pymethods]
impl Pages {
    #[new]
    #[pyo3(signature = (tokens, blocks=List(Vec::new())))]
    fn new(tokens: u32, blocks: List<Bound<'_, PyAny>>) -> Result<Self> {
        let mut room = rust::Pages::MAX_BLOCKS;
        let mut lists = Vec::new();
        for list in blocks.0 {
            let list = match dlpack::block_ids(&list, room)? {
                Some(ids) => ids,
                None if list.hasattr("__dlpack__")? => {
                    let numbers = convert::ordered_items(&list, room)?;
                    numbers.into_iter().map(dlpack::block_id).collect::<Result<_>>()?
                }
                None => convert::ordered_items(&list, room)?,
            };
            room -= list.len();
            lists.push(list);
        }
        Ok(Self(rust::Pages::new(tokens, lists)))
    }

    /// How many tokens they are for.
    #[getter]
    fn tokens(&self) -> u32 {
        self.0.tokens()
    }

    /// The block ids of each group.
    #[getter]
    fn blocks(&self) -> Vec<BlockList> {
        self.0.blocks().to_vec()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["tokens", "blocks"])
    }
}
