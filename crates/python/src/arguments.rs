//! Arguments that may be written as in a settings file or a flag: "128K", "30s", "bfloat16".

use disagg_transceiver::DType;
use disagg_transceiver::quantity::{self, TimeUnit};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::convert::Raised;

/// A name, or a dtype of PyTorch's or NumPy's, which prints as its name.
pub fn dtype(argument: &Bound<'_, PyAny>) -> PyResult<DType> {
    Ok(argument.str()?.to_cow()?.parse().map_err(Raised::from)?)
}

pub fn count(argument: &Bound<'_, PyAny>) -> PyResult<u32> {
    match argument.cast::<PyString>() {
        Ok(text) => Ok(quantity::count(&text.to_cow()?).map_err(Raised::from)?),
        Err(_) => argument.extract(),
    }
}

pub fn optional_count(argument: &Bound<'_, PyAny>) -> PyResult<Option<u32>> {
    (!argument.is_none()).then(|| count(argument)).transpose()
}

/// From a number of seconds, a text with a unit, or a `timedelta`.
pub fn seconds(argument: &Bound<'_, PyAny>) -> PyResult<f64> {
    if let Ok(text) = argument.cast::<PyString>() {
        return Ok(quantity::time(&text.to_cow()?, TimeUnit::Seconds).map_err(Raised::from)?.as_secs_f64());
    }
    argument.extract().or_else(|not_a_number| seconds_of_timedelta(argument).ok_or(not_a_number))
}

pub fn timeout(argument: &Bound<'_, PyAny>) -> PyResult<Option<f64>> {
    (!argument.is_none()).then(|| seconds(argument)).transpose()
}

pub fn seconds_of_timedelta(argument: &Bound<'_, PyAny>) -> Option<f64> {
    argument.call_method0("total_seconds").and_then(|seconds| seconds.extract()).ok()
}
