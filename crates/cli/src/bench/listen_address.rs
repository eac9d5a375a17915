//! Where a process listens for the benchmark's own connections.

use std::net::{IpAddr, Ipv4Addr};

use disagg_transceiver::{GroupListener, Result, TcpGroup};
use serde::{Deserialize, Serialize};

/// A host and a port.
pub type Endpoint = (String, u16);

#[derive(Clone, Serialize, Deserialize)]
pub struct ListenAddress {
    pub bind: IpAddr,
    /// What the others dial.
    pub host: String,
}

impl ListenAddress {
    pub fn loopback() -> Self {
        Self { bind: Ipv4Addr::LOCALHOST.into(), host: Ipv4Addr::LOCALHOST.to_string() }
    }

    pub fn listen(&self) -> Result<(GroupListener, Endpoint)> {
        let listener = TcpGroup::listen((self.bind, 0))?;
        let port = listener.address().port();
        Ok((listener, (self.host.clone(), port)))
    }
}
