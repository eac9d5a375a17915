//! What the two ends of a link need to find each other.

use std::io::ErrorKind::AddrInUse;
use std::net::{IpAddr, TcpListener};
use std::ops::RangeInclusive;

use disagg_core::{Result, error, wire};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

/// A transport needs a few messages at a time.
const RELAY_MESSAGES: usize = 64;

/// Carries addresses, keys and the like to the other end, over the control connection, for as long as that lives.
/// What an end sends once it is made waits until the other is made too.
pub struct Relay {
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: mpsc::Receiver<Vec<u8>>,
}

impl Relay {
    /// Two ends that talk to each other.
    pub fn pair() -> (Self, Self) {
        let ((a_out, b_in), (b_out, a_in)) = (mpsc::channel(RELAY_MESSAGES), mpsc::channel(RELAY_MESSAGES));
        (Self { outgoing: a_out, incoming: a_in }, Self { outgoing: b_out, incoming: b_in })
    }

    /// Sends a value.
    ///
    /// # Errors
    /// If the other end has given up, or has 64 messages unread.
    pub fn send(&self, value: &impl Serialize) -> Result<()> {
        self.send_bytes(wire::to_body(value)?)
    }

    /// Waits for the other end's next value.
    ///
    /// # Errors
    /// If it has given up, or the value is no `T`.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        wire::decode(&self.receive_bytes().await.ok_or_else(|| error!(PeerLost, "the other end gave up"))?)
    }

    /// [`send`](Self::send), for whoever forwards a relay's messages.
    ///
    /// # Errors
    /// The same.
    pub fn send_bytes(&self, bytes: Vec<u8>) -> Result<()> {
        self.outgoing.try_send(bytes).map_err(|_| error!(PeerLost, "the other end does not listen"))
    }

    /// [`receive`](Self::receive), for whoever forwards a relay's messages. It is cancel-safe.
    pub async fn receive_bytes(&mut self) -> Option<Vec<u8>> {
        self.incoming.recv().await
    }

    /// The same, if one is waiting.
    pub fn try_receive_bytes(&mut self) -> Option<Vec<u8>> {
        self.incoming.try_recv().ok()
    }
}

/// A secret that ties a data connection to the handshake in which it was relayed. It is never printed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Token(pub [u8; 16]);

impl Token {
    /// A new one.
    ///
    /// # Errors
    /// If the system has no randomness.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|cause| error!(Device, "no random numbers: {cause}"))?;
        Ok(Self(bytes))
    }

    /// Whether `shown` is this token. It is compared as one word, so the time taken gives nothing away.
    pub fn matches(&self, shown: [u8; 16]) -> bool {
        u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(shown) == 0
    }
}

/// A number that no other process will draw, to name a socket or an incarnation.
///
/// # Errors
/// If the system has no randomness.
pub fn random_id() -> Result<u64> {
    Token::random().map(|token| u128::from_ne_bytes(token.0) as u64)
}

/// A non-blocking listener on the first free port of `ports`; on any port for `0..=0`.
///
/// # Errors
/// If all are taken, or the address is not this host's.
pub fn listen(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<TcpListener> {
    for port in ports.clone() {
        match TcpListener::bind((ip, port))
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        {
            Err(cause) if cause.kind() == AddrInUse => {}
            bound => {
                return bound
                    .map_err(|cause| error!(Unavailable, "cannot listen on {ip} port {port}: {cause}"));
            }
        }
    }
    Err(error!(Exhausted, "no port from {} to {} is free on {ip}", ports.start(), ports.end()))
}
