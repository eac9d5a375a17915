//! Opens a control connection: its channel, greetings, and then a link.

use std::net::SocketAddr;
use std::time::Duration;

use disagg_core::session::{Direction, Pairing, RankIdentity};
use disagg_core::topology::{Member, RankId};
use disagg_core::wire::channel::{Capabilities, Handshake, Party, Role};
use disagg_core::wire::{Greeting, Hello};
use disagg_core::{Result, ensure, error};
use disagg_memory::Mailbox;
use disagg_transport::entrance::Greeted;
use disagg_transport::{handshake_randomness, sockets};
use tokio::net::TcpStream;

use super::Driver;
use super::connection::{Connection, lost};
use super::negotiation::{Chosen, Negotiation, Wish};
use super::outbox::Outbox;
use super::reader::Incoming;
use crate::settings::address;

/// A connection whose handshake has ended, in a refusal or not.
pub(super) struct Established {
    pub incoming: Incoming,
    pub outbox: Outbox,
    pub pairing: Pairing,
    pub link: Option<Chosen>,
    /// Whether it is to take the place of a connection with a slower link.
    pub is_upgrade: bool,
    /// Whether it has no link for a reason that may pass.
    pub is_worth_another_try: bool,
    /// The shorter of the two ends'.
    pub transfer_timeout: Duration,
}

pub(super) async fn discover(driver: &Driver, endpoint: &str) -> Result<Greeting> {
    let discovering = async {
        let (connection, theirs) = greet(driver, endpoint, &Hello::Discover).await?;
        check_roster(&connection, &theirs)?;
        Ok(theirs)
    };
    driver.backoff.run(endpoint, within_deadline(driver, discovering)).await
}

/// The loopback address of a rank on another host would lead us to ourselves, or to a neighbour.
fn check_roster(connection: &Connection, theirs: &Greeting) -> Result<()> {
    let is_here =
        connection.peer_ip.to_canonical().is_loopback() || connection.peer_ip == connection.local_ip;
    for rank in (0..).map(RankId) {
        let Some(Member { endpoint, .. }) = theirs.roster.member(rank) else { break };
        ensure!(
            is_here || !address::is_loopback(endpoint),
            Invalid,
            "its rank {rank} advertises {endpoint}, which only its own host can dial; set its bind or advertise to that \
             host's address"
        );
    }
    Ok(())
}

pub(super) async fn dial(
    driver: &Driver,
    endpoint: &str,
    expected: RankIdentity,
    wish: Wish,
) -> Result<Established> {
    driver.failures.pause(endpoint).await;
    let dialling = async {
        let (connection, theirs) = greet(driver, endpoint, &Hello::Pair(driver.greeting.clone())).await?;
        ensure!(theirs.identity() == expected, PeerLost, "another rank answers there; it has restarted");
        pair(driver, connection, Direction::Receive, &theirs, wish).await
    };
    driver.backoff.run(endpoint, within_deadline(driver, dialling)).await
}

