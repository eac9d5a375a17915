//! The address to listen on, from an address, an interface's name or a host's name.

use std::net::{IpAddr, ToSocketAddrs};

use disagg_core::{Result, ensure, error};

use super::address::{is_localhost, is_plain_name};

/// One address of one interface.
struct OwnAddress {
    interface: String,
    ip: IpAddr,
}

/// It blocks to resolve a host's name.
pub(super) fn parse(text: &str) -> Result<IpAddr> {
    if let Ok(ip) = text.parse() {
        return Ok(ip);
    }
    let interfaces =
        if_addrs::get_if_addrs().map_err(|cause| error!(Invalid, "cannot list the interfaces: {cause}"))?;
    let own = interfaces.into_iter().map(|found| OwnAddress { ip: found.ip(), interface: found.name });
    let resolve = |name: &str| (name, 0).to_socket_addrs().into_iter().flatten().map(|at| at.ip()).collect();
    find(text, &Vec::from_iter(own), resolve)
}

fn find(name: &str, own: &[OwnAddress], resolve: impl Fn(&str) -> Vec<IpAddr>) -> Result<IpAddr> {
    let of_interface = own.iter().filter(|own| own.interface.eq_ignore_ascii_case(name));
    if let Some(ip) = preferred(of_interface.map(|own| own.ip)) {
        return Ok(ip);
    }
    // The resolver would read a number such as `0` or `7400` as an address.
    let is_numeric = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    ensure!(
        is_plain_name(name) && !is_numeric,
        Invalid,
        "{name:?} is not an IP address, an interface or a host's name; give it without a port or brackets"
    );
    let found = resolve(name);
    let is_usable = |ip: &IpAddr| {
        // Debian maps a host's own name to loopback, where no peer would find the rank.
        if ip.is_loopback() { is_localhost(name) } else { own.iter().any(|own| own.ip == *ip) }
    };
    preferred(found.iter().copied().filter(is_usable)).ok_or_else(|| {
        let problem = match found.first() {
            None => "is no interface with an address, and no host's name".into(),
            Some(ip) if ip.is_loopback() => format!("resolves to {ip}, which only this host can dial"),
            Some(ip) => format!("resolves to {ip}, which is not this host's"),
        };
        let choices = Vec::from_iter(own.iter().map(|own| format!("{} ({})", own.interface, own.ip)));
        error!(Invalid, "{name:?} {problem}; this host has {}", choices.join(", "))
    })
}

/// The first IPv4 address, or else the first IPv6 one that a peer can dial.
fn preferred(addresses: impl Iterator<Item = IpAddr>) -> Option<IpAddr> {
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    addresses.filter(|ip| !is_link_local(ip)).min_by_key(IpAddr::is_ipv6)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_on_a_made_up_host(name: &str) -> Result<String> {
        let own = [
            ("lo", "127.0.0.1"),
            ("eth0", "2001:db8::7"),
            ("eth0", "192.0.2.7"),
            ("ib0", "fe80::1"),
            ("ib0", "2001:db8::8"),
        ];
        let own = own.map(|(name, ip)| OwnAddress { interface: name.into(), ip: ip.parse().unwrap() });
        let resolve = |name: &str| {
            let found: &[&str] = match name {
                "node7" => &["127.0.1.1", "198.51.100.7", "192.0.2.7"],
                "debian" => &["127.0.1.1"],
                "elsewhere" | "eth0" => &["198.51.100.9"],
                _ => &[],
            };
            found.iter().map(|ip| ip.parse().unwrap()).collect()
        };
        find(name, &own, resolve).map(|ip| ip.to_string())
    }

    #[test]
    fn a_name_gives_an_address_of_this_host_that_peers_can_dial() {
        for (name, ip) in
            [("eth0", "192.0.2.7"), ("ETH0", "192.0.2.7"), ("ib0", "2001:db8::8"), ("node7", "192.0.2.7")]
        {
            assert_eq!(find_on_a_made_up_host(name), Ok(ip.into()), "{name}");
        }
    }

    #[test]
    fn a_name_without_such_an_address_is_refused_with_the_choices() {
        for (name, reason) in [
            ("eth1", "no host's name; this host has lo (127.0.0.1), eth0 (2001:db8::7)"),
            ("debian", "only this host can dial"),
            ("elsewhere", "198.51.100.9, which is not this host's"),
            ("192.0.2.7:7400", "without a port"),
            ("[::1]", "brackets"),
            ("0", "is not an IP address"),
            ("", "is not an IP address"),
        ] {
            let error = find_on_a_made_up_host(name).unwrap_err();
            assert!(error.to_string().contains(reason), "{name}: {error}");
        }
    }

    #[test]
    fn loopback_is_found_by_its_interface_and_by_its_name() {
        for name in ["lo", "localhost", "LocalHost"] {
            assert_eq!(parse(name), Ok(IpAddr::from([127, 0, 0, 1])), "{name}");
        }
    }
}
