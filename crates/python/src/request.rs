//! What describes one request: its parameters, slices, grant and aux.

use std::ops::Range;

use disagg_transceiver as rust;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyRange};

use crate::cache::Pages;
use crate::convert::{List, Result, from_range, invalid, plain, to_range};
use crate::repr;
use crate::signal::signal_of;

pub const MAX_PROMPT_TOKENS: usize = 1 << 24;

/// What a router passes between the two sides, with TensorRT-LLM's `keys`. Unknown ones are skipped.
///
/// They are untrusted: bad ones raise `InvalidError`. They can be pickled.
#[pyclass(module = "disagg", frozen, eq)]
#[derive(PartialEq)]
pub struct RequestParams(pub rust::RequestParams);

#[pymethods]
impl RequestParams {
    #[new]
    #[pyo3(signature = (keys=None))]
    fn new(keys: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        let Some(keys) = keys else { return Ok(Self(rust::RequestParams::default())) };
        let dict = PyDict::new(keys.py());
        let json = keys.py().import("json")?;
        dict.update(keys.cast::<PyMapping>().map_err(|_| invalid("request parameters must be a mapping"))?)?;
        let text = json.call_method1("dumps", (dict,)).and_then(|text| text.extract::<String>());
        Self::from_json(&text.map_err(|cause| invalid(format_args!("bad request parameters: {cause}")))?)
    }

    /// Reads them from at most 1 MiB of JSON.
    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        Ok(Self(rust::RequestParams::from_json(text)?))
    }

    /// One JSON object.
    fn to_json(&self) -> String {
        self.0.to_json()
    }

    /// That object as a dict.
    fn to_dict<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        plain(py, &self.0)
    }

    /// A copy with a request's id, which comes from the router or the context side and is not reused.
    fn with_id(&self, id: u64) -> Self {
        Self(self.0.clone().with_id(id))
    }

    /// A copy with a tag that both sides must share, such as an adapter's name.
    fn with_tag(&self, tag: &str) -> Self {
        Self(self.0.clone().with_tag(tag))
    }

    /// A copy with a nonce, by default a random one. Otherwise the context side puts one in its answer.
    ///
    /// This is for a router that calls both sides at once, and for a scheduler that answers before its ranks have
    /// offered the request. Both sides must be given it. Requests with different nonces may share an id.
    #[pyo3(signature = (number=None))]
    fn with_nonce(&self, py: Python<'_>, number: Option<u64>) -> Result<Self> {
        let number = match number {
            Some(number) => number,
            None => py.import("secrets")?.call_method1("randbits", (64,))?.extract()?,
        };
        Ok(Self(self.0.clone().with_nonce(number)))
    }

    /// A copy that is tied to a prompt. Each side passes the `tokens` that it has, and the transfer fails if they differ.
    fn with_prompt(&self, tokens: List<u32, MAX_PROMPT_TOKENS>) -> Self {
        Self(self.0.clone().with_prompt(&tokens.0))
    }

    /// A copy that moves before requests with a lower `priority`. The default is 0, and the generation side's counts
    /// unless it is 0.
    fn with_priority(&self, priority: i32) -> Self {
        Self(self.0.clone().with_priority(priority))
    }

    /// A copy that is offered to this many generation instances, or attention-DP groups. Both sides must be given it.
    ///
    /// One receiver's cancel, refusal or failure leaves the others alone. The sending session ends once that many have
    /// received or declined it, or with its lease, and succeeds if any has received it.
    fn for_receivers(&self, count: u32) -> Self {
        Self(self.0.clone().for_receivers(count))
    }

    /// A copy that describes a history of these `tokens`, as the answer of `send_history` will.
    fn with_history(&self, tokens: List<u32, MAX_PROMPT_TOKENS>) -> Self {
        Self(self.0.clone().with_history(&tokens.0))
    }

    /// How many tokens `prompt` is known to share with the history on offer. Unlike `Transceiver.reusable_tokens`, it
    /// does not know whether the cache can serve a part of its history.
    fn shared_prefix(&self, prompt: List<u32, MAX_PROMPT_TOKENS>) -> u32 {
        self.0.history.as_ref().map_or(0, |history| history.shared_prefix(&prompt.0))
    }

    /// How many tokens are on offer, if these are the answer of `send_history`.
    #[getter]
    fn history_tokens(&self) -> Option<u32> {
        self.0.history.as_ref().map(rust::HistoryOutline::tokens)
    }

    /// A copy for a router that calls both sides at once.
    fn generation_first(&self) -> Self {
        Self(self.0.clone().generation_first())
    }

    /// The same request, for another try.
    fn next_attempt(&self) -> Self {
        Self(self.0.clone().next_attempt())
    }

    /// The id that both sides use. Raises `InvalidError` if there is none.
    #[getter]
    fn id(&self) -> Result<u64> {
        Ok(self.0.id()?.0)
    }

    /// The "host:port" of the context instance, if they name one.
    #[getter]
    fn ctx_info_endpoint(&self) -> Option<&str> {
        self.0.ctx_info_endpoint.as_deref()
    }

    /// The context side's attention-DP group, if that is known.
    #[getter]
    fn ctx_dp_rank(&self) -> Option<u32> {
        self.0.ctx_dp_rank
    }

    /// Whether both sides are called at once.
    #[getter]
    fn is_generation_first(&self) -> bool {
        self.0.schedule_style == rust::ScheduleStyle::GenerationFirst
    }

    /// Counts the tries at receiving the request, from 0.
    #[getter]
    fn attempt(&self) -> u32 {
        self.0.attempt
    }

    /// What `with_tag` has set.
    #[getter]
    fn tag(&self) -> Option<&str> {
        self.0.tag.as_deref()
    }

    /// The nonce, as it is written in JSON.
    #[getter]
    fn nonce(&self) -> Option<String> {
        self.0.nonce.map(|nonce| nonce.to_string())
    }

    /// What `with_prompt` has made of the prompt.
    #[getter]
    fn prompt_hash(&self) -> Option<&str> {
        self.0.prompt_hash.as_deref()
    }

    /// What `with_priority` has set.
    #[getter]
    fn priority(&self) -> i32 {
        self.0.priority
    }

    /// What `for_receivers` has set.
    #[getter]
    fn receivers(&self) -> Option<u32> {
        self.0.receivers
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>,)> {
        Ok((self.to_dict(py)?,))
    }

    fn __repr__(&self, py: Python<'_>) -> Result<String> {
        Ok(format!("disagg.RequestParams({})", self.to_dict(py)?.repr()?))
    }
}

