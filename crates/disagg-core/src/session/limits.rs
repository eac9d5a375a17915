//! The clock and the limits that sessions work under.

use std::time::Duration;

/// The time since some fixed start, on the driver's clock.
pub type Time = Duration;

/// Deadlines and bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How long a request waits for its other half to appear.
    pub lease: Duration,
    /// How long a granted slice may take to arrive.
    pub transfer_timeout: Duration,
    /// How long a peer may be silent. Heartbeats go out several times within it.
    pub peer_timeout: Duration,
    /// How long a connection that this rank dialled may go unused.
    pub idle_timeout: Duration,
    /// How many sessions may be open. Each holds one aux slot.
    pub aux_slots: usize,
}
