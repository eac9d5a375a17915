//! A cache as strided tensors, which is how most engines hold theirs.

use disagg_core::cache::{LayerGroup, PageTable, Placement, Strides};
use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::topology::Holding;
use disagg_core::{Result, ensure, error};
use disagg_memory::Region;

use super::KvCache;

/// A strided view of some memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tensor {
    /// It starts with the first element, and holds the last.
    pub memory: Region,
    /// What an element is. Integers, which can stand for anything, are [`DType::Byte`].
    pub dtype: DType,
    /// The size of an element.
    pub element_bytes: u64,
    /// Each dimension's length, and its stride in elements.
    pub dimensions: Vec<(u64, u64)>,
}

impl Tensor {
    /// A view of elements of `dtype`; NVFP4 ones come two to a byte.
    pub fn new(memory: Region, dtype: DType, dimensions: impl Into<Vec<(u64, u64)>>) -> Self {
        Self { memory, dtype, element_bytes: dtype.bits().div_ceil(8).into(), dimensions: dimensions.into() }
    }

    /// A view with no gaps, whose last dimension varies fastest.
    pub fn contiguous(memory: Region, dtype: DType, shape: &[u64]) -> Self {
        let stride = |at: usize| shape[at + 1..].iter().copied().fold(1, u64::saturating_mul);
        Self::new(memory, dtype, Vec::from_iter((0..shape.len()).map(|at| (shape[at], stride(at)))))
    }

    /// A view of elements of a type that [`DType`] lacks.
    pub fn untyped(memory: Region, element_bytes: u64, dimensions: impl Into<Vec<(u64, u64)>>) -> Self {
        Self { element_bytes, ..Self::new(memory, DType::Byte, dimensions) }
    }

    /// The same view, of bytes. The last dimension grows if it is contiguous, and otherwise one is added.
    #[must_use]
    pub fn into_bytes(self) -> Self {
        let mut dimensions = self.dimensions;
        let width = self.element_bytes;
        let last = dimensions.pop_if(|(_, stride)| *stride == 1).map_or(1, |(len, _)| len);
        for (_, stride) in &mut dimensions {
            *stride = stride.saturating_mul(width);
        }
        dimensions.push((last.saturating_mul(width), 1));
        Self::new(self.memory, DType::Byte, dimensions)
    }

    /// The bytes from its first element to the end of its last.
    fn extent(&self) -> u64 {
        let spans = self.dimensions.iter().map(|(len, stride)| len.saturating_sub(1).saturating_mul(*stride));
        spans.fold(1, u64::saturating_add).saturating_mul(self.element_bytes)
    }
}

/// One buffer of a rank, as a tensor.
#[derive(Clone, Debug)]
#[must_use]
pub struct BufferTensor {
    tensor: Tensor,
    axes: String,
    /// All but its region, offset and strides.
    placement: Placement,
}

/// One dimension of a [`BufferTensor`].
struct Axis {
    len: u64,
    /// In bytes.
    stride: u64,
}

/// How the values of one token and head lie.
struct Row {
    part_bytes: u64,
    parts: Axis,
}

impl BufferTensor {
    /// `axes` has a letter for each dimension of `tensor`, such as `BHND` or `BNHD`:
    ///
    /// | Letter | Counts | |
    /// |---|---|---|
    /// | `B` | blocks, or per-request slots | |
    /// | `S` | a block's sub-blocks, where kernels use smaller blocks | optional |
    /// | `H` | this rank's heads | optional |
    /// | `N` | a block's or sub-block's tokens | optional |
    /// | `D` | the values of a token and head | there may be several |
    ///
    /// Keys kept as `[blocks, heads, dim/x, tokens, x]` are `BHDND`, and values kept as `[blocks, heads, dim, tokens]`
    /// are `BHDN`. A row's values must be contiguous, or lie in contiguous parts at equal distances.
    pub fn new(layer: u32, role: Role, tensor: Tensor, axes: &str) -> Self {
        Self { tensor, axes: axes.into(), placement: Placement::new(layer, role, 0, Strides::new(0, 0, 0)) }
    }

