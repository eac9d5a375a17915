//! Answers what arrives at the rank's port.

use std::net::SocketAddr;
use std::sync::Arc;

use disagg_core::{Node, Result};
use disagg_transport::entrance::{Listener, Stranger};
use tokio::net::TcpStream;

use super::{Driver, OpenSocket, handshake, peer};

pub(super) async fn accept(driver: Arc<Driver>, mut listener: Listener, socket: OpenSocket) {
    loop {
        let accepted = tokio::select! {
            () = driver.stopping.wait() => break,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, from, stranger)) => _ = tokio::spawn(answer(driver.clone(), stream, from, stranger)),
            Err(cause) => tracing::warn!("cannot accept a connection: {cause}"),
        }
    }
    drop((listener, socket));
}

async fn answer(driver: Arc<Driver>, stream: TcpStream, from: SocketAddr, stranger: Stranger) {
    let served = async {
        let admitted = stranger.introduce(handshake::admit(&driver, stream)).await?;
        let Some((connection, theirs)) = admitted else { return Result::Ok(()) };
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
