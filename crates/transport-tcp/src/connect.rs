//! Opens a link's streams. The receiver dials the port that it dialled for the control connection, so a context rank
//! needs one open port and a generation rank none.

use std::net::SocketAddr;
use std::sync::Arc;

use disagg_core::{Result, error};
use disagg_transport::entrance::{self, Entrance, Listener};
use disagg_transport::{LinkSetup, Relay, Token, listen};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::broken;

#[derive(Serialize, Deserialize)]
struct Invitation {
    port: u16,
    token: Token,
}

pub(crate) async fn accept(setup: &LinkSetup, relay: Relay) -> Result<Vec<TcpStream>> {
    if let Some(entrance) = &setup.entrance {
        return invite(entrance, setup, relay).await;
    }
    // Without a transceiver, the link has a port of its own until every stream has come.
    let listener = Listener::new(listen(setup.local_ip, setup.ports.clone())?)?;
    let entrance = listener.entrance().clone();
    tokio::select! {
        streams = invite(&entrance, setup, relay) => streams,
        error = listener.admit_data() => Err(broken(error)),
    }
}

async fn invite(entrance: &Arc<Entrance>, setup: &LinkSetup, relay: Relay) -> Result<Vec<TcpStream>> {
    let mut arrivals = entrance.expect(setup.ring.streams as usize)?;
    relay.send(&Invitation { port: entrance.port(), token: arrivals.token() })?;
    let mut streams = Vec::new();
    for _ in 0..setup.ring.streams {
        streams.push(arrivals.next().await.map_err(broken)?);
    }
    Ok(streams)
}

pub(crate) async fn dial(setup: &LinkSetup, mut relay: Relay) -> Result<Vec<TcpStream>> {
    let Invitation { port, token } = relay.receive().await?;
    let address = SocketAddr::new(setup.peer_ip, port);
    let failed = |cause| error!(PeerLost, "cannot open a data connection to {address}: {cause}");
    let mut streams = Vec::new();
    // Each is welcomed before the next is dialled, so both ends have them in one order.
    for _ in 0..setup.ring.streams {
        streams.push(entrance::enter(address, token).await.map_err(failed)?);
    }
    Ok(streams)
}

#[cfg(test)]
mod tests {
    use disagg_transport::RingShape;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn strangers_on_the_data_port_do_not_keep_the_peer_out() {
        let setup = LinkSetup::new(Arc::new([]), Default::default(), RingShape::new(2, 1, 64));
        let (here, mut overheard) = Relay::pair();
        let (forwarded, there) = Relay::pair();
        let visit = async {
            let invitation = overheard.receive::<Invitation>().await?;
            let mut strangers = Vec::new();
            for number in 0..200 {
                strangers.push(TcpStream::connect((setup.peer_ip, invitation.port)).await.map_err(broken)?);
                strangers[number].write_all(&[0; 17][..number % 3 * 8]).await.map_err(broken)?;
            }
            forwarded.send(&invitation)?;
            Ok((dial(&setup, there).await?, strangers))
        };
        let (accepted, (dialled, _)) = tokio::try_join!(accept(&setup, here), visit).unwrap();
        assert!(
            accepted.iter().zip(&dialled).all(|(a, b)| a.peer_addr().unwrap() == b.local_addr().unwrap())
        );
    }

    #[test]
    fn the_messages_are_as_the_golden_file_has_them() {
        let file = include_str!("../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Invitation>(file, "invitation");
    }
}