    /// As [`Placement::in_group`].
    pub fn in_group(self, group: usize) -> Self {
        Self { placement: self.placement.in_group(group), ..self }
    }

    /// As [`Placement::opaque`].
    pub fn opaque(self) -> Self {
        Self { placement: self.placement.opaque(), ..self }
    }

    /// As [`Placement::scale`].
    pub fn scale(self, scale: f32) -> Self {
        Self { placement: self.placement.scale(scale), ..self }
    }

    /// For an NVFP4 tensor whose rows end with their block scales: it as the values, and as the scales' buffer. Where
    /// the scales follow all of a page's values instead, give a view of each.
    ///
    /// # Errors
    /// Unless its last dimension is a `D` of contiguous bytes, 9 of them for each 16 values.
    pub fn with_packed_scales(self) -> Result<[Self; 2]> {
        let Tensor { memory, element_bytes, dimensions, .. } = &self.tensor;
        let (&(len, stride), outer) = dimensions.split_last().unwrap_or((&(0, 0), &[]));
        ensure!(
            self.axes.ends_with('D')
                && *element_bytes == 1
                && stride == 1
                && len > 0
                && len.is_multiple_of(9),
            Invalid,
            "a row with packed scales is the last dimension, and has 9 contiguous bytes for each 16 values"
        );
        let view = |first: u64, len: u64| {
            let memory = memory.slice(first..memory.len())?;
            Result::<_>::Ok(Tensor::new(memory, DType::Byte, [outer, &[(len, 1)]].concat()))
        };
        let mut scales = Self { tensor: view(len / 9 * 8, len / 9)?, ..self.clone() };
        scales.placement.role = self.placement.role.block_scale();
        scales.placement.scale = None;
        Ok([Self { tensor: view(0, len / 9 * 8)?, ..self.clone() }, scales])
    }

    /// The dimensions of one letter.
    /// Its layer, role, group and scale.
    #[doc(hidden)]
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The letter of each dimension.
    #[doc(hidden)]
    pub fn axes(&self) -> &str {
        &self.axes
    }

    fn along(&self, axis: char) -> impl DoubleEndedIterator<Item = Axis> {
        let named = Vec::from_iter(self.axes.chars().zip(&self.tensor.dimensions));
        let found = named.into_iter().filter(move |(letter, _)| *letter == axis);
        found
            .map(|(_, &(len, stride))| Axis { len, stride: stride.saturating_mul(self.tensor.element_bytes) })
    }

    fn row(&self) -> Result<Row> {
        let mut row = Row { part_bytes: self.tensor.element_bytes, parts: Axis { len: 1, stride: 0 } };
        for axis in self.along('D').rev().filter(|axis| axis.len != 1) {
            if row.parts.len == 1 && axis.stride == row.part_bytes {
                row.part_bytes = row.part_bytes.saturating_mul(axis.len);
            } else if row.parts.len == 1 {
                row.parts = axis;
            } else {
                let goes_on = axis.stride == row.parts.stride.saturating_mul(row.parts.len);
                ensure!(
                    goes_on,
                    Invalid,
                    "the values of one token and head are not contiguous, nor evenly spaced"
                );
                row.parts.len = row.parts.len.saturating_mul(axis.len);
            }
        }
        Ok(row)
    }

