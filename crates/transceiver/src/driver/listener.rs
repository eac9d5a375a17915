//! Accepts control connections, and keeps strangers from using up the rank.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::{Halt, Node, Result, error};
use tokio::net::{TcpListener, TcpStream};

use super::{Driver, OpenSocket, handshake, peer};

/// Accepting fails when descriptors run out, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Connections that have not said who they are. One more closes the oldest, so strangers cannot lock peers out.
const MAX_HALF_OPEN: usize = 512;

pub(super) async fn accept(driver: Arc<Driver>, listener: TcpListener, socket: OpenSocket) {
    // Each is set by its connection once that is no stranger, or by us to close it.
    let mut half_open = VecDeque::<Halt>::new();
    loop {
        let accepted = tokio::select! {
            () = driver.stopping.wait() => break,
            accepted = listener.accept() => accepted,
        };
        half_open.retain(|over| !over.is_set());
        if accepted.is_err() || half_open.len() == MAX_HALF_OPEN {
            half_open.pop_front().inspect(|oldest| oldest.set());
        }
        match accepted {
            Ok((stream, from)) => {
                let over = Halt::default();
                half_open.push_back(over.clone());
                tokio::spawn(answer(driver.clone(), stream, from, over));
            }
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop((listener, socket));
}

async fn answer(driver: Arc<Driver>, stream: TcpStream, from: SocketAddr, over: Halt) {
    let admitted = tokio::select! {
        admitted = handshake::admit(&driver, stream) => admitted,
        () = over.wait() => Err(error!(Exhausted, "{MAX_HALF_OPEN} later connections are half open too")),
    };
    over.set();
    let served = async {
        let Some((connection, theirs)) = admitted? else { return Result::Ok(()) };
        let id = driver.step(Node::accept)?;
        let established = handshake::answer(&driver, connection, &theirs).await;
        let established =
            established.inspect_err(|error| driver.step(|node| node.on_disconnected(id, error)))?;
        peer::serve(driver.clone(), id, established).await;
        Ok(())
    };
    if let Err(error) = served.await {
        driver.meters.turned_away(from, &error);
    }
}
