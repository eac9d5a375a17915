//! Frames on a blocking socket, each within a deadline.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use disagg_core::{Error, Result, error, wire};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::interrupt;

/// Sockets refuse a timeout of zero.
const SHORTEST_TIMEOUT: Duration = Duration::from_micros(1);
/// The most that one read waits. One that returns later by as much again shows that this process was paused.
const LONGEST_READ: Duration = Duration::from_millis(250);

pub(super) fn send(
    stream: &mut TcpStream,
    rank: u32,
    value: &impl Serialize,
    deadline: Instant,
) -> Result<()> {
    let mut frame = Vec::new();
    wire::encode(value, &mut frame)?;
    stream.set_write_timeout(Some(left(deadline))).map_err(lost(rank))?;
    stream.write_all(&frame).map_err(lost(rank))
}

pub(super) fn receive<T: DeserializeOwned>(
    stream: &mut TcpStream,
    rank: u32,
    deadline: &mut Instant,
) -> Result<T> {
    receive_at_most(wire::MAX_FRAME_BYTES, stream, rank, deadline)
}

/// Receives from a peer that has not proved the secret yet, and so may send only a small frame.
pub(super) fn receive_small<T: DeserializeOwned>(stream: &mut TcpStream, mut deadline: Instant) -> Result<T> {
    receive_at_most(wire::MAX_STRANGERS_FRAME_BYTES, stream, 0, &mut deadline)
}

fn receive_at_most<T: DeserializeOwned>(
    limit: usize,
    stream: &mut TcpStream,
    rank: u32,
    deadline: &mut Instant,
) -> Result<T> {
    let mut reader = Timed { stream, deadline };
    let mut header = [0; wire::HEADER_BYTES];
    let mut body = Vec::new();
    reader.read_exact(&mut header).map_err(lost(rank))?;
    reader.take(wire::frame_len(header, limit)? as u64).read_to_end(&mut body).map_err(lost(rank))?;
    wire::decode(&body)
}

/// Reads against one deadline, however the bytes trickle in. A pause of this process moves the deadline, since the
/// other ranks were probably paused too.
pub(super) struct Timed<'a> {
    pub stream: &'a mut TcpStream,
    pub deadline: &'a mut Instant,
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let until_check = interrupt::check().map_err(io::Error::other)?;
            let wait = until_check.min(left(*self.deadline)).clamp(SHORTEST_TIMEOUT, LONGEST_READ);
            self.stream.set_read_timeout(Some(wait))?;
            let start = Instant::now();
            let result = self.stream.read(buffer);
            if start.elapsed() > wait + LONGEST_READ {
                *self.deadline += start.elapsed();
            }
            match result {
                Err(cause)
                    if cause.kind() == io::ErrorKind::WouldBlock && Instant::now() < *self.deadline => {}
                result => return result,
            }
        }
    }
}

pub(super) fn after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into()))
}

pub(super) fn left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(SHORTEST_TIMEOUT)
}

/// Turns a socket's error into ours. An interruption, which [`Timed`] has wrapped, comes out unchanged.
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
