//! The tasks that dial control connections, watch over them while the poller reads them, and close them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use disagg_core::session::{Direction, PeerId, RankIdentity, rank_name};
use disagg_core::wire::Message;
use disagg_core::{Error, Latch};
use disagg_transport::pipeline::Control;
use disagg_transport::{Relay, drop_aside};

use super::control::PeerControl;
use super::handshake::{self, Established};
use super::link::Link;
use super::meters::PeerMeters;
use super::negotiation::{Chosen, Wish};
use super::outbox::Outbox;
use super::reader::Reading;
use super::watchdog::Watchdog;
use super::{CLOSING_TIMEOUT, Driver, upgrade};

pub(super) struct Peer {
    pub outbox: Arc<Outbox>,
    pub link: Link,
    pub watchdog: Watchdog,
    pub closing: Latch,
    pub meters: Arc<PeerMeters>,
}

pub(super) async fn discover(driver: Arc<Driver>, endpoint: String) {
    let greeting = handshake::discover(&driver, &endpoint).await;
    let greeting =
        greeting.map_err(|error| error.context(format_args!("the context instance at {endpoint}")));
    driver.step(|node| node.on_discovered(&endpoint, greeting));
}

pub(super) async fn dial(driver: Arc<Driver>, id: PeerId, endpoint: String, expected: RankIdentity) {
    let start = Instant::now();
    let dialled = loop {
        let dialled = handshake::dial(&driver, &endpoint, expected, Wish::AnyLink).await;
        // Requests whose link has broken wait out an outage, and each try takes other cards. A new one fails at once.
        let tries_again = dialled
            .as_ref()
            .is_ok_and(|refused| refused.is_worth_another_try && start.elapsed() < refused.transfer_timeout);
        if !tries_again || !driver.step(|node| node.has_requests_to_resume(id)) {
            break dialled;
        }
    };
    match dialled {
        Ok(established) => serve(driver, id, established).await,
        Err(error) => driver.step(|node| {
            node.on_disconnected(id, &error.context(rank_name(Direction::Send, expected.rank, &endpoint)))
        }),
    }
}

/// [`serve`], in a task of its own.
pub(super) fn spawn_serve(driver: &Arc<Driver>, id: PeerId, established: Established) {
    driver.control.spawn(serve(driver.clone(), id, established));
}

pub(super) async fn serve(driver: Arc<Driver>, id: PeerId, established: Established) {
    let Established { incoming, outbox, pairing, link, is_upgrade, transfer_timeout, .. } = established;
    let socket = driver.open_socket();
    let outbox = Arc::new(outbox);
    let meters = Arc::new(driver.meters.peer(&pairing));
    let pairing = Arc::new(pairing);
    let control = Arc::new(PeerControl {
        driver: Arc::downgrade(&driver),
        id,
        pairing: pairing.clone(),
        outbox: Arc::downgrade(&outbox),
        meters: meters.clone(),
    });
    let (end, bridge, ring_share, worth_retrying) = match link {
        Some(Chosen { made, ring_share, worth_retrying }) => {
            (Some(made.end), made.bridge, Some(ring_share), worth_retrying)
        }
        None => (None, Relay::pair().0, None, Vec::new()),
    };
    let peer = Arc::new(Peer {
        outbox,
        link: Link::new(end, &driver, control.clone()),
        watchdog: Watchdog::new(transfer_timeout),
        closing: Latch::default(),
        meters,
    });
    driver.step_state(|state| {
        state.peers.insert(id, peer.clone());
        state.node.on_connected(id, (*pairing).clone());
        if is_upgrade && pairing.direction == Direction::Receive {
            state.node.prefer(id);
        }
    });
    let reading =
        Reading::start(&driver.poller, incoming, &peer, control.clone(), Box::new(bridge.forwarder()));
    if let Err(error) = &reading {
        control.disconnect(error.clone());
    }
    let chores = async {
        tokio::join!(
            relay(bridge, &peer.outbox),
            async { control.fail(await_break(&peer).await) },
            upgrade::seek(&driver, id, &pairing, worth_retrying),
        );
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = peer.closing.wait() => {}
        () = chores => {}
    }
    peer.link.close();
    // A fence may cost a registration of the pools, so it is raised only for pages that wait for it.
    let needs_fence = driver.step(|node| node.unfenced().contains_key(&id));
    let fence = if needs_fence { peer.link.fence() } else { None };
    let _ = tokio::time::timeout(CLOSING_TIMEOUT, peer.outbox.drain()).await;
    drop(ring_share);
    // This stops our chunks and closes the socket, which a sender must see before it lets go of our pages.
    // Unmapping a pool or a ring can wait on the device, so it is kept off the thread that sends the heartbeats.
    drop_aside((reading, peer, socket));
    if let Some(fence) = fence {
        driver.resources.runtime.clone().spawn(await_fence(driver, id, fence));
    }
}

/// Sends on what our end of the link tells the other.
async fn relay(mut bridge: Relay, outbox: &Outbox) {
    while let Some(bytes) = bridge.receive_bytes().await {
        outbox.send(Message::Relay(bytes));
    }
}

/// Resolves once the transport says that the link is broken, or it has stood still for too long.
async fn await_break(peer: &Peer) -> Error {
    tokio::select! {
        error = peer.link.broken() => error,
        error = peer.watchdog.watch(|| peer.link.position(), || peer.link.probe()) => error,
    }
}

/// A fence may never come, so the link is freed once no page waits for it.
async fn await_fence(driver: Arc<Driver>, id: PeerId, fence: impl Future<Output = ()>) {
    let mut fence = pin!(fence);
    while tokio::time::timeout(CLOSING_TIMEOUT, &mut fence).await.is_err() {
        if !driver.step(|node| node.unfenced().contains_key(&id)) {
            return;
        }
    }
    driver.step(|node| node.on_fenced(id));
}
