//! Waiting without the GIL: on the caller's thread, which answers signals meanwhile, or in an asyncio loop.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use disagg_transceiver::{self as rust, Error, ErrorKind};
use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};
use rustix::event::{EventfdFlags, eventfd};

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
    let timeout = timeout.map_or(Ok(Duration::MAX), seconds)?;
    let ask = move || {
        Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(())).map_err(interrupt_with)?;
        // Not a `disagg.Error`, which would say that the request has ended.
        let late = || interrupt_with(PyTimeoutError::new_err(format!("still waiting after {timeout:?}")));
        if start.elapsed() < timeout { Ok(()) } else { Err(late()) }
    };
    let result = py.detach(|| rust::interruptible(SIGNAL_INTERVAL.min(timeout), ask, call));
    RAISED.take().map_or(Ok(()), Err)?;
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
pub struct Pending(Unforked<Shared<BoxFuture<'static, rust::Result<Option<rust::Received>>>>>);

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
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Option<Received>> {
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

    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, item)
    }
}

/// Tells an event loop, through one descriptor, which of its waits have news.
#[pyclass(module = "disagg", name = "_Doorbell", frozen)]
pub struct Doorbell {
    bell: Unforked<Arc<Bell>>,
    /// A future wakes its waker only for as long as it lives.
    watched: Mutex<std::collections::HashMap<u64, Pending>>,
}

struct Bell {
    file: OwnedFd,
    rung: Mutex<Vec<u64>>,
}

struct Ringer(Arc<Bell>, u64);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.0.rung.lock().push(self.1);
        let _ = rustix::io::write(&self.0.file, &1_u64.to_ne_bytes());
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let file = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = Arc::new(Bell { file, rung: Mutex::default() });
        Ok(Self { bell: Unforked::new(bell), watched: Mutex::default() })
    }

    fn fileno(&self) -> Result<i32> {
        Ok(self.bell.get()?.file.as_raw_fd())
    }

    /// Whether `pending` has happened. If not, the bell rings with `key` when it may have.
    fn watch(&self, pending: &Pending, key: u64) -> Result<bool> {
        let mut future = pending.0.get()?.clone();
        let waker = Waker::from(Arc::new(Ringer(self.bell.get()?.clone(), key)));
        let has_happened = future.poll_unpin(&mut Context::from_waker(&waker)).is_ready();
        let _earlier = self.watched.lock().insert(key, Pending(Unforked::new(future)));
        Ok(has_happened)
    }

    fn forget(&self, key: u64) {
        let _watched = self.watched.lock().remove(&key);
    }

    /// The keys that it has rung with since the last call.
    fn answer(&self) -> Result<Vec<u64>> {
        let bell = self.bell.get()?;
        let _ = rustix::io::read(&bell.file, &mut [0; 8]);
        Ok(std::mem::take(&mut bell.rung.lock()))
    }
}
