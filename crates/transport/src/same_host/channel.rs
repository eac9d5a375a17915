//! A Unix socket between the two ends, which passes file descriptors. Reaching it shows that the peer is on this host.
//!
//! Its name is abstract, and so known within one network namespace. Containers with networks of their own find it as a
//! file in a directory that they share, which is there only until the peer has come.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use disagg_core::{Error, Result, ensure, error};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixSocket, UnixStream};

use crate::sockets::{accept_with, kept_from_children};
use crate::{Relay, Token, first_of, random_id};

#[derive(Serialize, Deserialize)]
struct Invitation {
    name: u64,
    token: Token,
}

/// Each message is one byte, with at most one file.
#[derive(Clone)]
pub struct Channel(Arc<UnixStream>);

impl Channel {
    /// Waits for the other end to [`dial`](Self::dial). It never returns if that cannot reach us.
    ///
    /// # Errors
    /// If the socket or the relay fails.
    pub async fn accept(relay: &Relay, shared_directory: Option<&Path>) -> Result<Self> {
        let name = random_id()?;
        let token = Token::random()?;
        let _file = shared_directory.map(|directory| SocketFile(file_in(directory, name)));
        let mut listeners = Vec::new();
        for address in addresses(name, shared_directory) {
            listeners.push(kept_from_children(|| UnixListener::bind(&address)).map_err(broken)?);
        }
        relay.send(&Invitation { name, token })?;
        first_of(listeners.iter().map(|listener| Self::admit(listener, token))).await
    }

    async fn admit(listener: &UnixListener, token: Token) -> Result<Self> {
        loop {
            let mut stream = accept_with(|task| listener.poll_accept(task)).await.map_err(broken)?;
            let mut shown = [0; 16];
            if is_same_user(&stream) && stream.read_exact(&mut shown).await.is_ok() && token.matches(shown) {
                return Ok(Self(Arc::new(stream)));
            }
        }
    }

    /// Connects to the end that [accepts](Self::accept).
    ///
    /// # Errors
    /// [`Unavailable`](disagg_core::ErrorKind::Unavailable) if that is on another host, and
    /// [`Mismatch`](disagg_core::ErrorKind::Mismatch) if it runs as another user.
    pub async fn dial(relay: &mut Relay, shared_directory: Option<&Path>) -> Result<Self> {
        let Invitation { name, token } = relay.receive().await?;
        let mut connected = Err(io::ErrorKind::NotFound.into());
        for address in addresses(name, shared_directory) {
            connected = kept_from_children(UnixSocket::new_stream).map_err(broken)?.connect(address).await;
            if connected.is_ok() {
                break;
            }
        }
        let mut stream = connected.map_err(|cause| {
            error!(
                Unavailable,
                "the peer is on another host, or in another network namespace with no shared_directory ({cause})"
            )
        })?;
        ensure!(is_same_user(&stream), Mismatch, "the peer runs as another user");
        stream.write_all(&token.bytes()).await.map_err(broken)?;
        Ok(Self(Arc::new(stream)))
    }

    /// The peer's process id, if it is visible from our namespace.
    pub(super) fn peer_pid(&self) -> Option<i32> {
        self.0.peer_cred().ok()?.pid()
    }

    /// Sends one message.
    ///
    /// # Errors
    /// If the other end has gone.
    pub async fn send(&self, byte: u8, file: Option<OwnedFd>) -> Result<()> {
        let file = file.as_ref().map(AsFd::as_fd);
        self.0.async_io(Interest::WRITABLE, || self.try_send(byte, file)).await.map_err(broken)
    }

    pub(super) fn try_send(&self, byte: u8, file: Option<BorrowedFd>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        rustix::net::sendmsg(&*self.0, &[IoSlice::new(&[byte])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Waits for one message.
    ///
    /// # Errors
    /// If the other end has gone.
    pub async fn receive(&self) -> Result<(u8, Option<OwnedFd>)> {
        let receive = || {
            let mut byte = [0];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            let received = rustix::net::recvmsg(&*self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            if received.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            Ok((byte[0], file))
        };
        self.0.async_io(Interest::READABLE, receive).await.map_err(broken)
    }
}

/// Checks that a rank can make its sockets in `directory`.
///
/// # Errors
/// If that is missing, is not writable, or has too long a path.
pub fn check_directory(directory: &Path) -> Result<()> {
    let file = SocketFile(file_in(directory, random_id()?));
    match std::os::unix::net::UnixListener::bind(&file.0) {
        Ok(_) => Ok(()),
        Err(cause) => Err(error!(Invalid, "cannot make a socket in {}: {cause}", directory.display())),
    }
}

/// Removes a socket's file when it is dropped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn addresses(name: u64, shared_directory: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    [address(name).into()].into_iter().chain(shared_directory.map(|directory| file_in(directory, name)))
}

fn address(name: u64) -> String {
    format!("\0disagg-{name:016x}")
}

fn file_in(directory: &Path, name: u64) -> PathBuf {
    directory.join(format!("disagg-{name:016x}"))
}

fn is_same_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

fn broken(cause: io::Error) -> Error {
    error!(PeerLost, "the local socket failed: {cause}")
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{self, SocketAddr};

    use rustix::process::Uid;

    use super::*;

    /// A socket has the credentials of the thread that made it. Only root can change those.
    fn as_nobody<T: Send>(make: impl FnOnce() -> io::Result<T> + Send) -> T {
        let make = || rustix::thread::set_thread_uid(Uid::from_raw(65_534)).map(|()| make());
        std::thread::scope(|scope| scope.spawn(make).join().unwrap().unwrap().unwrap())
    }

    #[tokio::test]
    async fn another_user_is_refused_at_either_end_even_with_the_token() {
        if !rustix::process::geteuid().is_root() {
            return io::Write::write_all(
                &mut io::stderr(),
                b"skipped the test of another user: it needs root\n",
            )
            .unwrap();
        }
        let abstract_address = |name| SocketAddr::from_abstract_name(&address(name)[1..]).unwrap();
        let (here, mut there) = Relay::pair();
        let name = random_id().unwrap();
        let _listener = as_nobody(|| net::UnixListener::bind_addr(&abstract_address(name)));
        here.send(&Invitation { name, token: Token::random().unwrap() }).unwrap();
        assert_eq!(
            Channel::dial(&mut there, None).await.err().unwrap().to_string(),
            "the peer runs as another user"
        );

        let intrude = async {
            let Invitation { name, token } = there.receive().await.unwrap();
            let mut stream = as_nobody(|| net::UnixStream::connect_addr(&abstract_address(name)));
            io::Write::write_all(&mut stream, &token.bytes())
                .and_then(|()| stream.set_nonblocking(true))
                .unwrap();
            UnixStream::from_std(stream).unwrap().read(&mut [0]).await.unwrap_or(0)
        };
        tokio::select! {
            _ = Channel::accept(&here, None) => panic!("it was accepted"),
            read = intrude => assert_eq!(read, 0),
        }
    }
}
