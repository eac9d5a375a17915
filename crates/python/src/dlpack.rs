//! Tensors in and out through DLPack 1, and the unversioned form before it. Neither way copies.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use disagg_transceiver::{self as rust, DType, Device, Region};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::convert::{Result, invalid};

const UNVERSIONED: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
/// As a stream, it asks the producer not to synchronise.
const NO_STREAM: i32 = -1;
const MAX_DIMENSIONS: usize = 64;
/// Each with DLPack's type code.
const DTYPES: [(DType, u8); 6] = [
    (DType::Byte, 1),
    (DType::Fp16, 2),
    (DType::Fp32, 2),
    (DType::Bf16, 4),
    (DType::Fp8, 10),
    (DType::Fp8E5m2, 12),
];

#[repr(C)]
#[derive(Clone, Copy)]
struct DlTensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut c_void),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut c_void),
    flags: u64,
    tensor: DlTensor,
}

/// The memory of `object`. Its capsule is kept unconsumed, so that the producer's deleter runs under the GIL.
pub fn import(object: &Bound<'_, PyAny>) -> Result<rust::Tensor> {
    let capsule = capsule_of(object)?;
    let tensor = read(&capsule)?;
    let device = match tensor.device {
        [CPU | PINNED, _] => Device::Host,
        [CUDA, ordinal] if ordinal >= 0 => Device::Cuda(ordinal as u32),
        [kind, _] => {
            return Err(invalid(format_args!("DLPack's device type {kind} is neither the host nor CUDA")));
        }
    };
    let bits = u64::from(tensor.bits) * u64::from(tensor.lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(invalid(format_args!("the tensor's elements have {bits} bits; view it as bytes")));
    }
    // SAFETY: the capsule is alive, and DLPack's contract is that its arrays have `ndim` entries.
    let dimensions =
        unsafe { dimensions(&tensor) }.ok_or_else(|| invalid("the tensor is empty or runs backwards"))?;
    let last = dimensions
        .iter()
        .try_fold(0, |sum: u64, &(len, stride)| sum.checked_add(stride.checked_mul(len - 1)?));
    let bytes = last.and_then(|last| last.checked_add(1)?.checked_mul(bits / 8));
    let bytes = bytes.ok_or_else(|| invalid("the tensor's size overflows"))?;
    let address = tensor.data.wrapping_add(tensor.byte_offset as usize);
    // SAFETY: the producer keeps its allocation, which holds the first element and the last, while the capsule lives.
    let memory = unsafe { Region::from_raw(device, address, bytes, Capsule(Some(capsule.unbind())))? };
    Ok(match DTYPES.iter().find(|(dtype, code)| (*code, u64::from(dtype.bits())) == (tensor.code, bits)) {
        Some((dtype, _)) => rust::Tensor::new(memory, *dtype, dimensions),
        None => rust::Tensor::untyped(memory, bits / 8, dimensions),
    })
}

/// Any thread may drop it. PyO3 then lets go of the object at the next call into this module, which may never come.
struct Capsule(Option<Py<PyCapsule>>);

impl Drop for Capsule {
    fn drop(&mut self) {
        extern "C" fn let_go(_: *mut c_void) -> c_int {
            Python::try_attach(|_| ());
            0
        }
        drop(self.0.take());
        // SAFETY: both calls may be made without the GIL. If Python's queue is full, one call in it serves us all.
        unsafe {
            if pyo3::ffi::Py_IsInitialized() != 0 {
                pyo3::ffi::Py_AddPendingCall(Some(let_go), null_mut());
            }
        }
    }
}

fn capsule_of<'py>(object: &Bound<'py, PyAny>) -> Result<Bound<'py, PyCapsule>> {
    let (py, Ok(device)) = (object.py(), object.getattr("__dlpack_device__")) else {
        return Err(
            PyTypeError::new_err(format!("a {} is no DLPack tensor", object.get_type().name()?)).into()
        );
    };
    let (kind, _): (i32, Py<PyAny>) = device.call0()?.extract()?;
    let options = PyDict::new(py);
    options.set_item("stream", (kind == CUDA).then_some(NO_STREAM))?;
    let newer = options.copy()?;
    newer.set_item("max_version", (VERSION[0], VERSION[1]))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&newer)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            object.call_method("__dlpack__", (), Some(&options))
        }
        result => result,
    };
    Ok(capsule?.cast_into().map_err(PyErr::from)?)
}

