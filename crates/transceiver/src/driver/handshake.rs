//! Opens a control connection: versions, greetings, and then a link.

use disagg_core::session::{Direction, Pairing};
use disagg_core::topology::{InstanceId, RankId};
use disagg_core::wire::{Greeting, Hello};
use disagg_core::{Result, ensure, error};
use disagg_transport::Relay;
use tokio::net::TcpStream;

use super::Driver;
use super::connection::{Connection, lost};
use super::link::End;
use super::negotiation::{Made, negotiate};

/// A connection whose handshake has ended, in a refusal or not.
pub(super) struct Established {
    pub connection: Connection,
    pub pairing: Pairing,
    /// With the driver's side of its relay.
    pub end: Option<(End, Relay)>,
}

pub(super) async fn discover(driver: &Driver, endpoint: &str) -> Result<Greeting> {
    within_deadline(driver, async { Ok(greet(endpoint, &Hello::Discover).await?.1) }).await
}

pub(super) async fn dial(
    driver: &Driver,
    endpoint: &str,
    expected: (InstanceId, RankId),
) -> Result<Established> {
    within_deadline(driver, async {
        let (connection, theirs) = greet(endpoint, &Hello::Pair(driver.greeting.clone())).await?;
        ensure!(
            (theirs.roster.instance(), theirs.rank) == expected,
            PeerLost,
            "another rank answers there; it has restarted"
        );
        pair(driver, connection, Direction::Receive, &theirs).await
    })
    .await
}

/// `None` if the peer only wanted our greeting.
pub(super) async fn answer(driver: &Driver, stream: TcpStream) -> Result<Option<Established>> {
    within_deadline(driver, async {
        let mut connection = Connection::open(stream).await?;
        let hello = connection.receive().await?;
        connection.outbox.send(&driver.greeting);
        match hello {
            Hello::Discover => connection.outbox.drain().await.map(|()| None),
            Hello::Pair(theirs) => pair(driver, connection, Direction::Send, &theirs).await.map(Some),
        }
    })
    .await
}

async fn greet(endpoint: &str, hello: &Hello) -> Result<(Connection, Greeting)> {
    let mut connection = Connection::open(TcpStream::connect(endpoint).await.map_err(lost)?).await?;
    connection.outbox.send(hello);
    let theirs = connection.receive().await?;
    Ok((connection, theirs))
}

async fn pair(
    driver: &Driver,
    mut connection: Connection,
    direction: Direction,
    theirs: &Greeting,
) -> Result<Established> {
    let (mut pairing, mut end) = (Pairing::new(direction, &driver.greeting, theirs)?, None);
    if pairing.needs_link() {
        match negotiate(driver, &mut connection, direction).await? {
            Ok(Made { end: made, facts, bridge }) => {
                facts.fallback.iter().for_each(|reason| driver.fallbacks.note(&pairing.name, reason));
                (end, pairing.link) = (Some((made, bridge)), Ok(facts));
            }
            Err(error) => {
                pairing.link = Err(error.context(format_args!("no transport reaches {}", pairing.name)))
            }
        }
    }
    match &pairing.link {
        Ok(link) => tracing::debug!("connected to {} over {} {}", pairing.name, link.transport, link.lanes),
        Err(refusal) => tracing::warn!("refused: {refusal}"),
    }
    Ok(Established { connection, pairing, end })
}

async fn within_deadline<T>(driver: &Driver, handshake: impl Future<Output = Result<T>>) -> Result<T> {
    let timeout = driver.settings.connect_timeout;
    tokio::time::timeout(timeout, handshake)
        .await
        .map_err(|_| error!(PeerLost, "the handshake did not end within {timeout:?}"))?
}
