//! One rank's transceiver, its settings, and its end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use disagg_transceiver::{self as rust, Census};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::cache::{KvCache, Pages};
use crate::convert::{List, Result, plain};
use crate::group::PythonGroup;
use crate::request::{Grant, MAX_PROMPT_TOKENS, OrPages, RequestParams};
use crate::session::{RxSession, TxSession};
use crate::settings::Settings;
use crate::unforked::Unforked;
use crate::waiting::{Pending, blocking};

/// Every transceiver of this process, so that they can be stopped when Python exits.
static ALL: Mutex<Vec<Weak<Running>>> = Mutex::new(Vec::new());

/// A transceiver that stops without holding the GIL.
pub struct Running {
    transceiver: Unforked<Arc<rust::Transceiver>>,
    /// Whether a shutdown has begun. A signal handler may call `shutdown` again while the first call waits.
    is_stopping: AtomicBool,
}

impl Running {
    pub fn get(&self) -> rust::Result<&Arc<rust::Transceiver>> {
        self.transceiver.get()
    }

    pub fn shut_down(&self, py: Python<'_>) -> Result<Census> {
        let transceiver = self.get()?;
        if self.is_stopping.swap(true, Ordering::Relaxed) {
            return Ok(transceiver.census());
        }
        blocking(py, None, || Ok(transceiver.shutdown()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(transceiver) = self.transceiver.take() {
            Python::try_attach(|py| py.detach(|| drop(transceiver)));
        }
    }
}

/// Stops every transceiver, so that peers hear of this process's end, and threads that wait are woken.
#[pyfunction(name = "_shut_all_down")]
pub fn shut_all_down(py: Python<'_>) -> Result<()> {
    let all = Vec::from_iter(ALL.lock().iter().filter_map(Weak::upgrade));
    for running in &all {
        // A forked child must leave its parent's transceivers alone.
        if running.get().is_ok() {
            running.shut_down(py)?;
        }
    }
    Ok(())
}

/// Sends and receives requests for one rank of `group`, all of whose ranks must start together.
///
/// It owns its threads, so transfers go on whether or not Python calls in. It stops at `shutdown`, at the end of a
/// `with` block, when it and its sessions are gone, or when Python exits.
#[pyclass(module = "disagg", frozen)]
pub struct Transceiver(pub Arc<Running>);

#[pymethods]
impl Transceiver {
    #[new]
    #[pyo3(signature = (cache, group=None, settings=None))]
    fn new(
        py: Python<'_>,
        cache: &KvCache,
        group: Option<Bound<'_, PyAny>>,
        settings: Option<Settings>,
    ) -> Result<Self> {
        let mut builder = rust::Transceiver::builder(&cache.0).settings(settings.unwrap_or_default().0);
        if let Some(group) = group {
            builder = builder.group(PythonGroup::new(group)?);
        }
        let transceiver = Unforked::new(blocking(py, None, || builder.start_blocking())?.into());
        let running = Arc::new(Running { transceiver, is_stopping: false.into() });
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&running));
        Ok(Self(running))
    }

    /// Parameters that name this instance as the context side, and no request yet.
    fn params(&self) -> Result<RequestParams> {
        Ok(RequestParams(self.0.get()?.params()))
    }

    /// Opens a request on the context side. Nothing moves until a slice is sent and the other side grants pages.
    fn send(&self, py: Python<'_>, params: &RequestParams, pages: &Pages) -> Result<Py<TxSession>> {
        TxSession::wrap(py, self.0.get()?.send(&params.0, &pages.0)?, &self.0)
    }

    /// `send`, keeping the pages on offer after a success too, since another rank's failure may bring a retry.
    /// Cancel the session once all ranks have `delivered`.
    fn send_and_keep(&self, py: Python<'_>, params: &RequestParams, pages: &Pages) -> Result<Py<TxSession>> {
        TxSession::wrap(py, self.0.get()?.send_and_keep(&params.0, &pages.0)?, &self.0)
    }