    /// Its strides, and the group that it would make alone.
    fn measure(&self, buffer: &Buffer, holding: &Holding) -> Result<(Strides, LayerGroup)> {
        let axes = &self.axes;
        let count = self.tensor.dimensions.len();
        let is_spelt_well = axes.chars().all(|letter| "BSHND".contains(letter))
            && "BSHN".chars().all(|letter| axes.matches(letter).count() <= 1)
            && axes.contains('B');
        ensure!(
            is_spelt_well,
            Invalid,
            "the axes {axes:?} need one B, at most one S, H and N, and else only D"
        );
        ensure!(
            axes.len() == count,
            Invalid,
            "the axes {axes:?} do not name the tensor's {count} dimensions"
        );

        let given = self.tensor.dtype;
        let wanted = buffer.dtype;
        let Row { part_bytes, parts } = self.row()?;
        let row = part_bytes.saturating_mul(parts.len);
        let is_alike = given == wanted
            || (given, wanted) == (DType::Fp8, DType::Fp8DsMla)
            || [given, wanted].contains(&DType::Byte);
        ensure!(is_alike, Invalid, "the tensor holds {given}, but the model says {wanted}");
        let wanted = buffer.row_bytes();
        ensure!(row == wanted, Invalid, "a token and head take {row} bytes, but the model says {wanted}");

        let [blocks, subs, heads, tokens] =
            ['B', 'S', 'H', 'N'].map(|axis| self.along(axis).next().unwrap_or(Axis { len: 1, stride: row }));
        let given = heads.len;
        let held = holding.heads(buffer).len() as u64;
        ensure!(
            given == held,
            Invalid,
            "the tensor has {given} heads, but this rank holds {held}; a rank of several must give its holding"
        );
        let narrow =
            |len: u64| u32::try_from(len).map_err(|_| error!(Invalid, "a dimension of {len} is too long"));
        let mut strides = Strides::new(blocks.stride, heads.stride, tokens.stride);
        if parts.len != 1 {
            strides = strides.row_parts(part_bytes, parts.stride);
        }
        if subs.len != 1 {
            strides = strides.sub_blocks(narrow(tokens.len)?, subs.stride);
        }
        let block_tokens = narrow(subs.len.saturating_mul(tokens.len))?;
        let group = LayerGroup::paged(buffer.life, block_tokens, narrow(blocks.len)?);
        let end = self.tensor.extent();
        let len = self.tensor.memory.len();
        ensure!(end <= len, Invalid, "the tensor ends at byte {end}, but its memory has {len}");
        Ok((strides, group))
    }
}

impl KvCache {
    /// Registers the engine's tensors, and takes the page table from their shapes and strides. Views that overlap,
    /// such as interleaved keys and values, become one region.
    ///
    /// ```
    /// use disagg_transceiver::*;
    ///
    /// // One layer of 2 heads of 64 values, in 8 blocks of 16 tokens.
    /// let model = Model::attention(1, 2, 64, DType::Bf16)?;
    /// let views = [Role::KEY, Role::VALUE].map(|role| {
    ///     let mut pool = vec![0_u16; 8 * 2 * 16 * 64];
    ///     let address = pool.as_mut_ptr().cast();
    ///     let len = size_of_val(&pool[..]) as u64;
    ///     // SAFETY: the region owns the vector, and nobody else refers to it.
    ///     let memory = unsafe { Region::from_raw(Device::Host, address, len, pool) }?;
    ///     let tensor = Tensor::contiguous(memory, DType::Bf16, &[8, 2, 16, 64]);
    ///     Ok(BufferTensor::new(0, role, tensor, "BHND"))
    /// });
    /// let views = views.into_iter().collect::<Result<Vec<_>>>()?;
    /// let cache = KvCache::from_tensors(&model, Holding::whole(&model), views)?;
    /// assert_eq!(cache.description().table().groups[0].block_tokens, 16);
    /// # Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// Names the buffer whose tensor does not fit the model or its group, or as for [`new`](Self::new).
    pub fn from_tensors(
        model: &Model,
        holding: Holding,
        tensors: impl IntoIterator<Item = BufferTensor>,
    ) -> Result<Self> {
        holding.check()?;
        // One tensor too many is enough to be refused, and an iterator may be endless.
        let tensors = Vec::from_iter(tensors.into_iter().take(model.buffers().len() + 1));
        let (regions, places) = Region::unite(tensors.iter().map(|view| view.tensor.memory.clone()));
        let mut groups = std::collections::BTreeMap::new();
        let mut placements = Vec::new();
        for (view, (region, offset)) in tensors.iter().zip(places) {
            let mut placement = view.placement.clone().at(offset);
            let Placement { layer, role, group, .. } = &view.placement;
            let buffer = model.buffer(*layer, role);
            let buffer = buffer.ok_or_else(|| error!(Invalid, "the model has no layer {layer} {role}"))?;
            let (strides, alone) = view.measure(buffer, &holding).map_err(|error| error.context(buffer))?;
            join(groups.entry(*group).or_insert(alone), alone).map_err(|error| error.context(buffer))?;
            placement.region = region;
            placement.strides = strides;
            placements.push(placement);
        }
        ensure!(
            groups.keys().copied().eq(0..groups.len()),
            Invalid,
            "groups must be numbered from 0, with no gap"
        );
        Self::new(model, holding, PageTable::new(groups.into_values(), placements), regions)
    }

