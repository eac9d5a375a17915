//! A request as an engine's loop sees it.

use std::sync::Arc;

use disagg_core::agreement::Subject;
use disagg_core::request::{Aux, RequestId, RequestParams};
use disagg_core::session::Path;
use disagg_core::{Error, ErrorKind, Result};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

/// TensorRT-LLM's states of a disaggregated request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RequestState {
    /// Generation-first: held back until every generation rank has granted pages.
    ContextWaitScheduler,
    /// Prefill may run.
    ContextInit,
    /// Its last slice has been offered.
    ContextTransInProgress,
    /// Every context rank has delivered it.
    ContextComplete,
    /// Not yet asked for.
    GenerationInit,
    /// Asked for.
    GenerationTransInProgress,
    /// Every generation rank has its cache and aux.
    GenerationTransComplete,
    /// It failed on some rank. Its pages are **not** free until it is also released.
    TransError,
    /// It was cancelled on some rank of either side. The same holds for its pages.
    Cancelled,
}

/// Its name as it is serialised, such as `context_init`.
impl std::fmt::Display for RequestState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// One request on one rank. Clones share it, so the engine sees what the transceiver does to it.
///
/// Unlike a session, it is not cancelled by being dropped: call `cancel_request`.
#[derive(Clone, Debug)]
pub struct Request {
    subject: Subject,
    record: Arc<Mutex<Record>>,
}

#[derive(Debug)]
pub(super) struct Record {
    pub params: RequestParams,
    pub prompt_tokens: u32,
    pub state: RequestState,
    pub aux: Aux,
    pub error: Option<Error>,
    pub path: Option<Path>,
    /// Whether the engine has been told that its pages are free.
    is_handed_back: bool,
}

impl Request {
    /// A request to prefill and send.
    ///
    /// # Errors
    /// If `params` have no id.
    pub fn context(params: RequestParams, prompt_tokens: u32) -> Result<Self> {
        Ok(Self::new(Subject::sent(&params)?, params, prompt_tokens, RequestState::ContextInit))
    }

    /// A request to receive and decode.
    ///
    /// # Errors
    /// If `params` have no id.
    pub fn generation(params: RequestParams) -> Result<Self> {
        Ok(Self::new(Subject::received(&params)?, params, 0, RequestState::GenerationInit))
    }

    fn new(subject: Subject, params: RequestParams, prompt_tokens: u32, state: RequestState) -> Self {
        Self {
            subject,
            record: Arc::new(Mutex::new(Record {
                params,
                prompt_tokens,
                state,
                aux: Aux::default(),
                error: None,
                path: None,
                is_handed_back: false,
            })),
        }
    }

    /// The id by which a [`TransferStatus`](crate::TransferStatus) lists it.
    pub fn id(&self) -> RequestId {
        self.subject.id
    }

    /// Where it stands, as all ranks have agreed.
    pub fn state(&self) -> RequestState {
        self.record().state
    }

    /// Its parameters. Once the context side has opened it, they are the ones to answer the router with.
    pub fn params(&self) -> RequestParams {
        self.record().params.clone()
    }

    /// On the generation side, what arrived with the cache.
    pub fn aux(&self) -> Aux {
        self.record().aux.clone()
    }

    /// On the context side, sets what goes with the last slice.
    pub fn set_aux(&self, aux: Aux) {
        self.record().aux = aux;
    }

    /// Why it failed or was cancelled.
    pub fn error(&self) -> Option<Error> {
        self.record().error.clone()
    }

    /// The way that this rank's bytes took, once the request is complete; `None` if it had none to move.
    pub fn path(&self) -> Option<Path> {
        self.record().path
    }

    pub(super) fn subject(&self) -> Subject {
        self.subject
    }

    /// True only the first time, since an engine frees the pages whenever it is told that they are free.
    pub(super) fn hand_back_pages(&self) -> bool {
        let mut record = self.record();
        let is_first_time = !record.is_handed_back;
        record.is_handed_back = true;
        is_first_time
    }

    pub(super) fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.record, &other.record)
    }

    pub(super) fn fail(&self, error: &Error) {
        let mut record = self.record();
        record.state = if error.kind() == ErrorKind::Cancelled {
            RequestState::Cancelled
        } else {
            RequestState::TransError
        };
        record.error = Some(error.clone());
    }
}
