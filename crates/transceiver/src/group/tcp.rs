//! The built-in rank group: every rank has one connection to rank 0.

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use disagg_core::topology::MAX_RANKS;
use disagg_core::{ErrorKind, Result, ensure, error};
use disagg_memory::process::OwningProcess;
use disagg_transport::sockets::{connect_blocking, kept_from_children};
use serde::Serialize;
use serde_bytes::ByteBuf;

use super::RankGroup;
use super::frames::{Connection, after, left, lost};
use super::handshake::{Arrival, Trust};
use crate::settings::address::check_destination;
use crate::{Settings, interrupt};

const RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// For one try at connecting. The kernel would wait as long before it sent its packet again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The most connections that may be in their handshake at once, beyond one for each rank.
const MAX_STRANGERS: usize = 64;
/// Only rank 0 knows which rank is late, so the others wait this much longer than it does, to hear its error.
const VERDICT_GRACE: Duration = Duration::from_secs(1);

/// A [`RankGroup`] over TCP. Of the [`Settings`] it obeys the group timeout, the encryption, and the cluster secret,
/// without which it listens only on loopback.
///
/// After one failed collective all later ones fail too, since the ranks would be out of step. The values
/// of one collective may take 64 MiB together. Dropping it fails the other ranks' next collective.
///
/// ```
/// use disagg_transceiver::*;
///
/// let model = Model::named("gpt2", DType::Bf16)?;
/// let settings = Settings::default();
/// let start = |group: TcpGroup| {
///     let builder = KvCacheManager::builder(&model).rank(Rank::tp(2, group.rank()));
///     Transceiver::builder(&builder.capacity_tokens(64).build()?).group(group).start_blocking()
/// };
/// // Ranks are usually processes, which all call `join` with one well-known address.
/// let listener = TcpGroup::listen("127.0.0.1:0")?;
/// let address = listener.address();
/// std::thread::scope(|threads| {
///     let other = threads.spawn(|| start(TcpGroup::join(address, 1, 2, &settings)?));
///     let first = start(listener.accept(2, &settings)?)?;
///     assert_eq!(first.params(), other.join().unwrap()?.params());
///     Result::<()>::Ok(())
/// })?;
/// # Result::<()>::Ok(())
/// ```
#[derive(Debug)]
pub struct TcpGroup {
    rank: u32,
    size: u32,
    /// On rank 0, the streams of ranks 1 and up; elsewhere, the one to rank 0.
    streams: Result<Vec<Connection>>,
    process: OwningProcess,
}

/// Rank 0 of a [`TcpGroup`] whose other ranks have yet to join. Dropping it closes the port.
#[derive(Debug)]
pub struct GroupListener {
    listener: TcpListener,
    address: SocketAddr,
    process: OwningProcess,
}

/// A connection whose handshake is under way on a thread of its own.
struct Stranger {
    /// A second handle on the connection, by which to close it.
    stream: TcpStream,
    thread: JoinHandle<()>,
}

fn check_not_inherited(process: OwningProcess) -> Result<()> {
    ensure!(
        !process.is_inherited(),
        Invalid,
        "a forked child has none of a group's sockets; make it after the fork"
    );
    Ok(())
}

