//! Gives a cache's memory to another library as a tensor.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use disagg_transceiver::{self as rust, DType, Device, Region};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::import::{Owner, extent};
use super::{
    CPU, CUDA, DTYPES, DlTensor, MAX_DIMENSIONS, UNVERSIONED, Unversioned, VERSION, VERSIONED, Versioned,
};
use crate::convert::{self, List, Result, invalid};
use crate::{arguments, repr};

/// Some of a cache's memory, for `torch.from_dlpack` and its like. It and the tensors made of it keep that alive.
#[pyclass(module = "disagg", frozen)]
pub struct Tensor(pub rust::Tensor);

#[pymethods]
impl Tensor {
    /// A view of the memory at `address`, for an engine that has only pointers. `strides` count elements, and by
    /// default leave no gaps.
    ///
    /// The memory must stay valid and writable for as long as `owner` lives, which is kept until nothing can reach it.
    #[staticmethod]
    #[pyo3(signature = (address, shape, dtype, *, owner, strides=None, device=None))]
    fn from_address(
        address: usize,
        shape: List<u64, MAX_DIMENSIONS>,
        #[pyo3(from_py_with = arguments::dtype)] dtype: DType,
        owner: Bound<'_, PyAny>,
        strides: Option<List<u64, MAX_DIMENSIONS>>,
        device: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        if owner.is_none() {
            return Err(invalid("`owner` must be the object that keeps the memory alive"));
        }
        let List(shape) = shape;
        let dense = |axis: usize| shape[axis + 1..].iter().copied().fold(1, u64::saturating_mul);
        let strides = strides.map_or_else(|| (0..shape.len()).map(dense).collect(), |List(strides)| strides);
        if strides.len() != shape.len() {
            return Err(invalid(format_args!(
                "{} strides were given for {} dimensions",
                strides.len(),
                shape.len()
            )));
        }
        let dimensions = Vec::from_iter(shape.into_iter().zip(strides));
        let bytes = extent(&dimensions, dtype.bits().div_ceil(8).into())?;
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller vouches for the memory, as with ctypes. On a GPU the driver checks it too.
        let memory = unsafe { Region::from_raw(convert::device(device)?, start, bytes, Owner::new(owner))? };
        Ok(Self(rust::Tensor::new(memory, dtype, dimensions)))
    }

    /// The length of each dimension.
    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.0.dimensions.iter().map(|&(len, _)| len).collect()
    }

    /// The distance between neighbours in each dimension, in elements.
    #[getter]
    fn strides(&self) -> Vec<u64> {
        self.0.dimensions.iter().map(|&(_, stride)| stride).collect()
    }

    /// Its element type.
    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype.to_string()
    }

    /// "cpu", or "cuda:0" and so on.
    #[getter]
    fn device(&self) -> String {
        convert::device_name(self.0.memory.device())
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["shape", "dtype", "device"])
    }

    /// The cache has no stream of its own, so there is nothing for `stream` to wait for.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        #[allow(unused_variables)] stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let device = self.__dlpack_device__();
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != device) {
            return Err(PyBufferError::new_err("a cache's memory is lent where it is, and never copied"));
        }
        let rust::Tensor { memory, dtype, element_bytes, dimensions, .. } = &self.0;
        let (shape, strides): (Vec<_>, Vec<_>) =
            dimensions.iter().map(|&(len, stride)| (len as i64, stride as i64)).unzip();
        let tensor = DlTensor {
            data: memory.as_ptr(),
            device: device.into(),
            ndim: shape.len() as i32,
            code: DTYPES.iter().find(|(known, _)| known == dtype).unwrap_or(&DTYPES[0]).1,
            bits: 8 * *element_bytes as u8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        let kept = Kept { _shape: shape, _strides: strides, _memory: memory.clone() };
        let context = null_mut();
        if max_version.is_some_and(|(major, _)| major >= VERSION[0]) {
            let deleter = Exported::<Versioned>::delete;
            Exported { head: Versioned { version: VERSION, context, deleter, flags: 0, tensor }, kept }
                .wrap(py)
        } else {
            Exported { head: Unversioned { tensor, context, deleter: Exported::<Unversioned>::delete }, kept }
                .wrap(py)
        }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        if let Device::Cuda(ordinal) = self.0.memory.device() { (CUDA, ordinal as i32) } else { (CPU, 0) }
    }
}

/// One of DLPack's two forms of a managed tensor, with the name that its capsule has.
trait Head {
    const NAME: &CStr;
}

impl Head for Unversioned {
    const NAME: &CStr = UNVERSIONED;
}

impl Head for Versioned {
    const NAME: &CStr = VERSIONED;
}

/// What the pointers of an exported tensor lead to.
struct Kept {
    _shape: Vec<i64>,
    _strides: Vec<i64>,
    _memory: Region,
}

/// A tensor that is exported, followed by what its pointers lead to.
#[repr(C)]
struct Exported<H> {
    head: H,
    kept: Kept,
}

impl<H: Head> Exported<H> {
    fn wrap(self, py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
        let exported = NonNull::from(Box::leak(Box::new(self))).cast();
        // SAFETY: the export lives until its consumer, or else the capsule's destructor, deletes it.
        unsafe {
            PyCapsule::new_with_pointer_and_destructor(py, exported, H::NAME, Some(Self::delete_unconsumed))
        }
    }

    unsafe extern "C" fn delete(exported: *mut c_void) {
        // SAFETY: DLPack calls this once, with the head, which starts the box that `wrap` leaked.
        drop(unsafe { Box::from_raw(exported.cast::<Self>()) });
    }

    unsafe extern "C" fn delete_unconsumed(capsule: *mut pyo3::ffi::PyObject) {
        // SAFETY: Python calls this with a live capsule. A consumer would have renamed it.
        unsafe {
            if pyo3::ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) != 0 {
                Self::delete(pyo3::ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()));
            }
        }
    }
}
