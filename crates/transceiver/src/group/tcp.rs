//! The built-in rank group: every rank has one connection to rank 0.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use disagg_core::topology::MAX_RANKS;
use disagg_core::wire::{self, Preamble};
use disagg_core::{Error, Result, ensure, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use super::RankGroup;

const RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// A stranger on the port holds the ranks up for no longer than this.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(2);
/// Rank 0 knows who is late, so the others give its word time to arrive.
const VERDICT_GRACE: Duration = Duration::from_secs(1);

/// A [`RankGroup`] over TCP. It is not authenticated, so its address must be on a trusted network.
///
/// After one failed collective all later ones fail too, since the ranks would be out of step. The values
/// of one collective may take 64 MiB together.
#[derive(Debug)]
pub struct TcpGroup {
    rank: u32,
    size: u32,
    /// On rank 0, the streams of ranks 1 and up; elsewhere, the one to rank 0.
    streams: Result<Vec<TcpStream>>,
}

/// Rank 0 of a [`TcpGroup`] whose other ranks have yet to join.
#[derive(Debug)]
pub struct GroupListener {
    listener: TcpListener,
    address: SocketAddr,
}

impl TcpGroup {
    /// Forms a group of `size` ranks at `address`, where rank 0 listens. They may come in any order.
    ///
    /// # Errors
    /// If not all have come within `timeout`, or they disagree about the size.
    pub fn join(address: impl ToSocketAddrs, rank: u32, size: u32, timeout: Duration) -> Result<Self> {
        ensure!(rank < size, Invalid, "a group of {size} ranks has no rank {rank}");
        if rank == 0 {
            return Self::listen(address)?.accept(size, timeout);
        }
        let (address, deadline) = (resolve(address)?, after(timeout));
        let mut stream = loop {
            match TcpStream::connect_timeout(&address, left(deadline)) {
                Ok(stream) => break stream,
                Err(cause) if Instant::now() >= deadline => {
                    return Err(error!(Timeout, "rank 0 did not answer at {address}: {cause}"));
                }
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        };
        stream
            .set_nodelay(true)
            .and_then(|()| stream.write_all(&Preamble::OURS.to_bytes()))
            .map_err(lost(0))?;
        send(&mut stream, 0, &(rank, size), deadline)?;
        receive::<Result<()>>(&mut stream, 0, deadline + VERDICT_GRACE)??;
        Ok(Self { rank, size, streams: Ok(vec![stream]) })
    }

    /// The first half of rank 0's [`join`](Self::join), for when it must pick a port and announce it.
    ///
    /// # Errors
    /// If the address is taken.
    pub fn listen(address: impl ToSocketAddrs) -> Result<GroupListener> {
        let address = resolve(address)?;
        GroupListener::bind(address.ip(), address.port()..=address.port())
    }

    fn exchange(
        rank: u32,
        streams: &mut [TcpStream],
        value: &[u8],
        deadline: Instant,
    ) -> Result<Vec<ByteBuf>> {
        if rank > 0 {
            // If rank 0 has given up, its reason is waiting to be read.
            let sent = send(&mut streams[0], 0, &serde_bytes::Bytes::new(value), deadline);
            return receive::<Result<_>>(&mut streams[0], 0, deadline + VERDICT_GRACE)?
                .and_then(|values| sent.map(|()| values));
        }
        let others = (1..).zip(streams.iter_mut()).map(|(rank, stream)| receive(stream, rank, deadline));
        let values = std::iter::once(Ok(ByteBuf::from(value))).chain(others).collect();
        announce(streams.iter_mut(), &values).and(values)
    }
}

impl GroupListener {
    pub(super) fn bind(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<Self> {
        let listener = disagg_transport::listen(ip, ports)?;
        Ok(Self { address: listener.local_addr().map_err(lost(0))?, listener })
    }

    /// Where the other ranks join.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for them.
    ///
    /// # Errors
    /// As for [`TcpGroup::join`].
    pub fn accept(self, size: u32, timeout: Duration) -> Result<TcpGroup> {
        ensure!((1..=MAX_RANKS).contains(&size), Invalid, "a group has 1 to {MAX_RANKS} ranks, not {size}");
        let mut streams: Vec<_> = (1..size).map(|_| None).collect();
        let formed = self.admit_all(&mut streams, after(timeout));
        announce(streams.iter_mut().flatten(), &formed).and(formed)?;
        Ok(TcpGroup { rank: 0, size, streams: Ok(streams.into_iter().flatten().collect()) })
    }

    fn admit_all(&self, streams: &mut [Option<TcpStream>], deadline: Instant) -> Result<()> {
        let size = streams.len() + 1;
        while let Some(missing) = streams.iter().position(Option::is_none) {
            ensure!(
                Instant::now() < deadline,
                Timeout,
                "rank {} has not joined the group at {}",
                missing + 1,
                self.address
            );
            let Ok((mut stream, _)) = self.listener.accept() else {
                std::thread::sleep(RETRY_INTERVAL);
                continue;
            };
            let Ok((rank, their_size)) = introduction(&mut stream) else { continue };
            match streams.get_mut(rank.wrapping_sub(1)) {
                Some(place @ None) if their_size == size => *place = Some(stream),
                _ => {
                    let refusal = Err(error!(
                        Invalid,
                        "rank {rank} of {their_size} joined twice, or a group of {size}"
                    ));
                    return announce([&mut stream].into_iter(), &refusal).and(refusal);
                }
            }
        }
        Ok(())
    }
}

impl RankGroup for TcpGroup {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn all_gather(&mut self, value: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let streams = self.streams.as_mut().map_err(|error| error.clone())?;
        let values = Self::exchange(self.rank, streams, value, after(timeout))
            .inspect_err(|error| self.streams = Err(error.clone()))?;
        Ok(values.into_iter().map(ByteBuf::into_vec).collect())
    }
}

fn introduction(stream: &mut TcpStream) -> Result<(usize, usize)> {
    let (mut preamble, deadline) = ([0; Preamble::BYTES], after(INTRODUCTION_TIMEOUT));
    stream
        .set_nodelay(true)
        .and_then(|()| Timed(stream, deadline).read_exact(&mut preamble))
        .map_err(lost(0))?;
    Preamble::OURS.agree(preamble)?;
    receive(stream, 0, deadline)
}

/// Tells every rank, even if one cannot be told. A failure that is being announced outranks that.
fn announce<'a, T: Serialize>(
    streams: impl Iterator<Item = &'a mut TcpStream>,
    verdict: &Result<T>,
) -> Result<()> {
    let deadline = after(10 * VERDICT_GRACE);
    let sent: Vec<_> =
        (1..).zip(streams).map(|(rank, stream)| send(stream, rank, verdict, deadline)).collect();
    if verdict.is_ok() { sent.into_iter().collect() } else { Ok(()) }
}

fn send(stream: &mut TcpStream, rank: u32, value: &impl Serialize, deadline: Instant) -> Result<()> {
    let mut frame = Vec::new();
    wire::encode(value, &mut frame)?;
    stream.set_write_timeout(Some(left(deadline))).and_then(|()| stream.write_all(&frame)).map_err(lost(rank))
}

fn receive<T: DeserializeOwned>(stream: &mut TcpStream, rank: u32, deadline: Instant) -> Result<T> {
    let (mut reader, mut header, mut body) = (Timed(stream, deadline), [0; wire::HEADER_BYTES], Vec::new());
    reader.read_exact(&mut header).map_err(lost(rank))?;
    reader.take(wire::frame_len(header)? as u64).read_to_end(&mut body).map_err(lost(rank))?;
    wire::decode(&body)
}

/// Reads against one deadline, however the bytes trickle in.
struct Timed<'a>(&'a mut TcpStream, Instant);

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(left(self.1)))?;
        self.0.read(buffer)
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<SocketAddr> {
    let mut found = address
        .to_socket_addrs()
        .map_err(|cause| error!(Invalid, "the group's address is wrong: {cause}"))?;
    found.next().ok_or_else(|| error!(Invalid, "the group's address resolves to nothing"))
}

