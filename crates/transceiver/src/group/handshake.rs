//! How a rank that joins a [`TcpGroup`](super::TcpGroup) and rank 0 prove the cluster secret to each other.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use disagg_core::Result;
use disagg_core::wire::{Challenge, Preamble, Secrets, Transcript};
use disagg_transport::Token;

use super::frames::{Timed, after, lost, receive_small, send};

/// A proof usually names the address that was dialled. A group's address comes from the operator and not from a
/// request, so its proofs name this instead.
const GROUP: &str = "group";
/// How long rank 0 gives a connection to say which rank it is.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(10);

/// What a joining rank says of itself.
pub(super) struct Introduction {
    pub rank: usize,
    /// The size that it expects the group to have.
    pub size: usize,
}

struct Challenges {
    ours: Challenge,
    theirs: Challenge,
}

/// The joining rank's half.
pub(super) fn introduce_self(
    stream: &mut TcpStream,
    secrets: &Secrets,
    rank: u32,
    size: u32,
    deadline: Instant,
) -> Result<()> {
    let Challenges { ours, theirs } = exchange_challenges(stream, deadline)?;
    let transcript = Transcript { dialler: ours, listener: theirs, address: GROUP };
    send(stream, 0, &transcript.open(secrets), deadline)?;
    transcript.close(secrets, &receive_small::<Result<_>>(stream, deadline)??)?;
    send(stream, 0, &(rank, size), deadline)
}

/// Rank 0's half. It succeeds only if the joining rank has proved the secret.
pub(super) fn hear_introduction(stream: &mut TcpStream, secrets: &Secrets) -> Result<Introduction> {
    let deadline = after(INTRODUCTION_TIMEOUT);
    let Challenges { ours, theirs } = exchange_challenges(stream, deadline)?;
    let transcript = Transcript { dialler: theirs, listener: ours, address: GROUP };
    let answer = transcript.answer(secrets, &receive_small(stream, deadline)?);
    // A refusal is sent too, so that the rank can say why it failed.
    send(stream, 0, &answer, deadline)?;
    answer?;
    let (rank, size) = receive_small(stream, deadline)?;
    Ok(Introduction { rank, size })
}

/// Also exchanges preambles, and checks that they agree.
fn exchange_challenges(stream: &mut TcpStream, mut deadline: Instant) -> Result<Challenges> {
    let mut preamble = [0; Preamble::BYTES];
    let ours = Challenge { nonce: Token::random()?.bytes() };
    stream.set_nodelay(true).map_err(lost(0))?;
    stream.write_all(&Preamble::OURS.to_bytes()).map_err(lost(0))?;
    send(stream, 0, &ours, deadline)?;
    Timed { stream, deadline: &mut deadline }.read_exact(&mut preamble).map_err(lost(0))?;
    Preamble::OURS.agree(preamble)?;
    Ok(Challenges { ours, theirs: receive_small(stream, deadline)? })
}
