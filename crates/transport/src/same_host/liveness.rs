//! Proof that a sender can no longer write to our memory: it says so, or it exits.
//!
//! A closed socket is no proof. It closes while a dying process's threads and kernels may still run.

use std::os::fd::OwnedFd;
use std::time::Duration;

use disagg_core::Result;
use disagg_memory::Device;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Channel;
use crate::{LinkSetup, Relay};

const INTRODUCTION: u8 = b'i';
/// The introduction of a sender whose kernels may outlive its process.
const UNDER_MPS: u8 = b'm';
/// What a [`ReleaseGuard`] sends as it is dropped.
const RELEASE: u8 = b'b';
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The sender's side. Dropping it says that nothing of ours will write again.
pub struct ReleaseGuard(Channel);

impl ReleaseGuard {
    /// Lets a receiver on this host [watch](SenderWatch::accept) us. `None` if it says that it cannot.
    ///
    /// # Errors
    /// If the receiver has gone.
    pub async fn offer(setup: &LinkSetup, relay: &mut Relay) -> Result<Option<Self>> {
        // The invitation takes a relay of its own, so that ours is free to hear of a failed dial meanwhile.
        let (inviting, mut invitation) = Relay::pair();
        let introduction = async {
            Self::introduce(
                &Channel::accept(&inviting, setup.shared_directory.as_deref()).await?,
                setup.device,
            )
            .await
        };
        let answer = async {
            relay.send_bytes(invitation.receive_bytes().await.unwrap_or_default())?;
            relay.receive::<bool>().await
        };
        tokio::pin!(answer);
        tokio::select! {
            biased;
            release_guard = introduction => {
                let release_guard = release_guard?;
                let is_watched = answer.await?;
                Ok(if is_watched { Some(release_guard) } else { None })
            }
            // An answer before the introduction means that the receiver could not dial us.
            early = &mut answer => {
                early?;
                Ok(None)
            }
        }
    }

    /// Passes a pidfd of this process, which works even where the peer cannot see our process id.
    ///
    /// # Errors
    /// If the receiver has gone.
    pub async fn introduce(channel: &Channel, device: Device) -> Result<Self> {
        let pidfd = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty()).ok();
        channel.send(if device.is_under_mps()? { UNDER_MPS } else { INTRODUCTION }, pidfd).await?;
        Ok(Self(channel.clone()))
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        // The socket is idle, so this fails only if the receiver has gone.
        let _ = self.0.try_send(RELEASE, None);
    }
}

/// The receiver's side.
pub struct SenderWatch {
    channel: Channel,
    process: Process,
}

enum Process {
    Pidfd(AsyncFd<OwnedFd>),
    /// For kernels and sandboxes without pidfds. A reused id only delays the proof.
    Polled(Pid),
}

impl SenderWatch {
    /// Answers [`ReleaseGuard::offer`]. `None` if the sender cannot be watched, as on another host.
    ///
    /// # Errors
    /// If the sender has gone.
    pub async fn accept(setup: &LinkSetup, relay: &mut Relay) -> Result<Option<Self>> {
        let watch = match Channel::dial(relay, setup.shared_directory.as_deref()).await {
            Ok(channel) => Self::meet(&channel).await?,
            Err(_) => None,
        };
        relay.send(&watch.is_some())?;
        Ok(watch)
    }

    /// Answers [`ReleaseGuard::introduce`]. Returns `None` if there is no way to notice the sender's exit, or if that
    /// would not prove that its writes have ended.
    ///
    /// # Errors
    /// If the sender has gone.
    pub async fn meet(channel: &Channel) -> Result<Option<Self>> {
        #[allow(unsafe_code)]
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
        let register =
            |file: OwnedFd| unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }.ok();
        let (introduction, pidfd) = channel.receive().await?;
        if introduction == UNDER_MPS {
            return Ok(None);
        }
        let process = match pidfd.and_then(register) {
            Some(pidfd) => Some(Process::Pidfd(pidfd)),
            None => channel.peer_pid().and_then(Pid::from_raw).map(Process::Polled),
        };
        Ok(process.map(|process| Self { channel: channel.clone(), process }))
    }

    /// Resolves once the sender has dropped its [`ReleaseGuard`], or exited.
    pub async fn gone(&self) {
        tokio::select! {
            Ok((RELEASE, _)) = self.channel.receive() => {}
            () = self.process.exited() => {}
        }
    }
}

impl Process {
    async fn exited(&self) {
        match self {
            Self::Pidfd(file) => {
                if file.readable().await.is_err() {
                    // A failure to watch is no proof of an exit.
                    std::future::pending().await
                }
            }
            Self::Polled(pid) => {
                while rustix::process::test_kill_process(*pid) != Err(Errno::SRCH) {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
            }
        }
    }
}