impl TcpGroup {
    /// Forms a group of `size` ranks at `address`, where rank 0 listens. They may come in any order.
    ///
    /// # Errors
    /// If not all have come within the group timeout, or they disagree about the size or the secret.
    pub fn join(address: impl ToSocketAddrs, rank: u32, size: u32, settings: &Settings) -> Result<Self> {
        ensure!(rank < size, Invalid, "a group of {size} ranks has no rank {rank}");
        if rank == 0 {
            return Self::listen(address)?.accept(size, settings);
        }
        let address = resolve(address)?;
        // Ranks on one host do meet at the wildcard address.
        if address.port() == 0 || !address.ip().is_unspecified() {
            check_destination(address)
                .map_err(|error| error.context(format_args!("the group at {address}")))?;
        }
        let settings = settings.clone().with_environment()?;
        let deadline = after(settings.group_timeout);
        let trust = Trust { secrets: settings.read_secrets()?, encryption: settings.encryption };
        let stream = loop {
            interrupt::check()?;
            match connect_blocking(address, left(deadline).min(CONNECT_TIMEOUT)) {
                Ok(stream) => break stream,
                Err(cause) if Instant::now() >= deadline => {
                    let is_here = address.ip().is_unspecified() || address.ip().is_loopback();
                    let hint = if is_here { "; that address leads to this host only" } else { "" };
                    return Err(error!(Timeout, "rank 0 did not answer at {address}: {cause}{hint}"));
                }
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        };
        let mut stream = trust.introduce_self(stream, rank, size, deadline)?;
        stream.receive::<Result<()>>(0, &mut (deadline + VERDICT_GRACE))??;
        Ok(Self { rank, size, streams: Ok(vec![stream]), process: OwningProcess::current() })
    }

    /// The first half of rank 0's [`join`](Self::join), for when it must pick a port and announce it.
    ///
    /// # Errors
    /// If the address is taken.
    pub fn listen(address: impl ToSocketAddrs) -> Result<GroupListener> {
        let address = resolve(address)?;
        GroupListener::new(disagg_transport::listen(address.ip(), address.port()..=address.port())?)
    }

    fn exchange(
        rank: u32,
        streams: &mut [Connection],
        value: &[u8],
        mut deadline: Instant,
    ) -> Result<Vec<ByteBuf>> {
        if rank > 0 {
            // If rank 0 has given up, its reason is waiting to be read.
            let sent = streams[0].send(0, &serde_bytes::Bytes::new(value), deadline);
            let values = streams[0].receive::<Result<_>>(0, &mut (deadline + VERDICT_GRACE))??;
            sent?;
            return Ok(values);
        }
        let others = (1..).zip(streams.iter_mut()).map(|(rank, stream)| stream.receive(rank, &mut deadline));
        let values = std::iter::once(Ok(ByteBuf::from(value))).chain(others).collect();
        announce(streams.iter_mut(), &values).and(values)
    }
}

impl GroupListener {
    pub(super) fn new(listener: TcpListener) -> Result<Self> {
        Ok(Self {
            address: listener.local_addr().map_err(lost(0))?,
            listener,
            process: OwningProcess::current(),
        })
    }

    /// Where the other ranks join.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for them.
    ///
    /// # Errors
    /// As for [`TcpGroup::join`].
    pub fn accept(self, size: u32, settings: &Settings) -> Result<TcpGroup> {
        check_not_inherited(self.process)?;
        ensure!((1..=MAX_RANKS).contains(&size), Invalid, "a group has 1 to {MAX_RANKS} ranks, not {size}");
        let settings = settings.clone().with_environment()?;
        let mut streams: Vec<_> = (1..size).map(|_| None).collect();
        let trust =
            Trust { secrets: settings.secrets_on(self.address.ip())?, encryption: settings.encryption };
        let formed = self.admit_all(&mut streams, &trust, after(settings.group_timeout));
        announce(streams.iter_mut().flatten(), &formed).and(formed)?;
        Ok(TcpGroup {
            rank: 0,
            size,
            streams: Ok(streams.into_iter().flatten().collect()),
            process: self.process,
        })
    }

