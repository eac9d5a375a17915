//! The supervisors of a benchmark: the one that a user started, or one for each rank that a launcher started.
//!
//! A supervisor only starts ranks and watches them, so a rank can die without the launcher ending the job. The
//! first, the leader, also conducts and prints.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use disagg_transceiver::{Result, Settings, TcpGroup};

use super::group::Group;
use super::launcher::Launch;
use super::listen_address::ListenAddress;
use crate::{conclude, invalid, links};

/// This process's view of all supervisors.
pub struct Supervisors {
    pub group: Group,
    pub listen_address: ListenAddress,
    /// `None` if this supervisor starts all the ranks.
    pub launch: Option<Launch>,
}

impl Supervisors {
    pub fn alone() -> Self {
        Self { group: Group::alone(), listen_address: ListenAddress::loopback(), launch: None }
    }

    pub fn meet(rendezvous: &str, links: &links::Flags) -> Result<Self> {
        let launch = Launch::from_environment()?;
        let address = resolve(rendezvous)?;
        let route = route_to(address)?;
        let settings = links.settings_over(Settings::default().bind(route))?;
        let bind = settings.bind;
        // Try the address and the secret on a group of one first. If the leader would refuse to listen, every
        // supervisor then fails here, instead of waiting for it.
        for ip in [route, bind] {
            TcpGroup::listen((ip, 0))?.accept(1, &settings)?;
        }
        let group = TcpGroup::join(address, launch.rank, launch.size, &settings)
            .map_err(|error| error.context(format_args!("meeting at {rendezvous}")))?;
        Ok(Self {
            group: Group::new(group, settings.group_timeout),
            listen_address: ListenAddress {
                bind,
                host: settings.advertise.unwrap_or_else(|| bind.to_string()),
            },
            launch: Some(launch),
        })
    }

    pub fn leads(&self) -> bool {
        self.group.rank() == 0
    }

    /// Makes one supervisor's error everyone's.
    pub fn agree<T>(&mut self, ours: Result<T>) -> Result<T> {
        let errors = self.group.gather(&ours.as_ref().err().cloned())?;
        match errors.iter().enumerate().find_map(|(rank, error)| Some((rank, error.clone()?))) {
            None => ours,
            Some((_, error)) if errors.iter().all(|other| *other == errors[0]) => Err(error),
            Some((rank, error)) => Err(error.context(format_args!("rank {rank}"))),
        }
    }

    /// Gives every supervisor the leader's exit status. None returns before the leader has printed its error, since
    /// a launcher kills all processes as soon as one fails.
    pub fn finish(mut self, result: Result<()>) -> u8 {
        let leaders_status = self.leads().then(|| conclude(result.clone()));
        match self.group.share(leaders_status) {
            Ok(status) => status,
            // The group is broken, so each of the others prints an error of its own.
            Err(lost) => leaders_status.unwrap_or_else(|| conclude(result.and(Err(lost)))),
        }
    }
}

fn resolve(rendezvous: &str) -> Result<SocketAddr> {
    let wrong = |cause: &dyn std::fmt::Display| {
        invalid(format!("--rendezvous {rendezvous:?} must be rank 0's HOST:PORT: {cause}"))
    };
    let mut found = rendezvous.to_socket_addrs().map_err(|cause| wrong(&cause))?;
    found
        .find(|address| address.port() != 0 && !address.ip().is_unspecified())
        .ok_or_else(|| wrong(&"the other ranks cannot dial it"))
}

/// This host's address on the way there. Connecting a UDP socket sends nothing.
fn route_to(address: SocketAddr) -> Result<IpAddr> {
    let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" });
    let ours = socket.and_then(|socket| socket.connect(address).and_then(|()| socket.local_addr()));
    ours.map(|ours| ours.ip())
        .map_err(|cause| crate::failed(format!("there is no route to {address}: {cause}")))
}
