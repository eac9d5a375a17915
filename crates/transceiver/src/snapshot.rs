//! What an operator sees of a rank: its peers, its pages, and what each request waits for.

use std::sync::Arc;

use disagg_core::session::{LinkFacts, OpenRequest, Pairing, Path};
use disagg_core::{Census, Node, Result, error};
use serde::{Deserialize, Serialize};

use crate::Transceiver;

/// A rank at one moment. It serialises, for a status page.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its sessions and pages.
    pub census: Census,
    /// Whether it refuses new requests.
    pub draining: bool,
    /// How many of the links that it has ever made were fallbacks.
    pub fallbacks: u64,
    /// The bytes that it has ever put on its links and control connections, without the network's own headers.
    pub wire_bytes: u64,
    /// The ranks that it is connected to.
    pub peers: Vec<PeerInfo>,
    /// The addresses of departed senders that hold pages in quarantine, for [`Transceiver::evict`].
    pub unfenced: Vec<String>,
    /// Its requests, the longest wait first.
    pub requests: Vec<OpenRequest>,
}

/// A connected peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its side, rank and address.
    pub name: String,
    /// The address that it advertises.
    pub endpoint: String,
    /// The version of the wire that the two have agreed on.
    pub wire_version: u16,
    /// Whether the control connection is encrypted.
    pub encrypted: bool,
    /// `None` if the two share no data.
    pub link: Option<LinkInfo>,
}

/// What carries a pair's bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The transport that was chosen.
    pub transport: String,
    /// The lanes or the provider that its library really uses; empty if it has none.
    pub lanes: String,
    /// Its fastest path.
    pub path: Path,
    /// Whether the cache's bytes cross it encrypted.
    pub encrypted: bool,
    /// Why it is slower than it should be.
    pub fallback: Option<String>,
}

impl Transceiver {
    /// What this rank has open.
    pub fn census(&self) -> Census {
        self.driver.step(|node| node.census())
    }

    /// The ranks that this one is connected to.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.driver.step(|node| peers(node))
    }

    /// The names of the transports that this rank's links may use.
    pub fn transports(&self) -> Vec<String> {
        let device = self.driver.device();
        let transports = self.driver.transports();
        let usable = transports.iter().filter(|transport| transport.probe(device).is_ok());
        usable.map(|transport| transport.name().to_owned()).collect()
    }

    /// The census, the peers and the open requests, all of one moment.
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.driver.step(|node| Snapshot {
            census: node.census(),
            draining: node.is_draining(),
            fallbacks: self.driver.meters.fallbacks(),
            wire_bytes: self.driver.egress.sent_bytes(),
            peers: peers(node),
            unfenced: node.unfenced().into_values().map(String::from).collect(),
            requests: node.open_requests().collect(),
        });
        snapshot.requests.sort_by_key(|request| std::cmp::Reverse(request.waited));
        snapshot
    }

    /// For a liveness probe.
    ///
    /// # Errors
    /// If the instance's ranks can no longer agree. Or if a request that is not merely [queued](OpenRequest::queued)
    /// has made no progress for longer than the `stuck_after` setting; the error says what that waits for.
    pub fn health(&self) -> Result<()> {
        self.check_group()?;
        let mut stuck: Vec<_> = self.driver.step(|node| node.open_requests().collect());
        stuck.retain(|request| !request.queued && request.waited > self.settings().stuck_after);
        match stuck.iter().max_by_key(|request| request.waited) {
            Some(longest) => Err(error!(Timeout, "{longest}; stuck requests: {}", stuck.len())),
            None => Ok(()),
        }
    }
}

fn peers(node: &Node) -> Vec<PeerInfo> {
    let describe = |pairing: &Arc<Pairing>| {
        let link = if pairing.needs_link() { pairing.link.clone().ok() } else { None };
        let link =
            link.map(|LinkFacts { transport, direct, staged, lanes, is_encrypted, fallback, .. }| LinkInfo {
                transport,
                lanes,
                path: direct.unwrap_or(staged),
                encrypted: is_encrypted,
                fallback,
            });
        PeerInfo {
            name: pairing.name.clone(),
            endpoint: pairing.endpoint.clone(),
            wire_version: pairing.terms.version,
            encrypted: pairing.terms.is_encrypted,
            link,
        }
    };
    node.pairings().map(describe).collect()
}