    /// One buffer's memory, with the axes `BHND`, or `BSHND` if it has sub-blocks. Rows in parts of several elements
    /// have two `D`. Its elements are bytes if nothing else can describe it.
    ///
    /// # Errors
    /// If this rank lacks the buffer.
    pub fn tensor(&self, layer: u32, role: &Role) -> Result<Tensor> {
        let (buffer, placement) = self.find(layer, role)?;
        let strides = placement.strides;
        let group = self.description.table().groups[placement.group];
        let tokens = strides.sub_block.map_or(group.block_tokens, |(tokens, _)| tokens);
        let outer = [
            Some((group.blocks, strides.block)),
            strides.sub_block.map(|(_, stride)| (group.block_tokens / tokens, stride)),
            Some((self.description.holding().heads(buffer).len() as u32, strides.head)),
            Some((tokens, strides.token)),
        ];
        let parts = strides.parts_of(buffer.row_bytes());
        let width = if buffer.dtype == DType::Fp8DsMla { 0 } else { u64::from(buffer.dtype.bits() / 8) };
        let region = &self.regions[placement.region];
        let start = region.as_ptr().addr() as u64 + placement.offset;
        let mut steps =
            outer.iter().flatten().map(|(_, stride)| *stride).chain([start, parts.bytes, parts.stride]);
        let is_typed = width > 0 && steps.all(|step| step.is_multiple_of(width));
        let dtype = if is_typed { buffer.dtype } else { DType::Byte };
        let width = if is_typed { width } else { 1 };
        let mut dimensions =
            Vec::from_iter(outer.into_iter().flatten().map(|(len, stride)| (len.into(), stride / width)));
        if strides.parts.is_some() {
            dimensions.push((buffer.row_bytes() / parts.bytes, parts.stride / width));
        }
        if strides.parts.is_none() || parts.bytes > width {
            dimensions.push((parts.bytes / width, 1));
        }
        Ok(Tensor::new(region.slice(placement.offset..region.len())?, dtype, dimensions))
    }
}

