//! How a rank that joins a [`TcpGroup`](super::TcpGroup) and rank 0 open their channel.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use disagg_core::Result;
use disagg_core::wire::channel::{Party, Role, Secrets};

use super::frames::{Connection, after, lost};
use crate::Encryption;

/// A proof usually names the address that was dialled. A group's address comes from the operator and not from a
/// request, so its proofs name this instead.
const GROUP: &str = "group";
/// How long rank 0 gives a connection to say which rank it is.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings that a handshake obeys.
#[derive(Clone)]
pub(super) struct Trust {
    pub secrets: Secrets,
    pub encryption: Encryption,
}

/// A rank that has proved the secret, and what it says of itself.
pub(super) struct Arrival {
    pub connection: Connection,
    pub rank: usize,
    /// The size that it expects the group to have.
    pub size: usize,
}

impl Trust {
    /// The joining rank's half.
    pub fn introduce_self(
        &self,
        stream: TcpStream,
        rank: u32,
        size: u32,
        deadline: Instant,
    ) -> Result<Connection> {
        let mut connection = self.open(stream, Role::Dialler, deadline)?;
        connection.send(0, &(rank, size), deadline)?;
        Ok(connection)
    }

    /// Rank 0's half.
    pub fn hear_introduction(&self, stream: TcpStream) -> Result<Arrival> {
        let mut deadline = after(INTRODUCTION_TIMEOUT);
        let mut connection = self.open(stream, Role::Listener, deadline)?;
        let (rank, size) = connection.receive(0, &mut deadline)?;
        Ok(Arrival { connection, rank, size })
    }

    fn open(&self, stream: TcpStream, role: Role, deadline: Instant) -> Result<Connection> {
        let wants_encryption = self.encryption.is_wanted_with(stream.peer_addr().map_err(lost(0))?.ip());
        Connection::open(stream, Party::new(role, GROUP, self.secrets.clone(), wants_encryption), deadline)
    }
}