fn after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into()))
}

/// Sockets refuse a timeout of zero.
fn left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_micros(1))
}

fn lost(rank: u32) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            error!(Timeout, "rank {rank} of the group did not answer in time")
        }
        io::ErrorKind::UnexpectedEof => error!(PeerLost, "rank {rank} has left the group"),
        _ => error!(PeerLost, "rank {rank} has left the group: {cause}"),
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(30);

    fn form(size: u32, before: impl FnOnce(SocketAddr)) -> Vec<TcpGroup> {
        let listener = TcpGroup::listen("127.0.0.1:0").unwrap();
        let address = listener.address();
        before(address);
        let others: Vec<_> =
            (1..size).map(|rank| thread::spawn(move || TcpGroup::join(address, rank, size, LONG))).collect();
        [listener.accept(size, LONG)]
            .into_iter()
            .chain(others.into_iter().map(|rank| rank.join().unwrap()))
            .map(Result::unwrap)
            .collect()
    }

    fn gather(groups: &mut [TcpGroup], timeout: Duration) -> Vec<Result<Vec<Vec<u8>>>> {
        thread::scope(|scope| {
            let calls: Vec<_> = groups
                .iter_mut()
                .map(|group| scope.spawn(move || group.all_gather(&[group.rank as u8], timeout)))
                .collect();
            calls.into_iter().map(|call| call.join().unwrap()).collect()
        })
    }

    #[test]
    fn every_rank_gets_every_value_despite_a_stranger() {
        let mut groups = form(3, |address| {
            TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap()
        });
        assert_eq!(gather(&mut groups, LONG), vec![Ok(vec![vec![0], vec![1], vec![2]]); 3]);
    }

    #[test]
    fn all_are_told_which_rank_is_late_or_gone() {
        let mut groups = form(3, drop);
        let late = Err(error!(Timeout, "rank 2 of the group did not answer in time"));
        assert_eq!(gather(&mut groups[..2], Duration::from_millis(300)), [late.clone(), late.clone()]);
        assert_eq!(gather(&mut groups[..1], LONG), [late]);

        let mut groups = form(3, drop);
        groups.pop();
        assert_eq!(gather(&mut groups, LONG), vec![Err(error!(PeerLost, "rank 2 has left the group")); 2]);
    }
}
