//! TensorRT-LLM's blocking calls.

use disagg_transceiver::{self as rust, RequestId};
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::convert::{List, Result, exception, invalid, name};
use crate::repr;
use crate::request::{Aux, Grant, KvSlice, OrPages, RequestParams};
use crate::transceiver::Transceiver;
use crate::unforked::Unforked;
use crate::waiting::blocking;

/// A `Transceiver` behind the calls of TensorRT-LLM's, for one thread at a time.
///
/// **Reuse a request's pages only once `has_inflight_transfer` is false.** To be told instead, wait until a status lists
/// the request under `released`, or `cancel_request` returns true. Only one of the two happens, and only once.
/// Every rank of the group must make the *collective* calls in the same order.
#[pyclass(module = "disagg", frozen)]
pub struct KvCacheTransceiver {
    inner: Unforked<Mutex<rust::KvCacheTransceiver>>,
    /// The transceiver inside.
    #[pyo3(get)]
    transceiver: Py<Transceiver>,
}

impl KvCacheTransceiver {
    /// Fails instead of waiting, since the holder may be the very call that a signal handler has interrupted.
    fn lock(&self) -> Result<MutexGuard<'_, rust::KvCacheTransceiver>> {
        self.inner
            .get()?
            .try_lock()
            .ok_or_else(|| invalid("another call to this KvCacheTransceiver is under way"))
    }

    /// Runs `call` without the GIL. Even a call that merely locks the rank group needs this, since the thread that
    /// holds that lock may need the GIL before it can release it.
    fn block<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut rust::KvCacheTransceiver) -> rust::Result<T> + Send,
    ) -> Result<T> {
        let inner = &mut *self.lock()?;
        blocking(py, None, || call(inner))
    }
}

#[pymethods]
impl KvCacheTransceiver {
    #[new]
    fn new(transceiver: Py<Transceiver>) -> Result<Self> {
        let inner = rust::KvCacheTransceiver::new(transceiver.get().0.get()?.clone());
        Ok(Self { inner: Unforked::new(inner.into()), transceiver })
    }

    /// What a router needs to call both sides at once: add a request id, and mark it generation-first.
    fn get_disaggregated_params(&self) -> Result<RequestParams> {
        Ok(RequestParams(self.lock()?.get_disaggregated_params()))
    }

    /// *Collective.* Holds each new generation-first request in "context_wait_scheduler" until the other side has
    /// granted pages. Call it in every iteration.
    fn prepare_context_requests(&self, py: Python<'_>, requests: List<Request>) -> Result<()> {
        self.block(py, |inner| inner.prepare_context_requests(requests.0.iter().map(|request| &request.0)))
    }

    /// Offers a request's next slice, which must bring its pages; `Pages` alone stand for the whole prompt. The last
    /// slice also sends the request's aux.
    fn respond_and_send_async(
        &self,
        py: Python<'_>,
        request: &Request,
        slice: OrPages<KvSlice>,
    ) -> Result<()> {
        self.block(py, |inner| inner.respond_and_send_async(&request.0, slice))
    }

    /// Starts receiving a request. With the `overlap` setting off it is *collective*, and waits.
    fn request_and_receive_async(
        &self,
        py: Python<'_>,
        request: &Request,
        grant: OrPages<Grant>,
    ) -> Result<()> {
        self.block(py, |inner| inner.request_and_receive_async(&request.0, grant))
    }

    /// *Collective.* Receives a request, or raises on all ranks alike. After an error, its pages are free only once
    /// `has_inflight_transfer` is false. Ctrl-C cancels it.
    fn request_and_receive_sync(
        &self,
        py: Python<'_>,
        request: &Request,
        grant: OrPages<Grant>,
    ) -> Result<()> {
        self.block(py, |inner| inner.request_and_receive_sync(&request.0, grant))
    }

    /// *Collective.* What has become of the requests being sent. None waits for all that have had their last slice, 0
    /// does not wait, and n waits for that many, for at most `status_wait_ms`.
    #[pyo3(signature = (at_least_request_num=None))]
    fn check_context_transfer_status(
        &self,
        py: Python<'_>,
        at_least_request_num: Option<usize>,
    ) -> Result<TransferStatus> {
        self.block(py, |inner| inner.check_context_transfer_status(at_least_request_num).map(TransferStatus))
    }

