//! Which lanes UCX has chosen, and what follows from that. UCX reports them only in text meant for people.
//! A lane that is not recognised counts as a network card, the kind about which we assume least.

use std::fmt;

use serde::{Deserialize, Serialize};

/// UCX copies through a queue, which the receiver's worker empties. Only memory that UCX itself allocated
/// could be mapped.
const QUEUES: &[&str] = &["self", "sysv", "posix"];
/// The sender's process writes to the receiver's memory by its address, whether or not that is registered.
const MAPPINGS: &[&str] = &["cma", "knem", "xpmem", "cuda_ipc", "rocm_ipc"];
/// A card's reliable connections. Each ends for good when the receiver destroys its queue pair.
const CONNECTIONS: &[&str] = &["rc_mlx5", "rc_verbs"];
/// A card's datagrams, by which connections are set up. They land in the receiver's worker.
const DATAGRAMS: &[&str] = &["ud_mlx5", "ud_verbs"];
/// These copy between a process's own host and GPU memory.
const COPIERS: &[&str] = &["cuda_copy", "gdr_copy", "rocm_copy", "ze_copy"];

/// A transport of UCX on one device, such as `tcp/eth0`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lane {
    pub transport: String,
    pub device: String,
}

impl Lane {
    fn parse(word: &str) -> Option<Self> {
        let (transport, device) = word.split_once('/')?;
        let is_name = transport.starts_with(|first: char| first.is_ascii_lowercase());
        is_name.then(|| Self { transport: transport.into(), device: device.into() })
    }

    pub fn is_tcp(&self) -> bool {
        self.transport == "tcp"
    }

    pub fn is_queue(&self) -> bool {
        QUEUES.contains(&&*self.transport)
    }

    pub fn is_mapping(&self) -> bool {
        MAPPINGS.contains(&&*self.transport)
    }

    pub fn is_connection(&self) -> bool {
        CONNECTIONS.contains(&&*self.transport)
    }

    pub fn is_datagram(&self) -> bool {
        DATAGRAMS.contains(&&*self.transport)
    }

    /// Whether the receiver can prove that it carries no more writes. `dc` and `srd` take them from anyone.
    pub fn has_fence(&self) -> bool {
        !self.is_card() || self.is_connection() || self.is_datagram()
    }

    pub fn is_for_gpus(&self) -> bool {
        COPIERS.contains(&&*self.transport) || self.transport.ends_with("_ipc")
    }

    pub fn is_card(&self) -> bool {
        !(self.is_tcp() || self.is_queue() || self.is_mapping() || self.is_for_gpus())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lanes(pub Vec<Lane>);

impl Lanes {
    /// From `ucp_context_print_info`.
    pub fn of_context(info: &str) -> Self {
        let resources = info.lines().filter(|line| line.contains(" resource "));
        resources.filter_map(|line| Lane::parse(line.split_whitespace().last()?)).collect()
    }

    /// From `ucp_ep_print_info`.
    pub fn of_endpoint(info: &str) -> Self {
        endpoint_lanes(info).map(|entry| entry.lane).collect()
    }

    /// The lanes that carry puts. `request` is a put's description, which names them from 1.16 on. Before that, a
    /// put takes the endpoint's first lane that can reach the memory, or else its lane for messages.
    pub fn of_put(request: &str, endpoint: &str) -> Self {
        let protocol = request.split_once(" length ").unwrap_or_default().1;
        let named: Self = protocol.split_whitespace().filter_map(Lane::parse).collect();
        if !named.0.is_empty() {
            return named;
        }
        let carries_puts = |entry: &EndpointLane| {
            !entry.lane.is_queue() && endpoint.contains(&format!(" put[{}]", entry.index))
        };
        match endpoint_lanes(endpoint).find(carries_puts) {
            Some(entry) => Self(vec![entry.lane]),
            None => Self::of_messages(endpoint),
        }
    }

    /// The lane that carries an endpoint's active messages, and so its emulated puts.
    pub fn of_messages(endpoint: &str) -> Self {
        let lanes = endpoint_lanes(endpoint).filter(|entry| entry.line.split(' ').any(|role| role == "am"));
        lanes.map(|entry| entry.lane).collect()
    }

    pub fn any(&self, test: impl Fn(&Lane) -> bool) -> bool {
        self.0.iter().any(test)
    }

    pub fn has(&self, transport: &str) -> bool {
        self.any(|lane| lane.transport == transport)
    }

    /// Whether a sender on them may be given the pools.
    pub fn have_fence(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(Lane::has_fence)
    }

    /// Whether only the receiver's worker ever writes the bytes that they carry.
    pub fn end_in_a_worker(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|lane| lane.is_tcp() || lane.is_queue())
    }

    /// A slice goes page to page over them if its runs average this many bytes.
    pub fn direct_from(&self) -> u64 {
        if self.has("tcp") {
            // Active messages gather short runs themselves. On two busy cores, 0.7 GB/s at 2 KiB against 0.8 staged;
            // at 8 KiB, 1.4 against 1.2.
            2 << 10
        } else if self.has("cuda_ipc") {
            // A put takes 10 µs. On one H200: 27 GB/s at 256 KiB and 54 at 512 KiB, against 35 staged.
            512 << 10
        } else if self.any(Lane::is_queue) {
            // On two busy cores: 1.1 GB/s at 8 KiB and 2.3 at 32 KiB, against 1.4 staged.
            16 << 10
        } else if self.any(Lane::is_card) {
            // At 400 Gb/s a put of this size is due every 2.6 µs, which one core can post. It is not measured on a card.
            128 << 10
        } else {
            // `cma` puts 1.5 GB/s at 8 KiB and 3.8 at 32 KiB.
            32 << 10
        }
    }
}

/// A line of an endpoint's description, like `lane[0]:  1:sysv/memory.0 md[1] -> ... am keepalive`.
struct EndpointLane<'a> {
    index: &'a str,
    lane: Lane,
    line: &'a str,
}