fn read(capsule: &Bound<'_, PyCapsule>) -> Result<DlTensor> {
    if !capsule.is_valid_checked(Some(VERSIONED)) {
        // SAFETY: a capsule of this name starts with a tensor.
        return Ok(unsafe { capsule.pointer_checked(Some(UNVERSIONED))?.cast::<DlTensor>().read() });
    }
    let managed = capsule.pointer_checked(Some(VERSIONED))?.cast::<Versioned>().as_ptr();
    // SAFETY: every version starts with its number, and the rest is read only where that is ours.
    unsafe {
        match (*managed).version {
            [1, _] if (*managed).flags & (READ_ONLY | COPIED) == 0 => Ok((*managed).tensor),
            [1, _] => Err(invalid("the tensor is read-only, or can be had only as a copy")),
            [major, _] => Err(invalid(format_args!("the tensor is of DLPack {major}, not 1"))),
        }
    }
}

/// # Safety
/// The tensor's arrays must be alive.
unsafe fn dimensions(tensor: &DlTensor) -> Option<Vec<(u64, u64)>> {
    let count = usize::try_from(tensor.ndim).ok().filter(|count| *count <= MAX_DIMENSIONS)?;
    let mut dimensions = vec![(0, 0); count];
    let mut packed = 1_i64;
    for axis in (0..count).rev() {
        // SAFETY: the caller's promise. No strides mean a packed tensor.
        let (len, stride) = unsafe {
            (
                tensor.shape.add(axis).read(),
                if tensor.strides.is_null() { packed } else { tensor.strides.add(axis).read() },
            )
        };
        // The stride of a dimension of one means nothing, and libraries put anything there.
        let stride = if len == 1 { packed } else { stride };
        dimensions[axis] = (u64::try_from(len).ok().filter(|len| *len > 0)?, stride.try_into().ok()?);
        packed = packed.saturating_mul(len);
    }
    Some(dimensions)
}

/// Some of a cache's memory, for `torch.from_dlpack` and its like. It and the tensors made of it keep that alive.
#[pyclass(module = "disagg", frozen)]
pub struct Tensor(pub rust::Tensor);

#[pymethods]
impl Tensor {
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
        let kept = ([shape, strides], memory.clone());
        let context = null_mut();
        if max_version.is_some_and(|(major, _)| major >= VERSION[0]) {
            let deleter = Loan::<Versioned>::delete;
            Loan { head: Versioned { version: VERSION, context, deleter, flags: 0, tensor }, kept }.wrap(py)
        } else {
            Loan { head: Unversioned { tensor, context, deleter: Loan::<Unversioned>::delete }, kept }
                .wrap(py)
        }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        if let Device::Cuda(ordinal) = self.0.memory.device() { (CUDA, ordinal as i32) } else { (CPU, 0) }
    }
}

trait Head {
    const NAME: &CStr;
}

impl Head for Unversioned {
    const NAME: &CStr = UNVERSIONED;
}

impl Head for Versioned {
    const NAME: &CStr = VERSIONED;
}

/// A tensor that is lent, followed by what its pointers lead to.
#[repr(C)]
struct Loan<H> {
    head: H,
    kept: ([Vec<i64>; 2], Region),
}

impl<H: Head> Loan<H> {
    fn wrap(self, py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
        let loan = NonNull::from(Box::leak(Box::new(self))).cast();
        // SAFETY: the loan lives until its consumer, or else the capsule's destructor, deletes it.
        unsafe {
            PyCapsule::new_with_pointer_and_destructor(py, loan, H::NAME, Some(Self::delete_unconsumed))
        }
    }

    unsafe extern "C" fn delete(loan: *mut c_void) {
        // SAFETY: DLPack calls this once, with the head, which starts the box that `wrap` leaked.
        drop(unsafe { Box::from_raw(loan.cast::<Self>()) });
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
