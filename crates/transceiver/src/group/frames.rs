//! A channel on a blocking socket, with each call within a deadline.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use disagg_core::wire::channel::{Channel, Handshake, Party};
use disagg_core::{Error, Result, error};
use disagg_transport::handshake_randomness;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::interrupt;

/// Sockets refuse a timeout of zero.
const SHORTEST_TIMEOUT: Duration = Duration::from_micros(1);
/// The most that one read waits. One that returns later by as much again shows that this process was paused.
const LONGEST_READ: Duration = Duration::from_millis(250);
const READ_BYTES: usize = 16 << 10;

/// A connection between rank 0 and another rank, which has proved the secret.
#[derive(Debug)]
pub(super) struct Connection {
    stream: TcpStream,
    channel: Channel,
}

impl Connection {
    pub fn open(mut stream: TcpStream, party: Party, mut deadline: Instant) -> Result<Self> {
        let mut handshake = Handshake::new(party, handshake_randomness()?);
        stream.set_nodelay(true).map_err(lost(0))?;
        loop {
            let mut out = Vec::new();
            let advanced = handshake.advance(&mut out);
            let sent = write(&mut stream, &out, deadline).map_err(lost(0));
            let opened = advanced?;
            sent?;
            match opened {
                Some(channel) => return Ok(Self { stream, channel }),
                None => read_some(&mut stream, handshake.tail(), &mut deadline).map_err(lost(0))?,
            }
        }
    }

    /// `rank` is the other end's, for the errors.
    pub fn send(&mut self, rank: u32, value: &impl Serialize, deadline: Instant) -> Result<()> {
        let mut frame = Vec::new();
        self.channel.writer.write(value, &mut frame)?;
        write(&mut self.stream, &frame, deadline).map_err(lost(rank))
    }

    pub fn receive<T: DeserializeOwned>(&mut self, rank: u32, deadline: &mut Instant) -> Result<T> {
        let reader = &mut self.channel.reader;
        loop {
            let frame =
                reader.next_frame().map_err(|error| error.context(format_args!("rank {rank} of the group")));
            if let Some(value) = frame? {
                return Ok(value);
            }
            read_some(&mut self.stream, reader.tail(), deadline).map_err(lost(rank))?;
        }
    }
}

fn write(stream: &mut TcpStream, bytes: &[u8], deadline: Instant) -> io::Result<()> {
    stream.set_write_timeout(Some(left(deadline)))?;
    stream.write_all(bytes)
}

/// Appends at least one byte to `into`. A pause of this process moves the deadline, since the other ranks were probably
/// paused too.
fn read_some(stream: &mut TcpStream, into: &mut Vec<u8>, deadline: &mut Instant) -> io::Result<()> {
    let mut buffer = [0; READ_BYTES];
    loop {
        let until_check = interrupt::check().map_err(io::Error::other)?;
        let wait = until_check.min(left(*deadline)).clamp(SHORTEST_TIMEOUT, LONGEST_READ);
        stream.set_read_timeout(Some(wait))?;
        let start = Instant::now();
        let result = stream.read(&mut buffer);
        if start.elapsed() > wait + LONGEST_READ {
            *deadline += start.elapsed();
        }
        match result {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => {
                into.extend(&buffer[..len]);
                return Ok(());
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && Instant::now() < *deadline => {}
            Err(cause) => return Err(cause),
        }
    }
}

pub(super) fn after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into()))
}

pub(super) fn left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(SHORTEST_TIMEOUT)
}

/// Turns a socket's error into ours. An interruption, which [`read_some`] has wrapped, comes out unchanged.
pub(super) fn lost(rank: u32) -> impl Fn(io::Error) -> Error {
    move |cause| {
        if let Some(interruption) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
            return interruption.clone();
        }
        match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                error!(Timeout, "rank {rank} of the group did not answer in time")
            }
            io::ErrorKind::UnexpectedEof => error!(PeerLost, "rank {rank} has left the group"),
            _ => error!(PeerLost, "rank {rank} has left the group: {cause}"),
        }
    }
}
