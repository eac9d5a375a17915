//! What the ranks have agreed on, until a status call lists it.

use disagg_core::agreement::Subject;
use disagg_core::request::RequestId;

use super::Request;

/// What has happened since the last status call.
///
/// A request is listed once under its outcome, alike on all ranks of an attention-DP group. Its pages are handed back
/// once, then or later: under `released`, unless `cancel_request` has returned true for it on this rank.
///
/// Requests from different context instances may share an id. That id is then listed only when it holds for all of
/// them, and once for each. [`Request::state`] tells each one's own outcome at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferStatus {
    /// Those that succeeded on every rank.
    pub completed: Vec<RequestId>,
    /// Those that failed on some rank. Unlike in TensorRT-LLM, this does **not** free their pages.
    pub failed: Vec<RequestId>,
    /// Those that either side cancelled.
    pub cancelled: Vec<RequestId>,
    /// Those whose pages nothing can reach on any rank, and which may now be reused.
    pub released: Vec<RequestId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Event {
    Completed,
    Failed,
    Cancelled,
    Released,
}

pub(super) struct News {
    pub subject: Subject,
    pub event: Event,
    /// `None` if this rank had not heard of the request.
    pub request: Option<Request>,
}

impl FromIterator<News> for TransferStatus {
    fn from_iter<I: IntoIterator<Item = News>>(news: I) -> Self {
        let mut status = Self::default();
        for News { subject, event, request } in news {
            let list = match event {
                Event::Completed => &mut status.completed,
                Event::Failed => &mut status.failed,
                Event::Cancelled => &mut status.cancelled,
                Event::Released if request.as_ref().is_none_or(Request::hand_back_pages) => {
                    &mut status.released
                }
                Event::Released => continue,
            };
            list.push(subject.id);
        }
        status
    }
}
