//! What a session tells its owner.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Receiver;
use crate::cache::Pages;
use crate::request::Aux;
use crate::{Error, ErrorKind};

/// How far a session has come. It only moves forward, and the last three are final.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SessionState {
    /// Waiting for the other side, or for pages.
    #[default]
    Init,
    /// Every receiver has granted pages.
    Ready,
    /// Bytes are moving.
    Transferring,
    /// The cache has arrived; the aux has not.
    KvTransferred,
    /// The cache and the aux have arrived.
    FullyTransferred,
    /// It failed.
    Error,
    /// One side cancelled it.
    Cancelled,
}

impl SessionState {
    /// Whether this is an outcome. The pages may still be in use.
    pub fn is_final(self) -> bool {
        self >= Self::FullyTransferred
    }
}

/// The way that bytes took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Path {
    /// In one pass, into a mapping of the receiver's pages.
    Mapped,
    /// By one-sided writes from page to page.
    Direct,
    /// In chunks, which the receiver placed.
    Staged,
    /// The same, with GPU memory passing through the host.
    HostStaged,
    /// More than one of these.
    Mixed,
}

impl Path {
    /// The path of two transfers taken together.
    #[must_use]
    #[doc(hidden)]
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::Mixed }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mapped => "mapped",
            Self::Direct => "direct",
            Self::Staged => "staged",
            Self::HostStaged => "host-staged",
            Self::Mixed => "mixed",
        })
    }
}

/// A session's state, and what came of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// How far it has come.
    pub state: SessionState,
    /// Why it failed or was cancelled.
    pub error: Option<Error>,
    /// Whether nothing can reach its pages any more. Only this lets an engine reuse them.
    pub released: bool,
    /// The bytes moved, as of the last change of state.
    pub bytes: u64,
    /// The way that they took.
    pub path: Option<Path>,
    /// On the context side: the latest attempt in which every receiver of this rank got the request. A retry
    /// can set it although the outcome, which is the first attempt's, is an error. With several receivers it is set once
    /// all have answered, and differs between ranks for as long as one has yet to serve a retry.
    pub delivered: Option<u32>,
    /// What a complete receiving session received. Like any clone of them, this one pins the pages.
    pub received: Option<(Pages, Aux)>,
    pub(crate) receivers: Option<Arc<Vec<Receiver>>>,
}

/// What must change in a [`Status`] for the session's owner to be told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct News {
    state: SessionState,
    released: bool,
    delivered: Option<u32>,
}

impl Status {
    /// On the context side: who has asked for the request, what they had of it already, and what came of that.
    pub fn receivers(&self) -> &[Receiver] {
        self.receivers.as_deref().map_or(&[], Vec::as_slice)
    }

    pub(super) fn reach(&mut self, state: SessionState) {
        if !self.state.is_final() {
            self.state = self.state.max(state);
        }
    }

    pub(super) fn fail(&mut self, error: &Error) {
        if !self.state.is_final() {
            self.state = if error.kind() == ErrorKind::Cancelled {
                SessionState::Cancelled
            } else {
                SessionState::Error
            };
            self.error = Some(error.clone());
        }
    }

    pub(super) fn count(&mut self, bytes: u64, path: Path) {
        self.bytes += bytes;
        self.path = Some(self.path.map_or(path, |before| before.and(path)));
    }

    pub(super) fn news(&self) -> News {
        News { state: self.state, released: self.released, delivered: self.delivered }
    }
}