/// Some `tokens` of some `layers`, ready to send; by default all. Each layer's tokens go once and in order.
///
/// `pages` replace the session's. `after` holds it back until a CUDA event, the work now queued on a CUDA stream,
/// or a `Signal`. Without it, GPU memory leaves after all that is queued on that GPU when the slice is sent, unless
/// `ready` says that its bytes are in place. `last` says that no slice follows.
#[pyclass(module = "disagg", frozen, from_py_object)]
#[derive(Clone)]
pub struct KvSlice(pub rust::KvSlice);

#[pymethods]
impl KvSlice {
    #[new]
    #[pyo3(signature = (*, tokens=None, layers=None, pages=None, after=None, ready=false, last=false))]
    fn new(
        tokens: Option<&Bound<'_, PyRange>>,
        layers: Option<&Bound<'_, PyAny>>,
        pages: Option<Pages>,
        after: Option<&Bound<'_, PyAny>>,
        ready: bool,
        last: bool,
    ) -> Result<Self> {
        let mut slice = match layers {
            None => rust::KvSlice::all(),
            Some(layers) => match layers.cast() {
                Ok(range) => rust::KvSlice::all().layers(from_range(range)?),
                Err(_) => rust::KvSlice::layer(layers.extract()?),
            },
        };
        if let Some(tokens) = tokens {
            slice = slice.tokens(from_range(tokens)?);
        }
        if let Some(pages) = pages {
            slice = slice.pages(pages.0);
        }
        if let Some(after) = after {
            slice = slice.after(signal_of(after)?);
        }
        if ready {
            slice = slice.ready();
        }
        if last {
            slice = slice.last();
        }
        Ok(Self(slice))
    }

    /// Its tokens, or None for all.
    #[getter]
    fn tokens<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyRange>>> {
        unless_all(py, &self.0.area().tokens)
    }

    /// Its layers, or None for all.
    #[getter]
    fn layers<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyRange>>> {
        unless_all(py, &self.0.area().layers)
    }

    /// Whether no slice follows.
    #[getter]
    fn last(&self) -> bool {
        self.0.is_last()
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["tokens", "layers", "last"])
    }
}

