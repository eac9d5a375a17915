//! Carries chunks anywhere, over several TCP streams.
//!
//! A stream carries bare bytes, since the chunk notices say what they are. Long runs of host pages are read
//! and written where they lie; short ones, and GPU memory, pass through a host ring, from which `sendfile` sends
//! them without a copy. An encrypted stream has its own ways; see `sealed`.
//!
//! The sender never touches the receiver's pages, so stopping our own readers is the whole fence.
//!
//! This crate is internal to disagg. Depend on `disagg-transceiver`: only what that re-exports is stable.

mod connect;
#[allow(unsafe_code)]
mod sealed;
#[allow(unsafe_code)]
mod sendfile;
#[allow(unsafe_code)]
mod vectored;

use std::io;

use disagg_core::wire::channel::Key;
use disagg_core::{Error, Result, error};
use disagg_memory::{Device, Region};
use disagg_transport::{
    Carriage, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Ring, Transport, async_trait, blocking,
    first_of,
};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use sealed::Records;
use sendfile::RingFile;

/// For runs shorter than this, a gather with prefetching beats the kernel's walk over an `iovec`.
const IN_PLACE_FROM: u64 = 2048;

/// The `tcp` transport.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Tcp;

#[async_trait]
impl Transport for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        let streams = connect::accept(setup, relay).await?;
        let shape = setup.ring_for_sockets();
        let device = setup.device;
        blocking(move || {
            let region = Region::allocate(Device::Host, Ring::bytes(shape))?;
            let ring = Ring::new(region.reachable_from(device)?, shape)?;
            Ok(Box::new(Link { ring_file: RingFile::new(&region), ..Link::new(ring, streams) }) as _)
        })
        .await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        let streams = connect::dial(setup, relay).await?;
        let shape = setup.ring_for_sockets();
        let device = setup.device;
        Ok(Box::new(Link::new(blocking(move || Ring::on_host(shape, device)).await?, streams)))
    }
}

struct Link {
    profile: Profile,
    streams: Vec<Stream>,
    ring_file: Option<RingFile>,
}

struct Stream {
    socket: TcpStream,
    /// `None` if it is not encrypted. Calls on one stream never overlap, so nobody waits for the lock.
    records: Option<Mutex<Records>>,
}

impl Stream {
    fn new(socket: TcpStream, key: Option<&Key>) -> Self {
        Self { socket, records: key.map(|key| Mutex::new(Records::new(key))) }
    }
}

impl Link {
    fn new(ring: Ring, streams: Vec<Stream>) -> Self {
        let mut profile = Profile::staged(ring, Carriage::InPlace { from: IN_PLACE_FROM });
        profile.is_encrypted = streams.iter().all(|stream| stream.records.is_some());
        Self { profile, streams, ring_file: None }
    }

    fn stream(&self, slot: u32) -> &Stream {
        &self.streams[slot as usize % self.streams.len()]
    }

    /// Resolves once any stream is closed or reset, or its keepalive has gone unanswered.
    async fn first_break(&self) -> Error {
        first_of(self.streams.iter().map(|stream| end_of(&stream.socket))).await
    }
}

#[async_trait]
impl Outlet for Link {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let Stream { socket, records } = self.stream(slot);
        match records {
            Some(records) => records.lock().await.send(socket, payload).await,
            None => vectored::send(socket, payload, self.ring_file.as_ref()).await.map_err(broken),
        }
    }

    fn wire_bytes(&self, len: u64) -> u64 {
        if self.profile.is_encrypted { sealed::sealed_len(len) } else { len }
    }

    async fn broken(&self) -> Error {
        self.first_break().await
    }
}

#[async_trait]
impl Inlet for Link {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn receive(&self, slot: u32, payload: &Payload) -> Result<()> {
        let Stream { socket, records } = self.stream(slot);
        match records {
            Some(records) => records.lock().await.receive(socket, payload).await,
            None => vectored::receive(socket, payload).await.map_err(broken),
        }
    }

    async fn broken(&self) -> Error {
        self.first_break().await
    }

    async fn fence(&self) {}
}

async fn end_of(stream: &TcpStream) -> Error {
    // No urgent data is ever sent, so this interest is met by the stream's end, and not by the chunks' bytes.
    let cause = match stream.ready(Interest::PRIORITY).await {
        Ok(_) => stream.take_error().unwrap_or_else(Some),
        Err(cause) => Some(cause),
    };
    broken(cause.unwrap_or_else(|| io::Error::other("the other end has closed it")))
}

fn broken(cause: io::Error) -> Error {
    error!(PeerLost, "a tcp data connection failed: {cause}")
}
