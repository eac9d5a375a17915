//! The handles through which an engine follows one request on one rank.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use disagg_transceiver::{self as rust, ErrorKind};
use pyo3::prelude::*;

use crate::arguments;
use crate::cache::Pages;
use crate::convert::{Result, error_of, exception, invalid, name};
use crate::repr;
use crate::request::{Aux, Grant, KvSlice, OrPages, RequestParams};
use crate::transceiver::Running;
use crate::unforked::Unforked;
use crate::waiting::{Pending, blocking};

/// A session with its transceiver, which must not stop while anyone can still wait for it.
struct Open<S> {
    session: Unforked<S>,
    _transceiver: Arc<Running>,
}

trait AnySession: Send + Sync {
    fn session(&self) -> rust::Result<&rust::Session>;
}

impl<S: Deref<Target = rust::Session> + Send + Sync> AnySession for Open<S> {
    fn session(&self) -> rust::Result<&rust::Session> {
        Ok(self.session.get()?)
    }
}

/// One request on one rank. It makes progress whether or not anyone waits for it.
///
/// Losing the last reference to it, or to a `Pending` of it, before its release cancels it.
#[pyclass(module = "disagg", frozen, subclass)]
pub struct Session(Arc<dyn AnySession>);

#[pymethods]
impl Session {
    /// Its request's id.
    #[getter]
    fn id(&self) -> Result<u64> {
        Ok(self.0.session()?.id().0)
    }

    /// Its parameters. Those of a sending session name this instance: pass them to the generation side.
    #[getter]
    fn params(&self) -> Result<RequestParams> {
        Ok(RequestParams(self.0.session()?.params().clone()))
    }

    /// Where it stands now. It never blocks.
    fn status(&self) -> Result<Status> {
        let mut status = self.0.session()?.status();
        // A status that is kept must not keep the pages.
        status.received = None;
        Ok(Status(status))
    }

    /// Ends the request on both sides, unless it has ended. The outcome follows at once, the release later.
    fn cancel(&self) -> Result<()> {
        self.0.session()?.cancel();
        Ok(())
    }

    /// Fails it with `error`. After a receiving one, the context side keeps the request for another attempt.
    fn abort(&self, error: &Bound<'_, PyAny>) -> Result<()> {
        self.0.session()?.abort(&error_of(error, ErrorKind::Device));
        Ok(())
    }

    /// The cache and the aux have arrived, or why not. An error does **not** free the pages: see `released`.
    fn outcome(&self) -> Pending {
        let open = self.0.clone();
        Pending::new(async move { open.session()?.outcome().await })
    }

    /// Nothing can reach its pages any more. Only then may plain block ids be reused; after an error, never.
    fn released(&self) -> Pending {
        let open = self.0.clone();
        Pending::new(async move { open.session()?.released().await })
    }

    fn __repr__(this: &Bound<'_, Self>) -> Result<String> {
        let session = this.get();
        Ok(format!("<disagg.{} {}: {}>", this.get_type().name()?, session.id()?, session.status()?.state()))
    }
}

/// Sends one request's cache from this rank. Awaiting it gives the outcome.
#[pyclass(module = "disagg", frozen, extends = Session)]
pub struct TxSession(Arc<Open<rust::TxSession>>);

impl TxSession {
    pub fn wrap(py: Python<'_>, session: rust::TxSession, transceiver: &Arc<Running>) -> Result<Py<Self>> {
        let open = Arc::new(Open { session: Unforked::new(session), _transceiver: transceiver.clone() });
        Ok(Py::new(py, PyClassInitializer::from(Session(open.clone())).add_subclass(Self(open)))?)
    }
}

#[pymethods]
impl TxSession {
    /// Every generation rank that needs this one has granted pages.
    fn ready(&self) -> Pending {
        let open = self.0.clone();
        Pending::new(async move { open.session.get()?.ready().await })
    }

    /// Offers a slice, by default the whole prompt, and returns at once.
    #[pyo3(signature = (slice=None))]
    fn send(&self, slice: Option<KvSlice>) -> Result<()> {
        Ok(self.0.session.get()?.send(slice.map_or_else(rust::KvSlice::all, |slice| slice.0))?)
    }

    /// Ends the slices and supplies the aux, at once, and gives the outcome. Every rank must call it.
    #[pyo3(signature = (aux=None))]
    fn finish(&self, aux: Option<Aux>) -> Result<Pending> {
        self.0.session.get()?.finish(aux.map(|aux| aux.0).unwrap_or_default());
        Ok(Session(self.0.clone()).outcome())
    }