fn endpoint_lanes(info: &str) -> impl Iterator<Item = EndpointLane<'_>> {
    info.lines().filter_map(|line| {
        let (index, rest) = line.split_once(" lane[")?.1.split_once("]:")?;
        let unknown = || Lane { transport: "unknown".into(), device: index.into() };
        Some(EndpointLane { index, lane: first_lane(rest).unwrap_or_else(unknown), line })
    })
}

/// Reads `sysv/memory` from text that starts with `1:sysv/memory.0`.
fn first_lane(text: &str) -> Option<Lane> {
    let word = text.split_whitespace().next()?;
    let (_resource, name_and_path) = word.split_once(':')?;
    let (name, _path) = name_and_path.rsplit_once('.')?;
    Lane::parse(name)
}

impl FromIterator<Lane> for Lanes {
    fn from_iter<I: IntoIterator<Item = Lane>>(lanes: I) -> Self {
        let mut distinct = Vec::new();
        for lane in lanes {
            if !distinct.contains(&lane) {
                distinct.push(lane);
            }
        }
        Self(distinct)
    }
}

impl fmt::Display for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.0.iter().map(|lane| format!("{}/{}", lane.transport, lane.device)));
        if names.is_empty() { f.write_str("no known lane") } else { f.write_str(&names.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARED: &str = "#  lane[0]:  1:sysv/memory.0 md[1]  -> md[1]/sysv/sysdev[255] am am_bw#0 keepalive
        #  lane[1]:  2:posix/memory.0 md[2]  -> md[2]/posix/sysdev[255]
        #   put[1]: 0..<short>..4294967296..<bcopy>..(inf)";
    const CARD: &str = "#  lane[0]:  1:tcp/eth0.100.0 md[1]  -> md[1]/tcp/sysdev[255] am
        #  lane[1]: 12:rc_mlx5/mlx5_0:1.0 md[4]  -> md[4]/ib/sysdev[2] rma_bw#0
        #   put[1]: 0..<short>..2049..<zcopy>..(inf)";

    #[test]
    fn a_puts_lanes_are_read_from_old_and_new_versions() {
        let striped =
            "put from cuda/GPU0 length 4096 zero-copy 50% on rc/mlx5_0:1 and 50% on rc/mlx5_1:1 9.0 MB/s";
        for (request, endpoint, lanes) in [
            ("flags:0x1 <no debug info>", SHARED, "sysv/memory"),
            ("{} <no debug info>", CARD, "rc_mlx5/mlx5_0:1"),
            ("put from host memory length 64 software emulation tcp/lo 5.8 MB/s 11.2 us", CARD, "tcp/lo"),
            (striped, CARD, "rc/mlx5_0:1, rc/mlx5_1:1"),
            ("", "", "no known lane"),
        ] {
            assert_eq!(Lanes::of_put(request, endpoint).to_string(), lanes);
        }
    }

    #[test]
    fn a_card_has_a_fence_only_on_lanes_that_are_known_to_have_one() {
        for (lane, expected) in
            [("rc_mlx5", true), ("ud_verbs", true), ("dc_mlx5", false), ("srd", false), ("?", false)]
        {
            assert_eq!(Lanes::of_endpoint(&CARD.replace("rc_mlx5", lane)).have_fence(), expected, "{lane}");
        }
        assert!(!Lanes::of_endpoint("").have_fence());
    }

    #[test]
    fn only_lanes_that_are_all_known_end_in_a_worker() {
        assert_eq!(Lanes::of_endpoint(CARD).to_string(), "tcp/eth0.100, rc_mlx5/mlx5_0:1");
        assert!(Lanes::of_endpoint(SHARED).end_in_a_worker());
        for info in [CARD, "", &format!("{SHARED}\n# lane[2]: ?"), &SHARED.replace("posix", "cma")] {
            assert!(!Lanes::of_endpoint(info).end_in_a_worker(), "{info}");
        }
    }
}
