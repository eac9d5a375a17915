//! Rank groups: one written in Python, as the transceiver sees it, and the built-in one, as Python does.

use std::time::Duration;

use disagg_transceiver::{self as rust, ErrorKind, RankGroup};
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::arguments;
use crate::convert::{List, Result, error_of, invalid};
use crate::repr;
use crate::settings::Settings;
use crate::waiting::{blocking, interrupt_with, seconds};

pub struct PythonGroup {
    group: Py<PyAny>,
    rank: u32,
    size: u32,
}

impl PythonGroup {
    pub fn new(group: Bound<'_, PyAny>) -> PyResult<Self> {
        let rank = group.getattr("rank")?.extract()?;
        let size = group.getattr("size")?.extract()?;
        Ok(Self { group: group.unbind(), rank, size })
    }
}

impl RankGroup for PythonGroup {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn all_gather(&mut self, value: &[u8], timeout: Duration) -> rust::Result<Vec<Vec<u8>>> {
        let gather = |py: Python<'_>| {
            let arguments = (PyBytes::new(py, value), timeout.as_secs_f64());
            let values = self.group.bind(py).call_method1("all_gather", arguments);
            let values = values.and_then(|values| values.extract::<List<PyBackedBytes>>());
            match values {
                Ok(values) => Ok(values.0.iter().map(|value| value.to_vec()).collect()),
                Err(exception) if exception.is_instance_of::<PyException>(py) => {
                    Err(error_of(exception.value(py), ErrorKind::PeerLost).context("the rank group"))
                }
                // `KeyboardInterrupt` and `SystemExit` must stay what they are.
                Err(exception) => Err(interrupt_with(exception)),
            }
        };
        Python::try_attach(gather)
            .unwrap_or_else(|| Err(rust::Error::new(ErrorKind::Shutdown, "Python is exiting")))
    }
}

/// A `RankGroup` over TCP. All `size` ranks meet at `address`, a "host:port" where rank 0 listens.
///
/// It obeys the group timeout and the cluster secret of `settings`, and of the `DISAGG_*` variables.
#[pyclass(module = "disagg", frozen)]
pub struct TcpGroup {
    group: Mutex<rust::TcpGroup>,
    /// This rank's number.
    #[pyo3(get)]
    rank: u32,
    /// How many ranks there are.
    #[pyo3(get)]
    size: u32,
}

#[pymethods]
impl TcpGroup {
    #[new]
    #[pyo3(signature = (address, rank, size, settings=None))]
    fn new(py: Python<'_>, address: &str, rank: u32, size: u32, settings: Option<Settings>) -> Result<Self> {
        let settings = settings.unwrap_or_default().0;
        let group = blocking(py, None, || rust::TcpGroup::join(address, rank, size, &settings))?;
        Ok(Self { group: group.into(), rank, size })
    }

    /// Gives every rank each rank's `value`, in order, within `timeout` seconds.
    fn all_gather(
        &self,
        py: Python<'_>,
        value: &[u8],
        #[pyo3(from_py_with = arguments::seconds)] timeout: f64,
    ) -> Result<Vec<Vec<u8>>> {
        let mut group = self.group.try_lock().ok_or_else(|| invalid("the group is in another collective"))?;
        let group = &mut *group;
        let timeout = seconds(timeout)?;
        blocking(py, None, || group.all_gather(value, timeout))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["rank", "size"])
    }
}