fn unless_all<'py>(py: Python<'py>, range: &Range<u32>) -> PyResult<Option<Bound<'py, PyRange>>> {
    (*range != (0..u32::MAX)).then(|| to_range(py, range.clone())).transpose()
}

/// `pages` to receive into.
///
/// `prompt_tokens` is the prompt's length, where they have room for more. `cached_tokens` skips a prefix that this
/// side has, rounded down to a block. `after` and `ready` are as for `KvSlice`, about the queued work that still uses
/// the pages.
#[pyclass(module = "disagg", frozen, from_py_object)]
#[derive(Clone)]
pub struct Grant(rust::Grant);

#[pymethods]
impl Grant {
    #[new]
    #[pyo3(signature = (pages, *, prompt_tokens=None, cached_tokens=0, after=None, ready=false))]
    fn new(
        pages: Pages,
        prompt_tokens: Option<u32>,
        cached_tokens: u32,
        after: Option<&Bound<'_, PyAny>>,
        ready: bool,
    ) -> Result<Self> {
        let mut grant = rust::Grant::new(pages.0).cached_tokens(cached_tokens);
        if ready {
            grant = grant.ready();
        }
        if let Some(prompt_tokens) = prompt_tokens {
            grant = grant.prompt_tokens(prompt_tokens);
        }
        if let Some(after) = after {
            grant = grant.after(signal_of(after)?);
        }
        Ok(Self(grant))
    }

    /// The pages to receive into.
    #[getter]
    fn pages(&self) -> Pages {
        Pages(self.0.pages().clone())
    }

    /// The prompt's length.
    #[getter]
    fn prompt_tokens(&self) -> u32 {
        self.0.wanted().prompt_tokens
    }

    /// The prefix that this side has already.
    #[getter]
    fn cached_tokens(&self) -> u32 {
        self.0.wanted().cached_tokens
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["pages", "prompt_tokens", "cached_tokens"])
    }
}

/// Pages alone stand for the whole prompt.
#[derive(FromPyObject)]
pub enum OrPages<T> {
    #[pyo3(annotation = "Pages")]
    Pages(Pages),
    Itself(T),
}

impl From<OrPages<Grant>> for rust::Grant {
    fn from(given: OrPages<Grant>) -> Self {
        match given {
            OrPages::Pages(pages) => pages.0.into(),
            OrPages::Itself(grant) => grant.0,
        }
    }
}

impl From<OrPages<KvSlice>> for rust::KvSlice {
    fn from(given: OrPages<KvSlice>) -> Self {
        match given {
            OrPages::Pages(pages) => pages.0.into(),
            OrPages::Itself(slice) => slice.0,
        }
    }
}

/// What prefill produced besides the cache: up to 4,096 tokens of each kind, two counts, and 1 MiB of `user` bytes.
#[pyclass(module = "disagg", frozen, eq, from_py_object)]
#[derive(Clone, PartialEq)]
pub struct Aux(pub rust::Aux);

#[pymethods]
impl Aux {
    #[new]
    #[pyo3(signature = (first_tokens=List(Vec::new()), *, draft_tokens=List(Vec::new()), prompt_tokens=0, cached_tokens=0, user=&[][..]))]
    fn new(
        first_tokens: List<u32>,
        draft_tokens: List<u32>,
        prompt_tokens: u32,
        cached_tokens: u32,
        user: &[u8],
    ) -> Self {
        let aux = rust::Aux::first_tokens(first_tokens.0).with_draft_tokens(draft_tokens.0);
        Self(aux.with_usage(prompt_tokens, cached_tokens).with_user(user))
    }

    /// The first generated token of each beam.
    #[getter]
    fn first_tokens(&self) -> Vec<u32> {
        self.0.first_tokens.clone()
    }

    /// Speculated tokens that follow it.
    #[getter]
    fn draft_tokens(&self) -> Vec<u32> {
        self.0.draft_tokens.clone()
    }

    /// The prompt's length, for the response's usage.
    #[getter]
    fn prompt_tokens(&self) -> u32 {
        self.0.usage.prompt_tokens
    }

    /// How much of it the context side found in its own prefix cache.
    #[getter]
    fn cached_tokens(&self) -> u32 {
        self.0.usage.cached_tokens
    }

    /// The engine's own bytes.
    #[getter]
    fn user(&self) -> &[u8] {
        &self.0.user
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["first_tokens", "draft_tokens", "prompt_tokens", "cached_tokens", "user"])
    }
}
