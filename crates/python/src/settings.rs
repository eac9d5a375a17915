//! A transceiver's settings.

use std::path::PathBuf;

use disagg_transceiver as rust;
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::arguments::seconds_of_timedelta;
use crate::convert::{Result, plain};

/// The defaults, then a TOML `file`, then `keys`, which are that file's: `Settings(transports=["tcp"], lease_ms="5s")`.
///
/// Each key is also an attribute. The `DISAGG_*` variables are applied last, when a transceiver starts.
#[pyclass(module = "disagg", frozen, eq, from_py_object)]
#[derive(Clone, Default, PartialEq)]
pub struct Settings(pub rust::Settings);

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (file=None, /, **keys))]
    fn new(file: Option<PathBuf>, keys: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        let mut settings = file.map(rust::Settings::from_file).transpose()?.unwrap_or_default();
        for (key, value) in keys.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
            settings = settings.with(&key.to_string(), &as_text(&value)?)?;
        }
        Ok(Self(settings))
    }

    /// Whether these settings or the `DISAGG_*` variables give a cluster secret.
    #[getter]
    fn has_secret(&self) -> Result<bool> {
        Ok(self.with_environment()?.0.has_secret())
    }

    /// Raises what a start would raise of these settings and the `DISAGG_*` variables.
    fn check(&self) -> Result<()> {
        Ok(self.with_environment()?.0.check()?)
    }

    /// A copy with the `DISAGG_*` variables applied now, instead of at the start.
    fn with_environment(&self) -> Result<Self> {
        Ok(Self(self.0.clone().with_environment()?))
    }

    /// Every key, with its value as a file would have it. None leaves the choice to the library. Secrets are hidden.
    fn to_dict<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        Ok(plain(py, &self.0)?.cast_into().map_err(PyErr::from)?)
    }

    fn __getattr__<'py>(&self, py: Python<'py>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        let value = self.to_dict(py)?.get_item(key)?;
        value.ok_or_else(|| PyAttributeError::new_err(format!("there is no setting '{key}'")))
    }

    fn __dir__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.get_type().dir()?.add(this.get().to_dict(this.py())?.keys())
    }

    /// Shows the keys that differ from their defaults.
    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let defaults = Self::default().to_dict(py)?;
        let mut changed = Vec::new();
        for (key, value) in self.to_dict(py)? {
            if value.ne(defaults.get_item(&key)?)? {
                changed.push(format!("{key}={}", value.repr()?));
            }
        }
        Ok(format!("disagg.Settings({})", changed.join(", ")))
    }
}

/// A value as its variable would spell it.
fn as_text(value: &Bound<'_, PyAny>) -> PyResult<String> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        let items: Vec<Bound<'_, PyAny>> = value.extract()?;
        return Ok(Vec::from_iter(items.iter().map(Bound::to_string)).join(","));
    }
    Ok(match seconds_of_timedelta(value) {
        Some(seconds) => format!("{seconds}s"),
        None => value.to_string(),
    })
}
