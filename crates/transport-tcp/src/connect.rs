//! Opens a link's streams. The receiver dials the port that it dialled for the control connection, so a context rank
//! needs one open port and a generation rank none.

use std::net::SocketAddr;
use std::sync::Arc;

use disagg_core::wire::channel::Key;
use disagg_core::{Result, ensure, error};
use disagg_transport::entrance::{self, Entrance, Listener};
use disagg_transport::{LinkSetup, Relay, Token, listen, random_bytes};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::{Stream, broken};

/// It travels over the control connection, so its keys have that one's secrecy.
#[derive(Serialize, Deserialize)]
struct Invitation {
    port: u16,
    streams: Vec<Pass>,
}

/// What opens one stream.
#[derive(Clone, Serialize, Deserialize)]
struct Pass {
    /// It is shown in the clear, so it admits only one connection.
    token: Token,
    key: Option<Key>,
}

pub(crate) async fn accept(setup: &LinkSetup, relay: Relay) -> Result<Vec<Stream>> {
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

async fn invite(entrance: &Arc<Entrance>, setup: &LinkSetup, relay: Relay) -> Result<Vec<Stream>> {
    let mut passes = Vec::new();
    let mut awaited = Vec::new();
    for _ in 0..setup.ring_for_sockets().streams {
        let arrivals = entrance.expect(1)?;
        let key = if setup.encrypts { Some(Key(random_bytes()?)) } else { None };
        passes.push(Pass { token: arrivals.token(), key });
        awaited.push(arrivals);
    }
    relay.send(&Invitation { port: entrance.port(), streams: passes.clone() })?;
    let sockets = try_join_all(awaited.into_iter().map(async |mut arrivals| arrivals.next().await));
    Ok(streams(sockets.await.map_err(broken)?, &passes))
}

pub(crate) async fn dial(setup: &LinkSetup, mut relay: Relay) -> Result<Vec<Stream>> {
    let Invitation { port, streams: passes } = relay.receive().await?;
    ensure!(
        passes.len() == setup.ring_for_sockets().streams as usize
            && passes.iter().all(|pass| pass.key.is_some() == setup.encrypts),
        Protocol,
        "it invites to other streams than were agreed"
    );
    let address = SocketAddr::new(setup.peer_ip, port);
    let failed = |cause| error!(PeerLost, "cannot open a data connection to {address}: {cause}");
    let sockets = try_join_all(passes.iter().map(|pass| entrance::enter(address, pass.token)));
    Ok(streams(sockets.await.map_err(failed)?, &passes))
}

fn streams(sockets: Vec<TcpStream>, passes: &[Pass]) -> Vec<Stream> {
    sockets.into_iter().zip(passes).map(|(socket, pass)| Stream::new(socket, pass.key.as_ref())).collect()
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
            accepted
                .iter()
                .zip(&dialled)
                .all(|(a, b)| a.socket.peer_addr().unwrap() == b.socket.local_addr().unwrap())
        );
    }

    #[tokio::test]
    async fn a_token_that_was_overheard_admits_no_second_connection() {
        let setup = LinkSetup::new(Arc::new([]), Default::default(), RingShape::new(2, 1, 64));
        let (here, mut there) = Relay::pair();
        let visit = async {
            let Invitation { port, streams } = there.receive().await?;
            let enter = |stream: usize| entrance::enter((setup.peer_ip, port).into(), streams[stream].token);
            let first = enter(0).await?;
            assert!(enter(0).await.is_err());
            Ok([first, enter(1).await?])
        };
        tokio::try_join!(accept(&setup, here), visit).unwrap();
    }

    #[tokio::test]
    async fn a_link_that_may_be_long_has_eight_streams_unless_it_must_be_cheap() {
        for (allows_more_sockets, is_narrow, expected) in
            [(false, false, 2), (true, false, 8), (true, true, 2)]
        {
            let mut setup = LinkSetup::new(Arc::new([]), Default::default(), RingShape::new(2, 1, 64));
            setup.allows_more_sockets = allows_more_sockets;
            setup.is_narrow = is_narrow;
            let (here, there) = Relay::pair();
            let (accepted, dialled) = tokio::try_join!(accept(&setup, here), dial(&setup, there)).unwrap();
            assert_eq!([accepted.len(), dialled.len()], [expected; 2]);
        }
    }

    #[test]
    fn the_messages_are_as_the_golden_file_has_them() {
        let file = include_str!("../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Invitation>(file, "invitation");
    }
}
