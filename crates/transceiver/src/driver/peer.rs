//! The tasks that dial control connections, watch over them while the poller reads them, and close them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::session::{Direction, PeerId, rank_name};
use disagg_core::topology::{InstanceId, RankId};
use disagg_core::wire::Message;
use disagg_core::{Error, Latch};
use disagg_transport::pipeline::Control;
use disagg_transport::{Relay, drop_aside};

use super::control::PeerControl;
use super::handshake::{self, Established};
use super::link::Link;
use super::meters::PeerMeters;
use super::outbox::Outbox;
use super::reader::Reading;
use super::watchdog::Watchdog;
use super::{CLOSING_TIMEOUT, Driver};

/// A peer that leaves closes its link too, and its last messages may arrive a moment after we have seen that.
const LAST_WORDS: Duration = Duration::from_millis(50);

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

pub(super) async fn dial(driver: Arc<Driver>, id: PeerId, endpoint: String, expected: (InstanceId, RankId)) {
    match handshake::dial(&driver, &endpoint, expected).await {
        Ok(established) => serve(driver, id, established).await,
        Err(error) => driver.step(|node| {
            node.on_disconnected(id, &error.context(rank_name(Direction::Send, expected.1, &endpoint)))
        }),
    }
}

pub(super) async fn serve(driver: Arc<Driver>, id: PeerId, established: Established) {
    let Established { incoming, outbox, pairing, end, transfer_timeout } = established;
    let socket = driver.open_socket();
    let outbox = Arc::new(outbox);
    let meters = Arc::new(driver.meters.peer(&pairing));
    let control = Arc::new(PeerControl {
        driver: Arc::downgrade(&driver),
        id,
        name: pairing.name.clone(),
        outbox: Arc::downgrade(&outbox),
        meters: meters.clone(),
    });
    let (end, bridge) = end.unzip();
    let bridge = bridge.unwrap_or_else(|| Relay::pair().0);
    let peer = Arc::new(Peer {
        outbox,
        link: Link::new(end, driver.resources.clone(), control.clone()),
        watchdog: Watchdog::new(transfer_timeout),
        closing: Latch::default(),
        meters,
    });
    driver.step_state(|state| {
        state.peers.insert(id, peer.clone());
        state.node.on_connected(id, pairing);
    });
    let reading =
        Reading::start(&driver.poller, incoming, &peer, control.clone(), Box::new(bridge.forwarder()));
    if let Err(error) = &reading {
        control.fail(error.clone());
    }
    tokio::select! {
        biased;
        () = peer.closing.wait() => {}
        () = relay(bridge, &peer.outbox) => {}
        error = await_break(&driver, &peer.link) => control.fail(error),
        error = peer.watchdog.watch(|| peer.link.position(), || peer.link.probe()) => {
            tracing::warn!("{}: {error}", control.name);
            control.fail(error);
        }
    }
    let fence = peer.link.fence();
    let _ = tokio::time::timeout(CLOSING_TIMEOUT, peer.outbox.drain()).await;
    // This stops our chunks and closes the socket, which a sender must see before it lets go of our pages.
    // Unmapping a pool or a ring can wait on the device, so it is kept off the thread that sends the heartbeats.
    drop_aside((reading, peer, socket));
    if let Some(fence) = fence {
        driver.resources.runtime.clone().spawn(await_fence(driver, id, fence));
    }
}

/// Sends on what our end of the link tells the other. It never resolves.
async fn relay(mut bridge: Relay, outbox: &Outbox) {
    while let Some(bytes) = bridge.receive_bytes().await {
        outbox.send(Message::Relay(bytes));
    }
    std::future::pending().await
}

async fn await_break(driver: &Arc<Driver>, link: &Link) -> Error {
    let error = link.broken().await;
    // An idle receiver has nothing to hear, and its next request must find the link gone.
    let is_idle_receiver = matches!(link, Link::In(_)) && driver.step(|node| node.census().receiving == 0);
    if !is_idle_receiver {
        tokio::time::sleep(LAST_WORDS).await;
    }
    error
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
