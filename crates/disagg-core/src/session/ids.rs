//! The numbers by which a node and its driver name connections, sessions and ranks.

use serde::{Deserialize, Serialize};

use crate::request::{RequestId, RequestKey};
use crate::topology::{InstanceId, RankId};

/// One control connection. The number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u64);

/// A node's count of its sessions, which tells two of one request apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Serial(pub u64);

/// One rank of one incarnation of an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankIdentity {
    /// The incarnation.
    pub instance: InstanceId,
    /// The rank's place there.
    pub rank: RankId,
}

/// An attention-DP group's place in its instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DpRank(pub u32);

/// One attention-DP group of one incarnation of an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DpGroup {
    pub instance: InstanceId,
    pub dp_rank: DpRank,
}

/// One session. The number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId {
    /// Its request.
    pub request: RequestId,
    pub(crate) chosen_nonce: Option<u64>,
    pub(crate) serial: Serial,
}

impl SessionId {
    pub(crate) fn new(key: RequestKey, serial: Serial) -> Self {
        Self { request: key.id, chosen_nonce: key.chosen_nonce, serial }
    }

    pub(crate) fn key(self) -> RequestKey {
        RequestKey { id: self.request, chosen_nonce: self.chosen_nonce }
    }
}