    fn admit_all(&self, streams: &mut [Option<Connection>], trust: &Trust, deadline: Instant) -> Result<()> {
        let size = streams.len() + 1;
        let (introduced, arrivals) = mpsc::channel();
        // The oldest stranger makes way for the newest, so that they cannot keep a rank out.
        let mut strangers = VecDeque::<Stranger>::new();
        while let Some(missing) = streams.iter().position(Option::is_none) {
            ensure!(
                Instant::now() < deadline,
                Timeout,
                "rank {} has not joined the group at {}",
                missing + 1,
                self.address
            );
            interrupt::check()?;
            strangers.retain(|stranger| !stranger.thread.is_finished());
            let accepted = kept_from_children(|| Ok(self.listener.accept()?.0)).and_then(|stream| {
                let handle = kept_from_children(|| stream.try_clone())?;
                let introduced = introduced.clone();
                let trust = trust.clone();
                let thread =
                    std::thread::Builder::new().spawn(move || introduce(stream, &trust, &introduced))?;
                strangers.push_back(Stranger { stream: handle, thread });
                Ok(())
            });
            if strangers.len() > size + MAX_STRANGERS
                && let Some(oldest) = strangers.pop_front()
            {
                let _ = oldest.stream.shutdown(Shutdown::Both);
            }
            let pause = if accepted.is_ok() { Duration::ZERO } else { RETRY_INTERVAL };
            let Ok(Arrival { mut connection, rank, size: their_size }) = arrivals.recv_timeout(pause) else {
                continue;
            };
            match streams.get_mut(rank.wrapping_sub(1)) {
                Some(place @ None) if their_size == size => *place = Some(connection),
                _ => {
                    let refusal = Err(error!(
                        Invalid,
                        "rank {rank} of {their_size} joined twice, or a group of {size}"
                    ));
                    return announce([&mut connection].into_iter(), &refusal).and(refusal);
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
        check_not_inherited(self.process)?;
        let streams = self.streams.as_mut().map_err(|error| error.clone())?;
        match Self::exchange(self.rank, streams, value, after(timeout)) {
            Ok(values) => Ok(values.into_iter().map(ByteBuf::into_vec).collect()),
            Err(error) => {
                // Closing the streams makes the other ranks fail too, instead of going on out of step.
                self.streams = Err(error.clone());
                Err(error)
            }
        }
    }
}

/// Runs rank 0's half of the handshake, and passes the connection on if that succeeds.
fn introduce(stream: TcpStream, trust: &Trust, introduced: &mpsc::Sender<Arrival>) {
    match trust.hear_introduction(stream) {
        Ok(arrival) => _ = introduced.send(arrival),
        Err(error) if error.kind() == ErrorKind::Untrusted => {
            tracing::warn!("refused a rank of the group: {error}")
        }
        Err(_) => {}
    }
}

/// Sends `verdict` to every rank, even if one cannot be reached. A failure to send is returned only if the verdict is
/// a success, since otherwise the verdict is the better error.
fn announce<'a, T: Serialize>(
    streams: impl Iterator<Item = &'a mut Connection>,
    verdict: &Result<T>,
) -> Result<()> {
    let deadline = after(10 * VERDICT_GRACE);
    let sent: Vec<_> =
        (1..).zip(streams).map(|(rank, stream)| stream.send(rank, verdict, deadline)).collect();
    if verdict.is_ok() { sent.into_iter().collect() } else { Ok(()) }
}

fn resolve(address: impl ToSocketAddrs) -> Result<SocketAddr> {
    let mut found = address
        .to_socket_addrs()
        .map_err(|cause| error!(Invalid, "the group's address is wrong: {cause}"))?;
    found.next().ok_or_else(|| error!(Invalid, "the group's address resolves to nothing"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::thread;

    use super::*;
    use crate::Secrets;

    const LONG: Duration = Duration::from_secs(30);

    fn settings(letter: &str) -> Settings {
        Settings::default().group_timeout(LONG).secrets(Secrets::new([letter.repeat(16)]).unwrap())
    }

    fn form(size: u32, before: impl FnOnce(SocketAddr)) -> Vec<TcpGroup> {
        let listener = TcpGroup::listen("127.0.0.1:0").unwrap();
        let address = listener.address();
        before(address);
        let others: Vec<_> = (1..size)
            .map(|rank| thread::spawn(move || TcpGroup::join(address, rank, size, &settings("a"))))
            .collect();
        [listener.accept(size, &settings("a"))]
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
    fn every_rank_gets_every_value_despite_strangers() {
        let mut silent = Vec::new();
        let mut groups = form(3, |address| {
            silent.extend((0..100).map(|_| TcpStream::connect(address).unwrap()));
            TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap()
        });
        assert_eq!(gather(&mut groups, LONG), vec![Ok(vec![vec![0], vec![1], vec![2]]); 3]);
    }

    #[test]
    fn a_rank_with_another_secret_is_refused_and_takes_nobodys_place() {
        let listener = TcpGroup::listen("127.0.0.1:0").unwrap();
        let address = listener.address();
        let leader = thread::spawn(move || listener.accept(2, &settings("a")));
        assert!(
            TcpGroup::join(address, 1, 2, &settings("b")).unwrap_err().to_string().contains("secrets differ")
        );
        TcpGroup::join(address, 1, 2, &settings("a")).and(leader.join().unwrap()).unwrap();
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
