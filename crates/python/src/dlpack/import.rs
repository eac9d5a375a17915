//! Takes another library's tensor as memory for a cache.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use disagg_transceiver::{self as rust, Device, Region};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::{
    COPIED, CPU, CUDA, DTYPES, DlTensor, MAX_DIMENSIONS, NO_STREAM, PINNED, READ_ONLY, UNVERSIONED, VERSION,
    VERSIONED, Versioned,
};
use crate::convert::{Result, invalid};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

/// The memory of `object`. Its capsule is kept unconsumed, so that the producer's deleter runs under the GIL.
pub fn import(object: &Bound<'_, PyAny>) -> Result<rust::Tensor> {
    import_for(object, Access::Write).map(|(tensor, _)| tensor)
}

/// The same, with DLPack's code for the elements' type.
pub(super) fn import_for(object: &Bound<'_, PyAny>, access: Access) -> Result<(rust::Tensor, u8)> {
    let capsule = capsule_of(object)?;
    let tensor = read(&capsule, access)?;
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
    let bytes = extent(&dimensions, bits / 8)?;
    let address = tensor.data.wrapping_add(tensor.byte_offset as usize);
    // SAFETY: the producer keeps its allocation, which holds the first element and the last, while the capsule lives.
    let memory = unsafe { Region::from_raw(device, address, bytes, Owner::new(capsule.into_any()))? };
    let typed =
        match DTYPES.iter().find(|(dtype, code)| (*code, u64::from(dtype.bits())) == (tensor.code, bits)) {
            Some((dtype, _)) => rust::Tensor::new(memory, *dtype, dimensions),
            None => rust::Tensor::untyped(memory, bits / 8, dimensions),
        };
    Ok((typed, tensor.code))
}

/// The bytes from a tensor's first element to the end of its last.
pub(super) fn extent(dimensions: &[(u64, u64)], element_bytes: u64) -> Result<u64> {
    let span =
        |sum: u64, &(len, stride): &(u64, u64)| sum.checked_add(stride.checked_mul(len.checked_sub(1)?)?);
    let bytes = dimensions.iter().try_fold(1, span).and_then(|elements| elements.checked_mul(element_bytes));
    bytes.ok_or_else(|| invalid("the tensor is empty, or its size overflows"))
}

/// Keeps the producer's memory alive. Any thread may drop it, but without the GIL PyO3 only queues the object's release
/// for the next call into this module, which may never come. So dropping it also asks Python to make such a call.
pub(super) struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub fn new(object: Bound<'_, PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Drop for Owner {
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
    let py = object.py();
    let Ok(device) = object.getattr("__dlpack_device__") else {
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

fn read(capsule: &Bound<'_, PyCapsule>, access: Access) -> Result<DlTensor> {
    if !capsule.is_valid_checked(Some(VERSIONED)) {
        // SAFETY: a capsule of this name starts with a tensor.
        return Ok(unsafe { capsule.pointer_checked(Some(UNVERSIONED))?.cast::<DlTensor>().read() });
    }
    let managed = capsule.pointer_checked(Some(VERSIONED))?.cast::<Versioned>().as_ptr();
    // SAFETY: every version starts with its number, and the rest is read only where that is ours.
    unsafe {
        match (*managed).version {
            [1, _] if access == Access::Read || (*managed).flags & (READ_ONLY | COPIED) == 0 => {
                Ok((*managed).tensor)
            }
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
        // SAFETY: the caller's promise.
        let len = unsafe { tensor.shape.add(axis).read() };
        // No strides mean a packed tensor.
        let stride = if tensor.strides.is_null() {
            packed
        } else {
            // SAFETY: the caller's promise.
            unsafe { tensor.strides.add(axis).read() }
        };
        // The stride of a dimension of one means nothing, and libraries put anything there.
        let stride = if len == 1 { packed } else { stride };
        dimensions[axis] = (u64::try_from(len).ok().filter(|len| *len > 0)?, stride.try_into().ok()?);
        packed = packed.saturating_mul(len);
    }
    Some(dimensions)
}
