//! Errors and plain values, between Rust and Python.

use std::ops::Range;

use disagg_transceiver::{Device, Error, ErrorKind};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyRange, PyRangeMethods, PySet};
use serde::Serialize;

pub type Result<T> = std::result::Result<T, Raised>;

/// An exception, which `?` also makes of the transceiver's errors.
pub enum Raised {
    Ours(Error),
    Pythons(PyErr),
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self::Pythons(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        match raised {
            Raised::Ours(error) => Python::attach(|py| match exception(py, &error) {
                Ok(exception) => Self::from_value(exception),
                Err(failure) => failure,
            }),
            Raised::Pythons(error) => error,
        }
    }
}

pub fn invalid(message: impl std::fmt::Display) -> Raised {
    Error::new(ErrorKind::Invalid, message).into()
}

pub fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    py.import("disagg._errors")?.call_method1("_of_kind", (error.kind().to_string(), error.to_string()))
}

/// A `disagg.Error` as ours, and any other exception as one of the kind `otherwise`.
pub fn error_of(exception: &Bound<'_, PyAny>, otherwise: ErrorKind) -> Error {
    let name = exception.getattr("kind").and_then(|kind| kind.extract::<String>());
    let kind = name.ok().and_then(|name| serde_json::from_value(name.into()).ok());
    Error::new(kind.unwrap_or(otherwise), exception)
}

#[pyfunction(name = "_remedy")]
pub fn remedy(error: &Bound<'_, PyAny>) -> String {
    name(error_of(error, ErrorKind::Other).remedy())
}

/// What `value` is in JSON: a dict for a struct, a string for a plain variant.
pub fn plain<'py>(py: Python<'py>, value: &impl Serialize) -> Result<Bound<'py, PyAny>> {
    Ok(py.import("json")?.call_method1("loads", (serde_json::to_string(value).map_err(invalid)?,))?)
}

/// The serialised name of a plain variant.
pub fn name(variant: impl Serialize) -> String {
    serde_json::to_string(&variant).unwrap_or_default().replace('"', "")
}

pub fn to_range(py: Python<'_>, range: Range<u32>) -> PyResult<Bound<'_, PyRange>> {
    PyRange::new(py, range.start as isize, range.end as isize)
}

pub fn from_range(range: &Bound<'_, PyRange>) -> Result<Range<u32>> {
    match (u32::try_from(range.start()?), u32::try_from(range.stop()?), range.step()?) {
        (Ok(start), Ok(stop), 1) => Ok(start..stop),
        _ => Err(invalid(format_args!("{range} must count in steps of 1, from 0 or more to below 2^32"))),
    }
}

/// The items of any iterable, of which there may be `MAX`.
///
/// PyO3's own `Vec` first makes room for as many as the object claims to have, which aborts on a huge range.
pub struct List<T, const MAX: usize = { 1 << 20 }>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>, const MAX: usize> FromPyObject<'_, 'py> for List<T, MAX> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(ordered_items(&object, MAX)?))
    }
}

/// [`items`] whose order matters. A mapping would give its keys, and a set any order.
pub fn ordered_items<'py, T: FromPyObjectOwned<'py>>(
    iterable: &Bound<'py, PyAny>,
    most: usize,
) -> Result<Vec<T>> {
    let is_set = iterable.is_instance_of::<PySet>() || iterable.is_instance_of::<PyFrozenSet>();
    if is_set || iterable.is_instance_of::<PyDict>() {
        return Err(PyTypeError::new_err("expected a sequence, not a set or a dict").into());
    }
    items(iterable, most)
}

pub fn items<'py, T: FromPyObjectOwned<'py>>(iterable: &Bound<'py, PyAny>, most: usize) -> Result<Vec<T>> {
    let too_many = || invalid(format_args!("too many items: there is room for at most {most}"));
    let claimed = iterable.len().unwrap_or(0);
    if claimed > most {
        return Err(too_many());
    }
    let mut items = Vec::with_capacity(claimed);
    for item in iterable.try_iter()? {
        if items.len() == most {
            return Err(too_many());
        }
        items.push(item?.extract().map_err(Into::<PyErr>::into)?);
    }
    Ok(items)
}

/// Calls one of the functions that know other libraries' devices, streams and events.
pub fn foreign<'py>(function: &str, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    object.py().import("disagg._foreign")?.call_method1(function, (object,))
}

pub fn device(device: Option<&Bound<'_, PyAny>>) -> PyResult<Device> {
    let Some(device) = device else { return Ok(Device::Host) };
    Ok(foreign("gpu_of", device)?.extract::<Option<u32>>()?.map_or(Device::Host, Device::Cuda))
}

pub fn device_name(device: Device) -> String {
    if let Device::Cuda(ordinal) = device { format!("cuda:{ordinal}") } else { "cpu".into() }
}