    /// Has the request wait for its receivers for at least this many `seconds` from now, in place of the usual lease.
    fn keep_for(&self, #[pyo3(from_py_with = arguments::seconds)] seconds: f64) -> Result<()> {
        let time = Duration::try_from_secs_f64(seconds)
            .map_err(|_| invalid(format_args!("{seconds} is no time")))?;
        self.0.session.get()?.keep_for(time);
        Ok(())
    }

    /// Blocks for the outcome. Raises its error, or Python's `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arguments::timeout)] timeout: Option<f64>,
    ) -> Result<()> {
        blocking(py, timeout, || self.0.session.get()?.wait())
    }

    fn __await__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Session(self.0.clone()).outcome().awaited(py)
    }
}

/// Receives one request's cache on this rank. Awaiting it gives what was `Received`.
#[pyclass(module = "disagg", frozen, extends = Session)]
pub struct RxSession(Arc<Open<rust::RxSession>>);

impl RxSession {
    pub fn wrap(py: Python<'_>, session: rust::RxSession, transceiver: &Arc<Running>) -> Result<Py<Self>> {
        let open = Arc::new(Open { session: Unforked::new(session), _transceiver: transceiver.clone() });
        Ok(Py::new(py, PyClassInitializer::from(Session(open.clone())).add_subclass(Self(open)))?)
    }
}

#[pymethods]
impl RxSession {
    /// Gives a claim its pages.
    fn grant(&self, grant: OrPages<Grant>) -> Result<()> {
        Ok(self.0.session.get()?.grant(grant)?)
    }

    /// The outcome, with the pages and the aux.
    fn received(&self) -> Pending {
        let open = self.0.clone();
        Pending::giving(async move { open.session.get()?.received().await.map(Some) })
    }

    /// Blocks for `received`. Raises its error, or Python's `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arguments::timeout)] timeout: Option<f64>,
    ) -> Result<Received> {
        blocking(py, timeout, || self.0.session.get()?.wait().map(Received))
    }

    fn __await__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.received().awaited(py)
    }
}

/// A complete request.
#[pyclass(module = "disagg", frozen)]
pub struct Received(pub rust::Received);

#[pymethods]
impl Received {
    /// The granted pages, which now hold the cache, visible to any stream.
    #[getter]
    fn pages(&self) -> Pages {
        Pages(self.0.pages.clone())
    }

    /// What came with it.
    #[getter]
    fn aux(&self) -> Aux {
        Aux(self.0.aux.clone())
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["pages", "aux"])
    }
}

/// A session at one moment.
#[pyclass(module = "disagg", frozen)]
pub struct Status(rust::Status);

#[pymethods]
impl Status {
    /// How far it has come. "fully_transferred", "error" and "cancelled" are final.
    #[getter]
    fn state(&self) -> String {
        name(self.0.state)
    }

    /// Why it failed or was cancelled.
    #[getter]
    fn error<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.error.as_ref().map(|error| exception(py, error)).transpose()
    }

    /// Whether nothing can reach its pages any more. Only this lets an engine reuse them.
    #[getter]
    fn released(&self) -> bool {
        self.0.released
    }

    /// The bytes moved, as of the last change of state.
    #[getter]
    fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// The way that they took.
    #[getter]
    fn path(&self) -> Option<String> {
        self.0.path.map(name)
    }

    /// On the context side: the latest attempt in which every receiver of this rank got the request.
    #[getter]
    fn delivered(&self) -> Option<u32> {
        self.0.delivered
    }

    /// On the context side: who has asked for the request, what they had of it already, and what came of that.
    #[getter]
    fn receivers(&self) -> Vec<Receiver> {
        let convert = |receiver: &rust::Receiver| Receiver {
            endpoint: receiver.endpoint.to_string(),
            dp_rank: receiver.dp_rank,
            state: name(receiver.state),
            prompt_tokens: receiver.prompt_tokens,
            cached_tokens: receiver.cached_tokens,
        };
        self.0.receivers().iter().map(convert).collect()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["state", "released", "bytes", "path", "error"])
    }
}

/// One generation instance, or one attention-DP group of it, as a context rank sees it.
#[pyclass(module = "disagg", frozen, get_all)]
pub struct Receiver {
    /// The address that its instance advertises.
    endpoint: String,
    /// Its attention-DP group there.
    dp_rank: u32,
    /// "receiving", "received", "declined" or "failed".
    state: String,
    /// The length of the prompt that it wants, or 0 until it has granted pages.
    prompt_tokens: u32,
    /// The prefix of that which it has already.
    cached_tokens: u32,
}

#[pymethods]
impl Receiver {
    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["endpoint", "dp_rank", "state", "prompt_tokens", "cached_tokens"])
    }
}
