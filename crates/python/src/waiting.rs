//! Waiting without the GIL on the caller's thread, which answers signals meanwhile. An asyncio loop waits through a
//! [`Doorbell`](crate::doorbell::Doorbell) instead.

use std::cell::Cell;
use std::time::{Duration, Instant};

use disagg_transceiver::{self as rust, Error, ErrorKind};
use futures_util::future::{BoxFuture, FutureExt, Shared};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};

use crate::arguments;
use crate::convert::{Result, invalid};
use crate::session::Received;
use crate::unforked::Unforked;

/// Seldom enough that taking the GIL costs other threads nothing.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local!(static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) });

/// Keeps an exception for [`blocking`] to raise, and gives the error that ends the Rust call meanwhile.
pub fn interrupt_with(exception: PyErr) -> Error {
    RAISED.set(Some(exception));
    Error::new(ErrorKind::Cancelled, "the call was interrupted")
}

/// Runs `call` without the GIL, until it ends, a signal handler raises, or `timeout` seconds have passed.
pub fn blocking<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    call: impl FnOnce() -> rust::Result<T> + Send,
) -> Result<T> {
    let start = Instant::now();
    let timeout = match timeout {
        Some(timeout) => seconds(timeout)?,
        None => Duration::MAX,
    };
    let ask = move || {
        Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(())).map_err(interrupt_with)?;
        // Not a `disagg.Error`, which would say that the request has ended.
        let late = || interrupt_with(PyTimeoutError::new_err(format!("still waiting after {timeout:?}")));
        if start.elapsed() < timeout { Ok(()) } else { Err(late()) }
    };
    let result = py.detach(|| rust::interruptible(SIGNAL_INTERVAL.min(timeout), ask, call));
    if let Some(exception) = RAISED.take() {
        return Err(exception.into());
    }
    Ok(result?)
}

pub fn seconds(seconds: f64) -> Result<Duration> {
    if seconds.is_nan() {
        return Err(invalid("a timeout must be a number"));
    }
    Ok(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX))
}

/// Something that will happen. `wait()` for it, or `await` it, as often as you like.
///
/// Giving up on it, by a timeout, Ctrl-C or a cancelled task, does not stop it.
#[pyclass(module = "disagg", frozen)]
pub struct Pending(pub Unforked<Shared<BoxFuture<'static, rust::Result<Option<rust::Received>>>>>);

impl Pending {
    pub fn new(future: impl Future<Output = rust::Result<()>> + Send + 'static) -> Self {
        Self::giving(future.map(|result| result.map(|()| None)))
    }

    pub fn giving(
        future: impl Future<Output = rust::Result<Option<rust::Received>>> + Send + 'static,
    ) -> Self {
        Self(Unforked::new(future.boxed().shared()))
    }

    pub fn awaited(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        Self::__await__(&Bound::new(py, self)?)
    }
}

#[pymethods]
impl Pending {
    /// Blocks for it. Raises its error, or Python's `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arguments::timeout)] timeout: Option<f64>,
    ) -> Result<Option<Received>> {
        let future = self.0.get()?;
        let received = match future.clone().now_or_never() {
            Some(done) => done?,
            None => blocking(py, timeout, || rust::wait(future.clone()))?,
        };
        Ok(received.map(Received))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("disagg._awaiting")?.call_method1("result", (this,))?.call_method0("__await__")
    }

    fn __repr__(&self) -> String {
        let state = match self.0.get().map(|future| future.clone().now_or_never()) {
            Ok(None) => "waiting".into(),
            Ok(Some(Ok(_))) => "done".into(),
            Ok(Some(Err(error))) | Err(error) => format!("failed: {error}"),
        };
        format!("<disagg.Pending {state}>")
    }

    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, item)
    }
}
