//! The other end, as the relay shows it.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use disagg_core::{Error, Result, ensure, error};
use disagg_transport::Relay;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use super::Batch;
use crate::library::Version;

/// How long it may take to make or abort a communicator, or for a kernel to get its turn on a busy GPU.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// A batch holds a slot and takes two messages, so an honest peer is never this far ahead.
const MAX_UNREAD: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    /// Each end's first message.
    Hello(Version),
    /// From the sender: join this communicator.
    Open(ByteArray<128>),
    /// From the sender: its kernel is sending these.
    Batch(Batch),
    /// From the sender: that kernel has ended well. An aborted one can complete a receive with stale bytes.
    Sent,
    /// From the receiver: it has aborted, and will take no more batches on this communicator.
    Setback(Error),
    /// From the receiver: its cache wants the communicator gone.
    Evict,
    /// From the sender: no more batches on this communicator.
    Close,
    /// From the receiver: it has the first `landed` chunks that went over this communicator.
    Closed {
        landed: u64,
    },
    Failed(Error),
}

impl Message {
    pub fn out_of_turn(&self) -> Error {
        error!(Protocol, "its nccl link sent a message out of turn")
    }
}

pub(super) struct Peer {
    relay: Relay,
    /// What came while we were busy.
    unread: VecDeque<Message>,
}

impl Peer {
    /// Checks that both ends have the same NCCL.
    /// This comes before any id is made, since NCCL's listener for an id lives until both ranks have joined.
    pub async fn greet(relay: Relay, ours: Version) -> Result<Self> {
        let mut peer = Self { relay, unread: VecDeque::new() };
        peer.send(Message::Hello(ours))?;
        match peer.next().await? {
            Message::Hello(theirs) if theirs == ours => Ok(peer),
            Message::Hello(theirs) => {
                Err(error!(Mismatch, "one end has NCCL {ours} and the other {theirs}; give both the same"))
            }
            other => Err(other.out_of_turn()),
        }
    }

    pub fn send(&self, message: Message) -> Result<()> {
        self.relay.send(&message)
    }

    /// The peer's next message. It is cancel-safe.
    pub async fn next(&mut self) -> Result<Message> {
        match self.unread.pop_front() {
            Some(message) => Ok(message),
            None => self.receive().await,
        }
    }

    /// Waits for `work`, which needs the peer, for up to `limit`. An outer error ends the link: the peer has
    /// failed or left. An inner one is the failure or the timeout of `work`.
    pub async fn during<T>(
        &mut self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Result<T>> {
        let mut work = pin!(tokio::time::timeout(limit, work));
        loop {
            let message = tokio::select! {
                biased;
                result = &mut work => return Ok(result.unwrap_or_else(|_| Err(stuck(limit)))),
                message = self.receive() => message?,
            };
            ensure!(self.unread.len() < MAX_UNREAD, Protocol, "its nccl link sent too many messages");
            self.unread.push_back(message);
        }
    }

    async fn receive(&mut self) -> Result<Message> {
        match self.relay.receive().await? {
            Message::Failed(error) => Err(error.context("at the other end")),
            message => Ok(message),
        }
    }
}

fn stuck(limit: Duration) -> Error {
    error!(
        Timeout,
        "NCCL did not finish in {limit:.0?}; unless the peer was stopped, NCCL_DEBUG=INFO may say why"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_are_as_the_golden_file_has_them() {
        let file = include_str!("../../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Message>(file, "message");
    }
}
