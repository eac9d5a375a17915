//! A rank's one port, which control connections and data connections share.
//!
//! The listener greets each connection with its [`Preamble`]. A control connection answers with its own. A data
//! connection answers with a mark of the same size and its link's [`Token`], and is told that it was expected.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use disagg_core::wire::channel::Preamble;
use disagg_core::{Latch, Result, error};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::{Token, sockets};

/// Connections that have not said who they are. One more closes the oldest, so strangers cannot lock peers out.
const MAX_STRANGERS: usize = 512;
/// Accepting fails when descriptors run out, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const DATA_MARK: [u8; Preamble::BYTES] = *b"disagg data\n";
const WELCOME: u8 = b'w';

/// Accepts connections, and keeps strangers from using up the rank.
pub struct Listener {
    listener: TcpListener,
    entrance: Arc<Entrance>,
    /// A latch for each connection that has not said who it is, oldest first. The connection sets it when its
    /// introduction is over, and we set it to close the connection.
    strangers: VecDeque<Latch>,
}

/// A connection's place among those that have not said who they are. Dropping it gives the place up.
pub struct Stranger(Latch);

/// Where the links that are being made wait for their data connections.
pub struct Entrance {
    port: u16,
    /// By their tokens. The map's hashes are keyed, so the time of a look-up gives no token away.
    links: Mutex<HashMap<[u8; 16], mpsc::Sender<net::TcpStream>>>,
}

/// A connection that has been sent our preamble, and is no data connection.
pub struct Greeted {
    /// The connection.
    pub stream: TcpStream,
    /// Its first bytes, which nobody has checked yet.
    pub their_preamble: [u8; Preamble::BYTES],
}

/// The data connections of one link. Dropping it makes their token void.
pub struct Arrivals {
    entrance: Arc<Entrance>,
    token: Token,
    streams: mpsc::Receiver<net::TcpStream>,
}

impl Listener {
    /// Takes over a listener from [`listen`](crate::listen), on the current runtime.
    ///
    /// # Errors
    /// If the runtime cannot watch it.
    pub fn new(listener: net::TcpListener) -> Result<Self> {
        let failed = |cause| error!(Device, "cannot listen: {cause}");
        let port = listener.local_addr().map_err(failed)?.port();
        Ok(Self {
            listener: TcpListener::from_std(listener).map_err(failed)?,
            entrance: Arc::new(Entrance { port, links: Mutex::default() }),
            strangers: VecDeque::new(),
        })
    }

    /// The entrance that must [sort](Entrance::sort) each accepted connection.
    pub fn entrance(&self) -> &Arc<Entrance> {
        &self.entrance
    }

    /// The next connection. It is cancel-safe.
    ///
    /// # Errors
    /// If none can be accepted now. It may be called again at once.
    pub async fn accept(&mut self) -> io::Result<(TcpStream, SocketAddr, Stranger)> {
        let accepted = loop {
            match sockets::accept(&self.listener).await {
                // It was reset while it waited for us.
                Err(cause) if cause.kind() == io::ErrorKind::NotConnected => {}
                accepted => break accepted,
            }
        };
        self.strangers.retain(|over| !over.is_set());
        if accepted.is_err() || self.strangers.len() == MAX_STRANGERS {
            // Closing the oldest stranger frees a place, and a descriptor.
            if let Some(oldest) = self.strangers.pop_front() {
                oldest.set();
            }
        }
        if accepted.is_err() {
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
        let (stream, from) = accepted?;
        let over = Latch::default();
        self.strangers.push_back(over.clone());
        Ok((stream, from, Stranger(over)))
    }

    /// Serves a port that has only data connections, until accepting fails.
    pub async fn admit_data(mut self) -> io::Error {
        let mut sorting = JoinSet::new();
        loop {
            let (stream, _, stranger) = match self.accept().await {
                Ok(accepted) => accepted,
                Err(cause) => return cause,
            };
            let entrance = self.entrance.clone();
            sorting.spawn(async move { _ = stranger.introduce(entrance.sort(stream)).await });
            // Forget the tasks that have ended.
            while sorting.try_join_next().is_some() {}
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This frees the port even if a child that has just been forked has yet to close its copy.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

impl Stranger {
    /// Runs the connection's `introduction`, unless it has to make way for later ones first.
    ///
    /// # Errors
    /// If `introduction` fails, or the connection has to make way.
    pub async fn introduce<T>(self, introduction: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            introduced = introduction => introduced,
            () = self.0.wait() => Err(error!(Exhausted, "{MAX_STRANGERS} later connections are half open too")),
        }
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl Entrance {
    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Begins to wait for the `count` data connections of a link.
    ///
    /// # Errors
    /// If the system has no randomness.
    pub fn expect(self: &Arc<Self>, count: usize) -> Result<Arrivals> {
        let token = Token::random()?;
        let (link, streams) = mpsc::channel(count.max(1));
        self.links.lock().insert(token.bytes(), link);
        Ok(Arrivals { entrance: self.clone(), token, streams })
    }

    /// Greets a new connection. A data connection goes to its link, and any other is given back.
    ///
    /// # Errors
    /// If it fails, or shows a token that no link waits for.
    pub async fn sort(&self, mut stream: TcpStream) -> Result<Option<Greeted>> {
        let mut opening = [0; Preamble::BYTES];
        stream.set_nodelay(true)?;
        stream.write_all(&Preamble::OURS.to_bytes()).await?;
        stream.read_exact(&mut opening).await?;
        if opening != DATA_MARK {
            return Ok(Some(Greeted { stream, their_preamble: opening }));
        }
        let mut shown = [0; 16];
        stream.read_exact(&mut shown).await?;
        let unexpected = || error!(Untrusted, "no link waits for this data connection");
        let link = self.links.lock().get(&shown).cloned().ok_or_else(unexpected)?;
        // The link uses it on another runtime.
        link.try_send(stream.into_std()?).map_err(|_| unexpected())?;
        Ok(None)
    }
}

impl std::fmt::Debug for Entrance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Entrance").field("port", &self.port).finish_non_exhaustive()
    }
}

impl Arrivals {
    /// What the other end must show to [`enter`].
    pub fn token(&self) -> Token {
        self.token
    }

    /// The next connection that has shown the token, on the current runtime. Only now does its [`enter`] return.
    ///
    /// # Errors
    /// If that connection has failed already.
    pub async fn next(&mut self) -> io::Result<TcpStream> {
        let stream = self.streams.recv().await.ok_or(io::ErrorKind::NotConnected)?;
        let mut stream = TcpStream::from_std(stream)?;
        stream.write_u8(WELCOME).await?;
        Ok(stream)
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        self.entrance.links.lock().remove(&self.token.bytes());
    }
}

/// Opens a data connection to the link that waits for `token` at `address`.
///
/// # Errors
/// If the address cannot be reached, or no such link is there.
pub async fn enter(address: SocketAddr, token: Token) -> io::Result<TcpStream> {
    let mut stream = sockets::connect(address).await?;
    stream.write_all(&[&DATA_MARK[..], &token.bytes()].concat()).await?;
    let mut answer = [0; Preamble::BYTES + 1];
    match stream.read_exact(&mut answer).await {
        Ok(_) if answer[Preamble::BYTES] == WELCOME => Ok(stream),
        Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => Err(cause),
        _ => Err(io::Error::other("it was turned away; does that address lead to more than one rank?")),
    }
}