    /// *Collective.* What has become of the requests being received. It waits as `check_context_transfer_status` does.
    #[pyo3(signature = (at_least_request_num=None))]
    fn check_gen_transfer_status(
        &self,
        py: Python<'_>,
        at_least_request_num: Option<usize>,
    ) -> Result<TransferStatus> {
        self.block(py, |inner| inner.check_gen_transfer_status(at_least_request_num).map(TransferStatus))
    }

    /// Whether every request being received has been released.
    fn check_gen_transfer_complete(&self) -> Result<bool> {
        Ok(self.lock()?.check_gen_transfer_complete())
    }

    /// Whether the request has begun and has not been released.
    fn has_inflight_transfer(&self, request: &Request) -> Result<bool> {
        Ok(self.lock()?.has_inflight_transfer(&request.0))
    }

    /// Cancels a request on both sides. True hands this rank's pages back, and no status then lists them as released.
    /// False means that they are still in use, or have been handed back before.
    fn cancel_request(&self, py: Python<'_>, request: &Request) -> Result<bool> {
        self.block(py, |inner| Ok(inner.cancel_request(&request.0)))
    }

    /// As `Transceiver.shutdown`. Any thread or signal handler may call it.
    fn shutdown(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        self.transceiver.get().shutdown(py)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["transceiver"])
    }
}

/// One request on one rank, which a `KvCacheTransceiver` moves from state to state.
#[pyclass(module = "disagg", frozen, from_py_object)]
#[derive(Clone)]
pub struct Request(rust::Request);

#[pymethods]
impl Request {
    /// A request to prefill and send.
    #[staticmethod]
    fn context(params: &RequestParams, prompt_tokens: u32) -> Result<Self> {
        Ok(Self(rust::Request::context(params.0.clone(), prompt_tokens)?))
    }

    /// A request to receive and decode.
    #[staticmethod]
    fn generation(params: &RequestParams) -> Result<Self> {
        Ok(Self(rust::Request::generation(params.0.clone())?))
    }

    /// The id by which a status lists it.
    #[getter]
    fn id(&self) -> u64 {
        self.0.id().0
    }

    /// Where it stands, as all ranks have agreed.
    #[getter]
    fn state(&self) -> String {
        name(self.0.state())
    }

    /// Its parameters. Once the context side has opened it, they are the ones to answer the router with.
    #[getter]
    fn params(&self) -> RequestParams {
        RequestParams(self.0.params())
    }

    /// What goes with the last slice, or what arrived with the cache.
    #[getter]
    fn aux(&self) -> Aux {
        Aux(self.0.aux())
    }

    #[setter]
    fn set_aux(&self, aux: Aux) {
        self.0.set_aux(aux.0);
    }

    /// Why it failed or was cancelled.
    #[getter]
    fn error<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.error().map(|error| exception(py, &error)).transpose()
    }

    /// The way that this rank's bytes took, once it is complete.
    #[getter]
    fn path(&self) -> Option<String> {
        self.0.path().map(name)
    }

    fn __repr__(&self) -> String {
        format!("<disagg.Request {}: {}>", self.id(), self.state())
    }
}

/// What has happened since the last status call. A request is listed once under its outcome, and once as released,
/// unless `cancel_request` has returned true for it. An id that several requests share is listed when it holds for all.
#[pyclass(module = "disagg", frozen)]
pub struct TransferStatus(rust::TransferStatus);

fn numbers(ids: &[RequestId]) -> Vec<u64> {
    ids.iter().map(|id| id.0).collect()
}

#[pymethods]
impl TransferStatus {
    /// Those that succeeded on every rank.
    #[getter]
    fn completed(&self) -> Vec<u64> {
        numbers(&self.0.completed)
    }

    /// Those that failed on some rank. Unlike in TensorRT-LLM, this does **not** free their pages.
    #[getter]
    fn failed(&self) -> Vec<u64> {
        numbers(&self.0.failed)
    }

    /// Those that either side cancelled.
    #[getter]
    fn cancelled(&self) -> Vec<u64> {
        numbers(&self.0.cancelled)
    }

    /// Those whose pages nothing can reach on any rank. Only these pages may be reused.
    #[getter]
    fn released(&self) -> Vec<u64> {
        numbers(&self.0.released)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["completed", "failed", "cancelled", "released"])
    }
}
