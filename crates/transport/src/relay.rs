//! How the two ends of a link talk, over the control connection.

use disagg_core::{Result, error, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

/// A transport needs a few messages at a time.
const RELAY_MESSAGES: usize = 64;

/// Carries addresses, keys and the like to the other end, over the control connection, for as long as that lives.
/// What an end sends once it is made waits until the other is made too. A link that needs it no more may drop it.
#[derive(Debug)]
pub struct Relay {
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: mpsc::Receiver<Vec<u8>>,
}

impl Relay {
    /// Two ends that talk to each other.
    pub fn pair() -> (Self, Self) {
        let (a_out, b_in) = mpsc::channel(RELAY_MESSAGES);
        let (b_out, a_in) = mpsc::channel(RELAY_MESSAGES);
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
        let bytes = self.receive_bytes().await.ok_or_else(|| error!(PeerLost, "the other end gave up"))?;
        wire::decode(&bytes)
    }

    /// [`send`](Self::send), for whoever forwards a relay's messages.
    ///
    /// # Errors
    /// If the other end has given up, or has 64 messages unread.
    #[doc(hidden)]
    pub fn send_bytes(&self, bytes: Vec<u8>) -> Result<()> {
        forward(&self.outgoing, bytes)
    }

    /// [`send_bytes`](Self::send_bytes), as a closure that another thread can keep.
    #[doc(hidden)]
    pub fn forwarder(&self) -> impl Fn(Vec<u8>) -> Result<()> + Send + use<> {
        let outgoing = self.outgoing.clone();
        move |bytes| forward(&outgoing, bytes)
    }

    /// [`receive`](Self::receive), for whoever forwards a relay's messages. It is cancel-safe.
    #[doc(hidden)]
    pub async fn receive_bytes(&mut self) -> Option<Vec<u8>> {
        self.incoming.recv().await
    }

    /// The next message, if one is waiting.
    #[doc(hidden)]
    pub fn try_receive_bytes(&mut self) -> Option<Vec<u8>> {
        self.incoming.try_recv().ok()
    }
}

fn forward(outgoing: &mpsc::Sender<Vec<u8>>, bytes: Vec<u8>) -> Result<()> {
    outgoing.try_send(bytes).map_err(|_| error!(PeerLost, "the other end does not listen"))
}
