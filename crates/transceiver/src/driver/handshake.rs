//! Opens a control connection: versions, the secret, greetings, and then a link.

use disagg_core::session::{Direction, Pairing};
use disagg_core::topology::{InstanceId, RankId};
use disagg_core::wire::{Greeting, Hello, Proof, Transcript};
use disagg_core::{Result, ensure, error};
use disagg_memory::Mailbox;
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
    let discovering = async { Ok(greet(driver, endpoint, &Hello::Discover).await?.1) };
    driver.backoff.run(endpoint, within_deadline(driver, discovering)).await
}

pub(super) async fn dial(
    driver: &Driver,
    endpoint: &str,
    expected: (InstanceId, RankId),
) -> Result<Established> {
    let dialling = async {
        let (connection, theirs) = greet(driver, endpoint, &Hello::Pair(driver.greeting.clone())).await?;
        ensure!(
            (theirs.roster.instance(), theirs.rank) == expected,
            PeerLost,
            "another rank answers there; it has restarted"
        );
        pair(driver, connection, Direction::Receive, &theirs).await
    };
    driver.backoff.run(endpoint, within_deadline(driver, dialling)).await
}

/// Learns who has dialled; `None` if it only wanted our greeting.
pub(super) async fn admit(driver: &Driver, stream: TcpStream) -> Result<Option<(Connection, Greeting)>> {
    within_deadline(driver, async {
        let (mut connection, listener, dialler) = Connection::open(stream).await?;
        let transcript = Transcript { dialler, listener, address: &driver.greeting.member()?.endpoint };
        let answer = transcript.answer(&driver.secrets, &connection.receive().await?);
        connection.outbox.send(&answer);
        connection.trust(answer.map(drop))?;
        let hello = connection.receive().await?;
        connection.outbox.send(&driver.greeting);
        match hello {
            Hello::Discover => connection.outbox.drain().await.map(|()| None),
            Hello::Pair(theirs) => Ok(Some((connection, theirs))),
        }
    })
    .await
}

pub(super) async fn answer(
    driver: &Driver,
    connection: Connection,
    theirs: &Greeting,
) -> Result<Established> {
    within_deadline(driver, pair(driver, connection, Direction::Send, theirs)).await
}

async fn greet(driver: &Driver, endpoint: &str, hello: &Hello) -> Result<(Connection, Greeting)> {
    driver.settings.allowed_endpoints.check(endpoint)?;
    let (mut connection, dialler, listener) =
        Connection::open(TcpStream::connect(endpoint).await.map_err(lost)?).await?;
    let transcript = Transcript { dialler, listener, address: endpoint };
    connection.outbox.send(&transcript.open(&driver.secrets));
    let answer: Result<Proof> = connection.receive().await?;
    connection.trust(answer.and_then(|proof| transcript.close(&driver.secrets, &proof)))?;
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
                facts
                    .fallback
                    .iter()
                    .for_each(|reason| driver.meters.fallback(&pairing.name, &facts.transport, reason));
                if let Some(region) = &made.profile().mailbox {
                    connection
                        .switch_to(Mailbox::new(region, direction == Direction::Send)?, driver.busy.clone())
                        .await?;
                }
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