/// Buffers of unlike life cycles can share only a group that keeps everything.
fn join(group: &mut LayerGroup, other: LayerGroup) -> Result<()> {
    ensure!(
        other.blocks == group.blocks && other.block_tokens == group.block_tokens,
        Invalid,
        "it has {} blocks of {} tokens, but there are {} of {} elsewhere in its group",
        other.blocks,
        other.block_tokens,
        group.blocks,
        group.block_tokens
    );
    if group.life != other.life {
        group.life = LifeCycle::Full;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, KvCacheManager, Layout, Rank};

    #[test]
    fn a_caches_own_tensors_give_its_page_table_back() {
        for (name, dtype) in [("gpt-oss-20b", DType::Bf16), ("gpt2", DType::Nvfp4)] {
            for layout in
                [Layout::V2, Layout::V2Nhd, Layout::Layers, Layout::LayersNhd, Layout::PagedAttention]
            {
                let model = Model::named(name, dtype).unwrap();
                let builder = KvCacheManager::builder(&model).rank(Rank::tp(2, 1)).layout(layout);
                let cache = builder.capacity_tokens(64).build().unwrap();
                let views = cache.description().table().placements.iter().map(|placed| {
                    let tensor = cache.tensor(placed.layer, &placed.role).unwrap();
                    let axes = &"BHNDD"[..tensor.dimensions.len()];
                    BufferTensor::new(placed.layer, placed.role.clone(), tensor, axes).in_group(placed.group)
                });
                let again =
                    KvCache::from_tensors(&model, cache.description().holding().clone(), views).unwrap();
                let places = |cache: &KvCache| {
                    Vec::from_iter(cache.description().held().map(|(_, placed, group)| {
                        (cache.regions()[placed.region].as_ptr(), placed.offset, placed.strides, *group)
                    }))
                };
                assert_eq!(places(&again), places(&cache), "{name}, {layout}");
            }
        }
    }

    #[test]
    fn a_view_must_fit_its_own_memory_even_if_its_neighbours_follows() {
        let buffers = [Role::KEY, Role::VALUE].map(|role| Buffer::new(0, role, DType::Byte, 4));
        let memory = Region::allocate(Device::Host, 16).unwrap();
        let views = [(Role::KEY, 0..8), (Role::VALUE, 4..16)].map(|(role, bytes)| {
            let tensor = Tensor::new(memory.slice(bytes).unwrap(), DType::Byte, [(2, 8), (4, 1)]);
            BufferTensor::new(0, role, tensor, "BD")
        });
        let error = KvCache::from_tensors(&Model::new(1, buffers).unwrap(), Holding::layers([0]), views);
        assert!(error.unwrap_err().to_string().contains("ends at byte 12, but its memory has 8"));
    }

    #[test]
    fn what_no_typed_view_can_describe_is_bytes() {
        for (dtype, offset, expected, last) in [
            (DType::Bf16, 2, DType::Bf16, 16),
            (DType::Bf16, 1, DType::Byte, 32),
            (DType::Nvfp4, 0, DType::Byte, 8),
        ] {
            let model = Model::new(1, [Buffer::new(0, Role::KEY, dtype, 16)]).unwrap();
            let place = |(buffer, index): (&Buffer, u64)| {
                Placement::new(0, buffer.role.clone(), 0, Strides::new(0, 0, 0)).at(offset + 32 * index)
            };
            let placements = model.buffers().iter().zip(0..).map(place);
            let table = PageTable::new([LayerGroup::paged(LifeCycle::Full, 1, 1)], placements);
            let regions = vec![Region::allocate(Device::Host, 64).unwrap()];
            let cache = KvCache::new(&model, Holding::layers([0]), table, regions).unwrap();
            let tensor = cache.tensor(0, &Role::KEY).unwrap();
            assert_eq!((tensor.dtype, tensor.dimensions[3]), (expected, (last, 1)));
            assert_eq!(tensor.into_bytes().dimensions[3], (model.buffers()[0].row_bytes(), 1));
        }
    }

    #[test]
    fn a_tensor_that_does_not_fit_is_refused_by_name() {
        let model = Model::new(1, [Buffer::new(0, Role::KEY, DType::Bf16, 4).by_head(2)]).unwrap();
        let good = [(3, 64), (2, 32), (8, 4), (4, 1)];
        for (dtype, dimensions, axes, words) in [
            (DType::Fp16, good, "BHND", "holds fp16"),
            (DType::Bf16, good, "BHN", "4 dimensions"),
            (DType::Bf16, good, "BHHD", "at most one"),
            (DType::Bf16, good, "BNHD", "has 8 heads"),
            (DType::Bf16, good, "BHDD", "take 64 bytes"),
            (DType::Bf16, [(3, 64), (2, 32), (2, 9), (2, 4)], "BHDD", "nor evenly spaced"),
            (DType::Bf16, [(3, 0), (2, 32), (8, 4), (4, 1)], "BHND", "overlaps"),
            (DType::Bf16, [(4, 64), (2, 32), (8, 4), (4, 1)], "BHND", "ends at byte 512"),
            (DType::Bf16, [(u64::MAX, 64), (2, 32), (8, 4), (4, 1)], "BHND", "too long"),
        ] {
            let tensor = Tensor::new(Region::allocate(Device::Host, 384).unwrap(), dtype, dimensions);
            let view = BufferTensor::new(0, Role::KEY, tensor, axes);
            let error = KvCache::from_tensors(&model, Holding::layers([0]), [view]).unwrap_err().to_string();
            assert!(error.starts_with("layer 0 key") && error.contains(words), "{error}");
        }
    }
}