/// Learns who has dialled; `None` if it only wanted our greeting, or is a data connection and has gone to its link.
pub(super) async fn admit(driver: &Driver, stream: TcpStream) -> Result<Option<(Connection, Greeting)>> {
    within_deadline(driver, async {
        let Some(Greeted { stream, their_preamble }) = driver.entrance.sort(stream).await? else {
            return Ok(None);
        };
        let party = party(driver, Role::Listener, &driver.greeting.member()?.endpoint, &stream).await?;
        let handshake = Handshake::after_preambles(party, handshake_randomness()?, their_preamble);
        let mut connection = Connection::open(stream, handshake).await?;
        let hello = connection.receive().await?;
        connection.send(&driver.greeting);
        match hello {
            Hello::Discover => {
                connection.drain().await?;
                Ok(None)
            }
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
    within_deadline(driver, pair(driver, connection, Direction::Send, theirs, Wish::AnyLink)).await
}

async fn greet(driver: &Driver, endpoint: &str, hello: &Hello) -> Result<(Connection, Greeting)> {
    driver.settings.allowed_endpoints.check(endpoint)?;
    let stream = connect(endpoint).await?;
    let party = party(driver, Role::Dialler, endpoint, &stream).await?;
    let mut connection = Connection::open(stream, Handshake::new(party, handshake_randomness()?)).await?;
    connection.send(hello);
    let theirs = connection.receive().await?;
    Ok((connection, theirs))
}

/// What this rank brings to a handshake over `stream`, whose listener is known as `address`.
async fn party(driver: &Driver, role: Role, address: &str, stream: &TcpStream) -> Result<Party> {
    let wants_encryption = driver.settings.encryption.is_wanted_with(stream.peer_addr().map_err(lost)?.ip());
    Ok(Party::new(role, address, driver.secrets.current(&driver.meters).await, wants_encryption))
}

/// Tries each address of `endpoint` in turn.
async fn connect(endpoint: &str) -> Result<TcpStream> {
    let addresses = tokio::net::lookup_host(endpoint).await;
    let mut connected = Err(error!(PeerLost, "its name has no address"));
    for address in addresses.map_err(|cause| error!(PeerLost, "its name does not resolve: {cause}"))? {
        connected = connect_to(address).await;
        if connected.is_ok() {
            break;
        }
    }
    connected
}

async fn connect_to(address: SocketAddr) -> Result<TcpStream> {
    address::check_destination(address)?;
    let hint = if address.ip().is_loopback() {
        "; a rank on another host needs a cluster secret, and must set bind"
    } else {
        ""
    };
    sockets::connect(address)
        .await
        .map_err(|cause| error!(PeerLost, "cannot connect to {address}: {cause}{hint}"))
}

async fn pair(
    driver: &Driver,
    mut connection: Connection,
    direction: Direction,
    theirs: &Greeting,
    wish: Wish,
) -> Result<Established> {
    let mut pairing = Pairing::new(direction, &driver.greeting, theirs)?;
    pairing.terms = connection.terms();
    let mut link = None;
    let mut mailbox = None;
    let mut is_upgrade = false;
    let mut is_worth_another_try = false;
    let mut transfer_timeout = driver.settings.transfer_timeout;
    if pairing.needs_link() {
        let negotiation = Negotiation::open(driver, &mut connection, &pairing, wish).await?;
        transfer_timeout = negotiation.transfer_timeout();
        is_upgrade = negotiation.is_upgrade();
        match negotiation.run(&mut connection).await? {
            Ok(chosen) => {
                let facts = &chosen.made.verdict.facts;
                let secrecy = if facts.is_encrypted { "encrypted" } else { "not encrypted" };
                tracing::info!("the link to {} is over {}, and {secrecy}", pairing.name, facts.transport);
                if let Some(reason) = &facts.fallback {
                    driver.meters.fallback(&pairing.name, &facts.transport, reason);
                }
                if let Some(region) = &chosen.made.end.profile().mailbox
                    && pairing.terms.capabilities.has(Capabilities::MAILBOX)
                {
                    mailbox = Some(Mailbox::new(region, direction == Direction::Send)?);
                }
                pairing.link = Ok(facts.clone());
                link = Some(chosen);
            }
            Err(refusal) => {
                is_worth_another_try = refusal.may_pass;
                pairing.link =
                    Err(refusal.reason.context(format_args!("no transport reaches {}", pairing.name)));
            }
        }
    }
    match &pairing.link {
        Ok(link) => tracing::debug!("connected to {} over {} {}", pairing.name, link.transport, link.lanes),
        Err(refusal) if is_upgrade => tracing::debug!("found no better link: {refusal}"),
        Err(refusal) => tracing::warn!("refused: {refusal}"),
    }
    let (incoming, outbox) = connection.into_open(mailbox, driver).await?;
    Ok(Established { incoming, outbox, pairing, link, is_upgrade, is_worth_another_try, transfer_timeout })
}

async fn within_deadline<T>(driver: &Driver, handshake: impl Future<Output = Result<T>>) -> Result<T> {
    let timeout = driver.settings.connect_timeout;
    tokio::time::timeout(timeout, handshake).await.map_err(|_| {
        error!(
            PeerLost,
            "the handshake did not end within {timeout:?}; check that no firewall blocks the port"
        )
    })?
}
