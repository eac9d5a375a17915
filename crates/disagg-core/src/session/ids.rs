//! The numbers by which a node and its driver name connections and sessions.

use crate::request::{RequestId, RequestKey};

/// One control connection. The number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u64);

/// One session. The number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId {
    /// Its request.
    pub request: RequestId,
    pub(crate) chosen_nonce: Option<u64>,
    pub(crate) serial: u64,
}

impl SessionId {
    pub(crate) fn new(key: RequestKey, serial: u64) -> Self {
        Self { request: key.id, chosen_nonce: key.chosen_nonce, serial }
    }

    pub(crate) fn key(self) -> RequestKey {
        RequestKey { id: self.request, chosen_nonce: self.chosen_nonce }
    }
}
