//! Which addresses a peer can dial. A rank publishes no other, and dials no other.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;

use disagg_core::request::RequestParams;
use disagg_core::topology::Member;
use disagg_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};

/// Tells apart the places where loopback means something else: hosts, and network namespaces on one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Host(String);

impl Host {
    /// This thread's, unless there is no `/proc` to say.
    pub fn here() -> Option<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
        Some(Self(format!("{boot:.8}-{namespace:x}")))
    }
}

/// Where a rank is, and where the rank is whose endpoint its instance gives out.
pub(crate) struct Hosts {
    pub own: Option<Host>,
    pub first_rank: Option<Host>,
}

impl Hosts {
    /// The `ctx_host` that goes with the instance's `endpoint`.
    pub fn of_endpoint(&self, endpoint: &str) -> Option<String> {
        if !is_loopback(endpoint) {
            return None;
        }
        self.first_rank.clone().map(|host| host.0)
    }

    /// Refuses parameters that name another host's loopback.
    pub fn check(&self, params: &RequestParams) -> Result<()> {
        let (Some(endpoint), Some(theirs), Some(own)) =
            (&params.ctx_info_endpoint, &params.ctx_host, &self.own)
        else {
            return Ok(());
        };
        ensure!(
            *theirs == own.0 || !is_loopback(endpoint),
            Invalid,
            "the context instance advertises {endpoint}, but is on another host or in another network namespace; give \
             both sides a cluster secret, and have that one bind its host's address"
        );
        Ok(())
    }
}

/// Checks that peers can reach a listener on `bind` by dialling `advertise`. It blocks to resolve a name.
pub(super) fn check_published(bind: IpAddr, advertise: Option<&str>) -> Result<()> {
    let bind = bind.to_canonical();
    if !bind.is_unspecified() {
        check_dialable(bind).map_err(|error| error.context("bind"))?;
    }
    let Some(host) = advertise else {
        ensure!(!bind.is_unspecified(), Invalid, "peers cannot dial {bind}; set advertise");
        return Ok(());
    };
    let checked = match host.parse::<IpAddr>() {
        Ok(ip) => check_address(bind, ip.to_canonical()),
        Err(_) => check_name(bind, host),
    };
    checked.map_err(|error| error.context(format_args!("advertise is {host:?}")))
}

fn check_address(bind: IpAddr, advertised: IpAddr) -> Result<()> {
    check_dialable(advertised)?;
    // A listener on `::` takes IPv4 too.
    let takes_both = bind.is_ipv6() && bind.is_unspecified();
    ensure!(
        takes_both || bind.is_ipv4() == advertised.is_ipv4(),
        Invalid,
        "the rank listens on {bind}, which is of the other IP version; set bind to match"
    );
    check_reach(bind, advertised.is_loopback())
}

fn check_name(bind: IpAddr, name: &str) -> Result<()> {
    ensure!(
        is_plain_name(name),
        Invalid,
        "it must be a host's name or IP address, without a port or brackets"
    );
    // The resolver also reads short forms of addresses, such as `0` and `127.1`.
    let found = Vec::from_iter(
        (name, 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip().to_canonical()),
    );
    // A host's name often has link-local addresses too, and a peer tries each in turn.
    if !found.iter().any(|&ip| check_dialable(ip).is_ok()) {
        for &ip in &found {
            check_dialable(ip)?;
        }
    }
    let is_numeric = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    ensure!(!is_numeric || !found.is_empty(), Invalid, "that is no IP address");
    // Peers may know a name that this host does not. And a host's own name often means loopback on that host alone.
    let is_loopback_for_all = is_localhost(name) || is_numeric;
    let is_loopback_here = found.iter().any(IpAddr::is_loopback);
    check_reach(bind, is_loopback_here && (is_loopback_for_all || bind.is_loopback()))
}

fn check_reach(bind: IpAddr, advertises_loopback: bool) -> Result<()> {
    ensure!(
        advertises_loopback || !bind.is_loopback(),
        Invalid,
        "the rank listens only on {bind}, so nobody would answer there; set bind to this host's address, or to 0.0.0.0"
    );
    ensure!(
        !advertises_loopback || bind.is_loopback() || bind.is_unspecified(),
        Invalid,
        "that is loopback, but the rank listens only on {bind}; leave advertise out"
    );
    Ok(())
}

/// Refuses what a dial cannot reach. An IPv6 address that names its interface is no longer ambiguous.
pub(crate) fn check_destination(address: SocketAddr) -> Result<()> {
    ensure!(address.port() != 0, Invalid, "nobody listens on port 0");
    match address {
        SocketAddr::V6(address) if address.scope_id() != 0 => Ok(()),
        _ => check_dialable(address.ip()),
    }
}

/// Refuses an address that does not name exactly one host.
fn check_dialable(ip: IpAddr) -> Result<()> {
    let kind = match ip.to_canonical() {
        ip if ip.is_unspecified() => "the wildcard address, by which each host would reach itself",
        ip if ip.is_multicast() => "a multicast address",
        IpAddr::V4(ip) if is_broadcast(ip) => "a broadcast address",
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            "a link-local address, which means nothing without its interface"
        }
        _ => return Ok(()),
    };
    Err(error!(Invalid, "nobody can dial {ip}, since it is {kind}; give an address of the host's own"))
}

