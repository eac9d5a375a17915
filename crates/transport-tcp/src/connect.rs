//! Opens a link's streams. The receiver dials, as it did for the control connection, so only the context
//! side needs open ports.

use std::collections::VecDeque;
use std::io;

use disagg_core::Result;
use disagg_transport::{LinkSetup, Relay, Token, listen};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use crate::broken;

/// Connections that have not shown the token yet, beyond the link's own. One more closes the oldest.
const MAX_STRANGERS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Invitation {
    port: u16,
    token: Token,
}

/// Listens just until every stream has come.
pub(crate) async fn accept(setup: &LinkSetup, relay: Relay) -> Result<Vec<TcpStream>> {
    let listener = TcpListener::from_std(listen(setup.local_ip, setup.ports.clone())?).map_err(broken)?;
    let token = Token::random()?;
    relay.send(&Invitation { port: listener.local_addr().map_err(broken)?.port(), token })?;
    let mut streams: Vec<_> = (0..setup.ring.streams).map(|_| None).collect();
    let (mut arrivals, mut strangers) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    while streams.iter().any(Option::is_none) {
        tokio::select! {
            accepted = listener.accept() => {
                strangers.retain(|stranger| !stranger.is_finished());
                if strangers.len() == streams.len() + MAX_STRANGERS {
                    strangers.pop_front().inspect(AbortHandle::abort);
                }
                strangers.push_back(arrivals.spawn(introduce(accepted.map_err(broken)?.0, token)));
            }
            Some(arrival) = arrivals.join_next() => {
                if let Ok(Ok((number, stream))) = arrival && let Some(place) = streams.get_mut(number) {
                    *place = Some(stream);
                }
            }
        }
    }
    Ok(streams.into_iter().flatten().collect())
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
    for number in 0..setup.ring.streams {
        let mut stream = TcpStream::connect((setup.peer_ip, port)).await.map_err(broken)?;
        stream.write_all(&[&token.bytes()[..], &[number as u8]].concat()).await.map_err(broken)?;
        streams.push(stream);
    }
    Ok(streams)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use disagg_transport::RingShape;

    use super::*;

    #[tokio::test]
    async fn strangers_on_the_data_port_do_not_keep_the_peer_out() {
        let setup = LinkSetup::new(Arc::new([]), Default::default(), RingShape::new(2, 1, 64));
        let ((here, mut overheard), (forwarded, there)) = (Relay::pair(), Relay::pair());
        let visit = async {
            let (invitation, mut strangers) = (overheard.receive::<Invitation>().await?, Vec::new());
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
    fn version_1_of_the_messages_still_holds() {
        let file = include_str!("../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Invitation>(file, "invitation");
    }
}