    /// `send`, for the cache of exactly these `tokens`, of which the receiver may take any prefix. It names the tokens
    /// that it wants by `with_prompt`.
    fn send_history(
        &self,
        py: Python<'_>,
        params: &RequestParams,
        pages: &Pages,
        tokens: List<u32, MAX_PROMPT_TOKENS>,
    ) -> Result<Py<TxSession>> {
        TxSession::wrap(py, self.0.get()?.send_history(&params.0, &pages.0, &tokens.0)?, &self.0)
    }

    /// How many of the first tokens of `prompt` can be had from the history that `params` offer; 0 if they offer none.
    fn reusable_tokens(&self, params: &RequestParams, prompt: List<u32, MAX_PROMPT_TOKENS>) -> Result<u32> {
        Ok(self.0.get()?.reusable_tokens(&params.0, &prompt.0))
    }

    /// Claims a request and grants it pages in one step. If it raises, the pages were offered to nobody.
    fn receive(
        &self,
        py: Python<'_>,
        params: &RequestParams,
        grant: OrPages<Grant>,
    ) -> Result<Py<RxSession>> {
        RxSession::wrap(py, self.0.get()?.receive(&params.0, grant)?, &self.0)
    }

    /// Claims a request without pages, which keeps its lease alive for as long as it queues here.
    fn claim(&self, py: Python<'_>, params: &RequestParams) -> Result<Py<RxSession>> {
        RxSession::wrap(py, self.0.get()?.claim(&params.0)?, &self.0)
    }

    /// Tells the context side that this instance will not receive a request, so that it frees the pages now.
    fn decline(&self, params: &RequestParams) -> Result<()> {
        Ok(self.0.get()?.decline(&params.0)?)
    }

    /// Starts connecting to the ranks that `params` name, so that the first request does not wait for that.
    fn connect(&self, params: &RequestParams) -> Result<Pending> {
        Ok(Pending::new(self.0.get()?.connect(&params.0)))
    }

    /// Closes the connections to the rank at `endpoint`, and after a second takes its pages back **without proof**:
    /// you vouch that it is gone. Returns whether there was anything to evict.
    fn evict(&self, py: Python<'_>, endpoint: &str) -> Result<bool> {
        let transceiver = self.0.get()?;
        Ok(py.detach(|| transceiver.evict(endpoint)))
    }

    /// Refuses new requests from now on, and gives the moment when none is left. Wait for that with a timeout.
    fn drain(&self) -> Result<Pending> {
        self.0.get()?.drain();
        let running = self.0.clone();
        Ok(Pending::new(async move {
            running.get()?.drained().await;
            Ok(())
        }))
    }

    /// How many sessions are open, and how many pages are pinned or in quarantine.
    fn census(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        Ok(plain(py, &self.0.get()?.census())?.unbind())
    }

    /// The settings in force, with the `DISAGG_*` variables applied.
    #[getter]
    fn settings(&self) -> Result<Settings> {
        Ok(Settings(self.0.get()?.settings().clone()))
    }

    /// The names of the transports that this rank's links may use.
    fn transports(&self) -> Result<Vec<String>> {
        Ok(self.0.get()?.transports())
    }

    /// The census, the peers and their links, and what each request waits for. It is fit for JSON.
    fn snapshot(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        Ok(plain(py, &self.0.get()?.snapshot())?.unbind())
    }

    /// Raises `disagg.TimeoutError` if a request has made no progress for `stuck_after_ms`.
    fn health(&self) -> Result<()> {
        Ok(self.0.get()?.health()?)
    }

    /// Fails what is open, waits up to `shutdown_timeout_ms` for peers to let go, and gives the census of what is
    /// left. Pages still in quarantine are leaked with their tensors. Calling it again does no harm.
    pub fn shutdown(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        Ok(plain(py, &self.0.shut_down(py)?)?.unbind())
    }

    fn __repr__(&self) -> String {
        match self.0.get().ok().and_then(|transceiver| transceiver.params().ctx_info_endpoint) {
            Some(endpoint) => format!("<disagg.Transceiver of the instance at {endpoint}>"),
            None => "<disagg.Transceiver of the parent process>".into(),
        }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.0.shut_down(py)?;
        Ok(())
    }
}
