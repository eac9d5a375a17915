//! The endpoints that request parameters may name. They come in HTTP bodies, so without a list a client can
//! make a rank dial anywhere.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use disagg_core::{Result, ensure, error};
use ipnet::IpNet;

use super::values::Value;

const MAX_ENTRIES: usize = 1 << 16;

/// The endpoints that a rank may dial. An empty list allows all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllowList(Vec<Rule>);

/// Allows these ports of these hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    /// As the user wrote it.
    entry: String,
    hosts: Hosts,
    ports: RangeInclusive<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Network(IpNet),
    Name(String),
    /// With its leading dot.
    Domain(String),
}

impl AllowList {
    /// Each entry is an address, a network, a name or `*.` and a domain, with or without ports:
    /// `10.0.0.0/8`, `[fd00::/8]:7400-7499`, `*.prefill.svc:7400`. Names match only names, and are never resolved
    /// for this.
    ///
    /// # Errors
    /// Names the entry that is none of these. There are at most 65,536.
    pub fn new<'a>(entries: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let parse = |entry| {
            parse_entry(entry).ok_or_else(|| {
                error!(Invalid, "{entry:?} is no address, network, name or *.domain, with or without ports")
            })
        };
        let entries: Vec<_> = entries.into_iter().take(MAX_ENTRIES + 1).map(parse).collect::<Result<_>>()?;
        ensure!(
            entries.len() <= MAX_ENTRIES,
            Invalid,
            "an allow-list has at most {MAX_ENTRIES} entries; name networks"
        );
        Ok(Self(entries))
    }

    pub(super) fn entries(&self) -> Vec<&str> {
        self.0.iter().map(|rule| rule.entry.as_str()).collect()
    }

    pub(crate) fn check(&self, endpoint: &str) -> Result<()> {
        let (host, port) = split(endpoint);
        let port = port.and_then(|port| port.parse().ok());
        let allows = |Rule { hosts, ports, .. }: &Rule| {
            port.is_some_and(|port| ports.contains(&port)) && hosts.contain(host)
        };
        ensure!(
            self.0.is_empty() || self.0.iter().any(allows),
            Untrusted,
            "the endpoint {endpoint:?} is not among the allowed_endpoints"
        );
        Ok(())
    }
}

impl Hosts {
    fn contain(&self, host: &str) -> bool {
        match (self, host.parse::<IpAddr>()) {
            (Self::Network(network), Ok(ip)) => network.contains(&ip.to_canonical()),
            (Self::Name(name), Err(_)) => host.eq_ignore_ascii_case(name),
            (Self::Domain(domain), Err(_)) => is_name(host) && host.to_ascii_lowercase().ends_with(domain),
            _ => false,
        }
    }
}

fn parse_entry(entry: &str) -> Option<Rule> {
    let (host, ports) = split(entry);
    let network = host.parse().ok().or_else(|| host.parse::<IpAddr>().ok().map(IpNet::from));
    let hosts = match (network, host.strip_prefix("*.")) {
        (Some(network), _) => Hosts::Network(network),
        (_, Some(domain)) if is_name(domain) => Hosts::Domain(format!(".{}", domain.to_ascii_lowercase())),
        _ if is_name(host) => Hosts::Name(host.into()),
        _ => return None,
    };
    let ports = match ports {
        Some(text) => RangeInclusive::parse(text).ok()?,
        None => 0..=u16::MAX,
    };
    if ports.is_empty() { None } else { Some(Rule { entry: entry.into(), hosts, ports }) }
}

/// The host without its brackets, and what follows its colon.
fn split(text: &str) -> (&str, Option<&str>) {
    let (host, port) = match text.rsplit_once(':') {
        // The colons of an IPv6 address without brackets are not followed by a port.
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    (host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port)
}

/// The resolver reads a name that ends in a number as an address.
fn is_name(text: &str) -> bool {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_plain
        && text
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with(|first: char| first.is_ascii_alphabetic()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_endpoints_are_allowed() {
        let list =
            AllowList::new(["10.0.0.0/8", "[fd00::/8]:7400-7499", "::1", "*.Prefill.svc:7400", "node1"])
                .unwrap();
        for (endpoint, allowed) in [
            ("10.1.2.3:80", true),
            ("[::ffff:10.1.2.3]:80", true),
            ("[fd00::7]:7499", true),
            ("[::1]:1", true),
            ("a.b.PREFILL.svc:7400", true),
            ("NODE1:9", true),
            ("11.0.0.1:80", false),
            ("[fd00::7]:7500", false),
            ("prefill.svc:7400", false),
            ("notprefill.svc:7400", false),
            ("a.prefill.svc:22", false),
            ("a.prefill.svc.example:7400", false),
            ("[::2%.prefill.svc]:7400", false),
            ("10.0.0.1.example:80", false),
            ("node1", false),
        ] {
            assert_eq!(list.check(endpoint).is_ok(), allowed, "{endpoint}");
        }
        assert!(AllowList::default().check("anywhere:1").is_ok());
        for entry in ["10.0.0.0/33", "10.0.0", "*", "*.1", "node1:http", "node1:9-8", "http://node1", ""] {
            assert!(AllowList::new([entry]).is_err(), "{entry}");
        }
    }
}
