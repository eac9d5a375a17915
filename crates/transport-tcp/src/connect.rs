//! Opens a link's streams. The receiver dials, as it did for the control connection, so only the context
//! side needs open ports.

use std::io;

use disagg_core::{Result, ensure};
use disagg_transport::{LinkSetup, Relay, Token, listen};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::broken;

/// Connections that have not shown the token yet, beyond the link's own.
const MAX_STRANGERS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Invitation {
    port: u16,
    token: Token,
}

/// Listens just until every lane has come.
pub(crate) async fn accept(setup: &LinkSetup, relay: Relay) -> Result<Vec<TcpStream>> {
    let listener = TcpListener::from_std(listen(setup.local_ip, setup.ports.clone())?).map_err(broken)?;
    let token = Token::random()?;
    relay.send(&Invitation { port: listener.local_addr().map_err(broken)?.port(), token })?;
    let mut lanes: Vec<_> = (0..setup.ring.lanes).map(|_| None).collect();
    let mut arrivals = JoinSet::new();
    while lanes.iter().any(Option::is_none) {
        tokio::select! {
            accepted = listener.accept() => {
                ensure!(arrivals.len() < lanes.len() + MAX_STRANGERS, Exhausted, "too many strangers on a tcp data port");
                arrivals.spawn(introduce(accepted.map_err(broken)?.0, token));
            }
            Some(arrival) = arrivals.join_next() => {
                if let Ok(Ok((lane, stream))) = arrival && let Some(place) = lanes.get_mut(lane) {
                    *place = Some(stream);
                }
            }
        }
    }
    Ok(lanes.into_iter().flatten().collect())
}

async fn introduce(mut stream: TcpStream, token: Token) -> io::Result<(usize, TcpStream)> {
    let mut shown = [0; 16];
    stream.read_exact(&mut shown).await?;
    if !token.matches(shown) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_nodelay(true)?;
    Ok((stream.read_u8().await?.into(), stream))
}

pub(crate) async fn dial(setup: &LinkSetup, mut relay: Relay) -> Result<Vec<TcpStream>> {
    let Invitation { port, token } = relay.receive().await?;
    let mut streams = Vec::new();
    for lane in 0..setup.ring.lanes {
        let mut stream = TcpStream::connect((setup.peer_ip, port)).await.map_err(broken)?;
        stream.write_all(&[&token.0[..], &[lane as u8]].concat()).await.map_err(broken)?;
        streams.push(stream);
    }
    Ok(streams)
}
