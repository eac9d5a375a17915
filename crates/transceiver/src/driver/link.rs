//! Finds the best transport that works between two ranks, by trying each in turn.

use std::sync::Arc;

use disagg_core::session::{Direction, LinkFacts};
use disagg_core::wire::{LinkOffer, LinkStep};
use disagg_core::{Result, error};
use disagg_transport::pipeline::{Control, Receiver, Resources, Sender};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport};
use tokio::task::JoinSet;

use super::Driver;
use super::connection::Connection;

/// Our end of a new link.
pub(super) enum End {
    Out(Box<dyn Outlet>),
    In(Box<dyn Inlet>),
}

/// An end with its pipeline. Ranks that share no data have none.
pub(super) enum Link {
    None,
    Out(Sender),
    In(Receiver),
}

impl Link {
    pub fn new(end: Option<End>, resources: Resources, control: Arc<dyn Control>) -> Self {
        match end {
            None => Self::None,
            Some(End::Out(outlet)) => Self::Out(Sender::new(outlet, resources, control)),
            Some(End::In(inlet)) => Self::In(Receiver::new(inlet, resources, control)),
        }
    }

    /// Stops the readers now. The future resolves once the sender cannot reach our pages.
    pub fn fence(&self) -> Option<impl Future<Output = ()> + use<>> {
        if let Self::In(receiver) = self { Some(receiver.fence()) } else { None }
    }

    pub fn sender(&self) -> Option<&Sender> {
        if let Self::Out(sender) = self { Some(sender) } else { None }
    }
}

/// The outer result is the connection's. The inner one is the link's, and fails at both ends or neither.
pub(super) async fn negotiate(
    driver: &Driver,
    connection: &mut Connection,
    direction: Direction,
) -> Result<Result<(End, LinkFacts)>> {
    let (device, settings) = (driver.resources.engine.device(), &driver.settings);
    let transports = driver.transports.iter().map(|transport| transport.name().into()).collect();
    let ours = LinkOffer {
        transports,
        on_gpu: device.is_gpu(),
        direct: !settings.force_staging,
        ring: settings.ring(),
    };
    connection.outbox.send(&ours);
    let theirs: LinkOffer = connection.receive().await?;

    let mut setup = LinkSetup::new(driver.resources.pools.clone(), device, ours.ring.meet(theirs.ring)?);
    (setup.peer_on_gpu, setup.allow_direct) = (theirs.on_gpu, ours.direct && theirs.direct);
    (setup.local_ip, setup.peer_ip, setup.ports) =
        (connection.local_ip, connection.peer_ip, settings.ports.clone());
    let (sender, receiver) = if direction == Direction::Send { (&ours, &theirs) } else { (&theirs, &ours) };
    let mut common: Vec<_> = driver
        .transports
        .iter()
        .filter(|ours| theirs.transports.iter().any(|name| name == ours.name()))
        .collect();
    common.sort_by_key(|transport| receiver.transports.iter().position(|name| name == transport.name()));

    let mut failures = Vec::new();
    for transport in common {
        match attempt(driver, connection, transport.clone(), setup.clone(), direction).await? {
            Ok(end) => {
                let profile = match &end {
                    End::Out(outlet) => outlet.profile(),
                    End::In(inlet) => inlet.profile(),
                };
                let facts = profile.facts(transport.name(), &setup);
                failures
                    .iter()
                    .for_each(|failure| tracing::info!("using {} instead of {failure}", facts.transport));
                return Ok(Ok((end, facts)));
            }
            Err(error) => failures.push(error.context(transport.name()).to_string()),
        }
    }
    Ok(Err(match failures.is_empty() {
        true => error!(
            Mismatch,
            "the transports are {:?} on the context side and {:?} on the generation side",
            sender.transports,
            receiver.transports
        ),
        false => error!(Unavailable, "{}", failures.join("; ")),
    }))
}

/// Each end sends exactly one verdict and reads up to the other's, so both are in step for the next attempt.
async fn attempt(
    driver: &Driver,
    connection: &mut Connection,
    transport: Arc<dyn Transport>,
    setup: LinkSetup,
    direction: Direction,
) -> Result<Result<End>> {
    let ((mut relay, mut bridge), outbox) = (Relay::pair(), connection.outbox.clone());
    // It runs where the link's sockets will be used, and is aborted when the set is dropped.
    let mut making = JoinSet::new();
    let make = async move {
        match direction {
            Direction::Send => transport.outlet(&setup, &mut relay).await.map(End::Out),
            Direction::Receive => transport.inlet(&setup, &mut relay).await.map(End::In),
        }
    };
    making.spawn_on(make, &driver.resources.runtime);
    let (mut ours, mut theirs) = (None, None);
    loop {
        let conclude = |result: Result<End>| {
            outbox.send(
                &result.as_ref().map_or_else(|error| LinkStep::Failed(error.clone()), |_| LinkStep::Ready),
            );
            Some(result)
        };
        tokio::select! {
            biased;
            Some(bytes) = bridge.receive_bytes(), if ours.is_none() => outbox.send(&LinkStep::Relay(bytes)),
            Some(made) = making.join_next(), if ours.is_none() => {
                // Its last messages may have been queued since the bridge was asked.
                while let Some(bytes) = bridge.receive_bytes().await {
                    outbox.send(&LinkStep::Relay(bytes));
                }
                ours = conclude(made.unwrap_or_else(|cause| Err(error!(Device, "the transport stopped: {cause}"))));
            }
            step = connection.receive(), if theirs.is_none() => match step? {
                LinkStep::Relay(bytes) => _ = bridge.send_bytes(bytes),
                LinkStep::Ready => theirs = Some(Ok(())),
                LinkStep::Failed(error) => {
                    ours = ours.or_else(|| conclude(Err(error.clone())));
                    theirs = Some(Err(error));
                }
            },
        }
        if let Some(theirs) = &theirs
            && let Some(ours) = ours.take()
        {
            return Ok(ours.and_then(|end| theirs.clone().map(|()| end)));
        }
    }
}
