//! One try at one transport, which both ends make together and end with the same verdict.

use std::cmp::min_by_key;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::session::{Direction, LinkFacts};
use disagg_core::wire::LinkStep;
use disagg_core::{Error, ErrorKind, Result, error};
use disagg_transport::{LinkSetup, Relay, Transport};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::connection::Connection;
use super::link::LinkEnd;

pub(super) struct Attempt {
    pub transport: Arc<dyn Transport>,
    pub setup: LinkSetup,
    pub direction: Direction,
    pub time_limit: Duration,
}

/// What one end thinks of a link that it has made.
pub(super) struct Verdict {
    pub facts: LinkFacts,
    /// Whether it is to be used only if no later transport is better. That is so if either end says so.
    pub is_last_resort: bool,
}

pub(super) struct Made {
    pub end: LinkEnd,
    pub verdict: Verdict,
    /// The driver's side of the end's relay.
    pub bridge: Relay,
}

/// Whether the transport applied to the pair, and still made no link.
pub(super) fn is_failure(error: &Error) -> bool {
    error.kind() != ErrorKind::Unavailable
}

impl Attempt {
    /// The outer result is the connection's. The inner one is the link's, and fails at both ends or neither.
    ///
    /// Each end sends exactly one verdict and reads up to the other's, so both are in step for the next attempt.
    pub async fn run(
        self,
        connection: &mut Connection,
        runtime: &Handle,
        judge: impl Fn(&LinkEnd) -> Result<Verdict>,
    ) -> Result<Result<Made>> {
        let (relay, mut bridge) = Relay::pair();
        // It runs where the link's sockets will be used, and is aborted when the set is dropped.
        let mut making = JoinSet::new();
        making.spawn_on(self.make(relay), runtime);
        let conclude = |connection: &mut Connection, result: Result<(Verdict, LinkEnd)>| {
            connection.send(&match &result {
                Ok((verdict, _)) if verdict.is_last_resort => LinkStep::LastResort,
                Ok(_) => LinkStep::Ready,
                Err(error) => LinkStep::Failed(error.clone()),
            });
            Some(result)
        };
        let mut ours = None;
        // If the other end has made its link, whether that is a last resort.
        let mut theirs = None;
        loop {
            tokio::select! {
                biased;
                Some(bytes) = bridge.receive_bytes(), if ours.is_none() => connection.send(&LinkStep::Relay(bytes)),
                Some(made) = making.join_next(), if ours.is_none() => {
                    // Its last messages may have been queued since the bridge was asked.
                    while let Some(bytes) = bridge.try_receive_bytes() {
                        connection.send(&LinkStep::Relay(bytes));
                    }
                    let end = made.unwrap_or_else(|cause| Err(error!(Device, "the transport stopped: {cause}")));
                    ours = conclude(connection, end.and_then(|end| Ok((judge(&end)?, end))));
                }
                step = connection.receive(), if theirs.is_none() => match step? {
                    LinkStep::Relay(bytes) => _ = bridge.send_bytes(bytes),
                    LinkStep::Ready => theirs = Some(Ok(false)),
                    LinkStep::LastResort => theirs = Some(Ok(true)),
                    LinkStep::Failed(error) => {
                        ours = ours.or_else(|| conclude(connection, Err(error.clone())));
                        theirs = Some(Err(error));
                    }
                },
            }
            if let Some(theirs) = &theirs
                && let Some(ours) = ours.take()
            {
                return Ok(match (ours, theirs.clone()) {
                    (Ok((mut verdict, end)), Ok(is_their_last_resort)) => {
                        verdict.is_last_resort |= is_their_last_resort;
                        Ok(Made { end, verdict, bridge })
                    }
                    // Both ends must draw one conclusion, and a failure may only be the echo of a refusal.
                    (Err(ours), Err(theirs)) => Err(min_by_key(ours, theirs, |error| {
                        (is_failure(error), error.kind() == ErrorKind::PeerLost)
                    })),
                    (Err(error), _) | (_, Err(error)) => Err(error),
                });
            }
        }
    }

    async fn make(self, relay: Relay) -> Result<LinkEnd> {
        let Self { transport, setup, direction, time_limit } = self;
        let making = async {
            match direction {
                Direction::Send => transport.outlet(&setup, relay).await.map(LinkEnd::Out),
                Direction::Receive => transport.inlet(&setup, relay).await.map(LinkEnd::In),
            }
        };
        tokio::time::timeout(time_limit, making)
            .await
            .map_err(|_| error!(Timeout, "it made no link within {time_limit:.0?}"))?
    }
}
