//! When a connection is encrypted.

use std::net::IpAddr;

/// When an end asks for encryption. A connection, and the data of its `tcp` link, are encrypted if either end asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encryption {
    /// Unless the peer is on loopback.
    #[default]
    Auto,
    /// Also on loopback.
    Always,
    /// It does not ask, since the network is trusted. It still obliges a peer that does.
    Off,
}

impl Encryption {
    pub(crate) fn is_wanted_with(self, peer: IpAddr) -> bool {
        match self {
            Self::Auto => !peer.to_canonical().is_loopback(),
            Self::Always => true,
            Self::Off => false,
        }
    }
}