/// Only the kernel knows the subnets. It lets no plain UDP socket point at a broadcast address, and asking sends nothing.
fn is_broadcast(ip: Ipv4Addr) -> bool {
    let point_at = |may_broadcast| {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.set_broadcast(may_broadcast)?;
        socket.connect((ip, 1))
    };
    let is_denied = point_at(false).is_err_and(|cause| cause.kind() == ErrorKind::PermissionDenied);
    ip.is_broadcast() || (is_denied && point_at(true).is_ok())
}

/// Checks the loopback addresses of an instance whose ranks are on these hosts.
///
/// Nobody dials a generation instance, so it may span hosts and keep to loopback on all. But an address beyond loopback
/// shows that the instance is to be dialled, and the ranks of an attention-DP group dial their first.
pub(crate) fn check_instance(ranks: &[(&Member, Option<&Host>)]) -> Result<()> {
    let group = |member: &Member| member.holding.dp_rank();
    let has_groups = ranks.iter().any(|(member, _)| group(member) != group(ranks[0].0));
    for (rank, &(member, host)) in ranks.iter().enumerate() {
        if !is_loopback(&member.endpoint) {
            continue;
        }
        let leads = has_groups && ranks[..rank].iter().all(|(earlier, _)| group(earlier) != group(member));
        for (other_rank, &(other, other_host)) in ranks.iter().enumerate() {
            let is_elsewhere = host.is_some() && other_host.is_some() && host != other_host;
            let dials_it = leads && group(other) == group(member);
            ensure!(
                !is_elsewhere || (is_loopback(&other.endpoint) && !dials_it),
                Invalid,
                "rank {rank} advertises {}, which only its own host can dial, but rank {other_rank} is on another; set \
                 bind on every rank to its host's address",
                member.endpoint
            );
        }
    }
    Ok(())
}

/// The `host:port` that a rank publishes.
pub(crate) fn endpoint(bind: IpAddr, advertise: Option<&str>, port: u16) -> String {
    match advertise {
        None => SocketAddr::new(bind, port).to_string(),
        Some(host) if host.contains(':') => format!("[{host}]:{port}"),
        Some(host) => format!("{host}:{port}"),
    }
}

/// Whether an endpoint leads every host to itself.
pub(crate) fn is_loopback(endpoint: &str) -> bool {
    match endpoint.parse::<SocketAddr>() {
        Ok(address) => address.ip().to_canonical().is_loopback(),
        Err(_) => endpoint.rsplit_once(':').is_some_and(|(host, _)| is_localhost(host)),
    }
}

pub(super) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub(super) fn is_localhost(name: &str) -> bool {
    name.trim_end_matches('.').eq_ignore_ascii_case("localhost")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(bind: &str, advertise: Option<&str>) -> Result<()> {
        check_published(bind.parse().unwrap(), advertise)
    }

    #[test]
    fn an_address_that_no_peer_can_dial_is_refused() {
        for (bind, advertise, reason) in [
            ("0.0.0.0", None, "set advertise"),
            ("::ffff:0.0.0.0", None, "set advertise"),
            ("224.0.0.1", None, "multicast"),
            ("0.0.0.0", Some("0.0.0.0"), "wildcard"),
            ("::", Some("::"), "wildcard"),
            ("::", Some("::ffff:0.0.0.0"), "wildcard"),
            ("0.0.0.0", Some("0"), "wildcard"),
            ("0.0.0.0", Some("0x0.0"), "wildcard"),
            ("::", Some("[::]"), "brackets"),
            ("0.0.0.0", Some("node1:7400"), "without a port"),
            ("0.0.0.0", Some("*"), "name or IP address"),
            ("0.0.0.0", Some(""), "name or IP address"),
            ("::", Some("ff02::1"), "multicast"),
            ("::", Some("fe80::1"), "link-local"),
            ("0.0.0.0", Some("255.255.255.255"), "broadcast"),
            ("0.0.0.0", Some("127.255.255.255"), "broadcast"),
            ("0.0.0.0", Some("2001:db8::7"), "other IP version"),
            ("127.0.0.1", Some("192.0.2.7"), "listens only on 127.0.0.1"),
            ("192.0.2.7", Some("127.0.0.1"), "that is loopback"),
            ("192.0.2.7", Some("localhost"), "that is loopback"),
        ] {
            let error = check(bind, advertise).unwrap_err();
            assert!(error.to_string().contains(reason), "{bind} as {advertise:?}: {error}");
        }
    }

    #[test]
    fn an_address_that_leads_to_the_listener_is_let_through() {
        for (bind, advertise) in [
            ("127.0.0.1", None),
            ("192.0.2.7", None),
            ("127.0.0.1", Some("localhost")),
            ("0.0.0.0", Some("127.0.0.1")),
            ("0.0.0.0", Some("192.0.2.7")),
            ("::", Some("192.0.2.7")),
            ("::", Some("2001:db8::7")),
            // Behind address translation.
            ("192.0.2.7", Some("198.51.100.7")),
        ] {
            assert_eq!(check(bind, advertise), Ok(()), "{bind} as {advertise:?}");
        }
    }
}
