//! Finds the best transport that works between two ranks, by trying each in turn.

use std::cmp::min_by_key;
use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_core::session::{Direction, LinkFacts, Path};
use disagg_core::wire::{LinkOffer, LinkStep};
use disagg_core::{Error, ErrorKind, Result, error};
use disagg_transport::{LinkSetup, Relay, Transport};
use tokio::task::JoinSet;

use super::Driver;
use super::connection::Connection;
use super::link::LinkEnd;

pub(super) struct Made {
    pub end: LinkEnd,
    pub facts: LinkFacts,
    /// The driver's side of the end's relay.
    pub bridge: Relay,
}

/// What the two ends can do.
pub(super) struct Offers {
    ours: LinkOffer,
    theirs: LinkOffer,
}

impl Offers {
    /// The shorter of the two ends'.
    pub fn transfer_timeout(&self) -> Duration {
        let timeouts = [self.ours.timeout_ms, self.theirs.timeout_ms];
        timeouts.into_iter().flatten().min().map_or(Duration::MAX, Duration::from_millis)
    }
}

pub(super) async fn exchange_offers(driver: &Driver, connection: &mut Connection) -> Result<Offers> {
    let settings = &driver.settings;
    let ours = LinkOffer {
        transports: driver.transports().iter().map(|transport| transport.name().into()).collect(),
        named: !settings.transports.is_empty(),
        strict: settings.strict,
        on_gpu: driver.resources.engine.device().is_gpu(),
        direct: !settings.force_staging,
        ring: settings.ring(),
        timeout_ms: settings.transfer_timeout.as_millis().try_into().ok(),
    };
    connection.send(&ours);
    Ok(Offers { ours, theirs: connection.receive().await? })
}

/// The outer result is the connection's. The inner one is the link's, and fails at both ends or neither.
pub(super) async fn negotiate(
    driver: &Driver,
    connection: &mut Connection,
    direction: Direction,
    Offers { ours, theirs }: Offers,
) -> Result<Result<Made>> {
    let device = driver.resources.engine.device();
    let settings = &driver.settings;
    let mut setup = LinkSetup::new(driver.resources.pools.clone(), device, ours.ring.meet(theirs.ring)?);
    setup.peer_on_gpu = theirs.on_gpu;
    setup.allow_direct = ours.direct && theirs.direct;
    setup.local_ip = connection.local_ip;
    setup.peer_ip = connection.peer_ip;
    setup.ports = settings.ports.clone();
    setup.named = ours.named && theirs.named;
    setup.entrance = Some(driver.entrance.clone());
    let (sender, receiver) = if direction == Direction::Send { (&ours, &theirs) } else { (&theirs, &ours) };
    let transports = driver.transports();
    let mut common: Vec<_> =
        transports.iter().filter(|ours| theirs.transports.iter().any(|name| name == ours.name())).collect();
    common.sort_by_key(|transport| receiver.transports.iter().position(|name| name == transport.name()));
    if common.is_empty() {
        return Ok(Err(error!(
            Mismatch,
            "the transports are {:?} on the context side and {:?} on the generation side",
            sender.transports,
            receiver.transports
        )));
    }

    let strict = ours.strict || theirs.strict;
    let mut passed = Vec::new();
    let start = Instant::now();
    let count = common.len();
    for (index, transport) in common.into_iter().enumerate() {
        // One that hangs must leave time for the next, and one that is last, time to be named.
        let left = settings.connect_timeout.saturating_sub(start.elapsed());
        let limit = if index + 1 < count { left / 2 } else { left * 9 / 10 };
        let judge = |end: &LinkEnd| {
            let facts = judge(
                end.profile().facts(transport.name(), &setup),
                &setup,
                ours.named || theirs.named,
                &passed,
            );
            match &facts.fallback {
                Some(reason) if strict => Err(error!(Mismatch, "strict mode refuses a fallback: {reason}")),
                _ => Ok(facts),
            }
        };
        match attempt(driver, connection, transport.clone(), setup.clone(), direction, limit, judge).await? {
            Ok(made) => return Ok(Ok(made)),
            Err(error) => passed.push(error.context(transport.name())),
        }
        if strict && passed.iter().any(is_failure) {
            return Ok(Err(error!(Unavailable, "{}; strict mode tries nothing slower", list(&passed))));
        }
    }
    Ok(Err(error!(Unavailable, "{}", list(&passed))))
}

/// Beside what the transport says itself, a link is a fallback if a better one applied but failed, or if `auto`
/// found nothing that keeps the bytes on the GPUs.
fn judge(mut facts: LinkFacts, setup: &LinkSetup, chosen_by_user: bool, passed: &[Error]) -> LinkFacts {
    let name = &facts.transport;
    let failures = Vec::from_iter(passed.iter().filter(|error| is_failure(error)).cloned());
    let leaves_gpus = setup.device.is_gpu() && setup.peer_on_gpu && facts.staged == Path::HostStaged;
    let fallback = if !failures.is_empty() {
        Some(format!("{name} is used instead of {}", list(&failures)))
    } else if leaves_gpus && facts.direct.is_none() && !chosen_by_user && facts.fallback.is_none() {
        Some(format!("{name} stages GPU memory through the host; {}", list(passed)))
    } else {
        None
    };
    let reasons: Vec<_> = fallback.into_iter().chain(facts.fallback.clone()).collect();
    facts.fallback = (!reasons.is_empty()).then(|| reasons.join("; "));
    facts
}

fn is_failure(error: &Error) -> bool {
    error.kind() != ErrorKind::Unavailable
}

fn list(errors: &[Error]) -> String {
    errors.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")
}

/// Each end sends exactly one verdict and reads up to the other's, so both are in step for the next attempt.
async fn attempt(
    driver: &Driver,
    connection: &mut Connection,
    transport: Arc<dyn Transport>,
    setup: LinkSetup,
    direction: Direction,
    limit: Duration,
    judge: impl Fn(&LinkEnd) -> Result<LinkFacts>,
) -> Result<Result<Made>> {
    let (relay, mut bridge) = Relay::pair();
    // It runs where the link's sockets will be used, and is aborted when the set is dropped.
    let mut making = JoinSet::new();
    let make = async move {
        match direction {
            Direction::Send => transport.outlet(&setup, relay).await.map(LinkEnd::Out),
            Direction::Receive => transport.inlet(&setup, relay).await.map(LinkEnd::In),
        }
    };
    let make = async move {
        tokio::time::timeout(limit, make)
            .await
            .map_err(|_| error!(Timeout, "it made no link within {limit:.0?}"))?
    };
    making.spawn_on(make, &driver.resources.runtime);
    let conclude = |connection: &mut Connection, result: Result<(LinkFacts, LinkEnd)>| {
        connection
            .send(&result.as_ref().map_or_else(|error| LinkStep::Failed(error.clone()), |_| LinkStep::Ready));
        Some(result)
    };
    let mut ours = None;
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
                LinkStep::Ready => theirs = Some(Ok(())),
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
                (Ok((facts, end)), Ok(())) => Ok(Made { end, facts, bridge }),
                // Both ends must draw one conclusion, and a failure may only be the echo of a refusal.
                (Err(ours), Err(theirs)) => Err(min_by_key(ours, theirs, |error| {
                    (is_failure(error), error.kind() == ErrorKind::PeerLost)
                })),
                (Err(error), _) | (_, Err(error)) => Err(error),
            });
        }
    }
}
