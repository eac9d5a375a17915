//! What a link lets UCX open, and the settings that follow from it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::LinkSetup;
use disagg_transport::native::{Choice, choose_cards, pci_device};

use crate::active_message::SEGMENT_BYTES;
use crate::context::Setting;
use crate::emulation;
use crate::lanes::{Lane, Lanes};
use crate::sys::Api;

/// Links of one scope share a context, and so the registrations of their pools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub device: Device,
    /// Whether tcp may be opened. That is only when the user names UCX, since whoever reaches a worker's tcp port can
    /// read and write the whole process.
    tcp: bool,
    /// Whether the control connection is over loopback, so that tcp should be too.
    loopback: bool,
    /// Whether the receiver can watch the sender's process. Only then may they share memory, since nothing else could
    /// prove that the sender has stopped writing to it.
    same_host: bool,
    /// Whether one way of sharing memory must do, since the rank has many links and each way takes descriptors.
    is_thrifty: bool,
    ports: RangeInclusive<u16>,
    /// The network cards that may be opened, such as `mlx5_0:1`.
    cards: Vec<String>,
    pub has_spare_card: bool,
}

impl Scope {
    /// It has no card until they are [chosen](Self::choose_cards).
    pub fn of(setup: &LinkSetup, same_host: bool) -> Self {
        Self {
            device: setup.device,
            tcp: setup.named,
            loopback: setup.named && setup.local_ip.is_loopback(),
            same_host,
            is_thrifty: same_host && setup.is_narrow,
            ports: setup.ports.clone(),
            cards: Vec::new(),
            has_spare_card: false,
        }
    }

    /// That of most links to other hosts.
    pub fn between_hosts(setup: &LinkSetup) -> Self {
        Self { loopback: false, ..Self::of(setup, false) }
    }

    pub fn has_port_range(&self) -> bool {
        self.ports != (0..=0)
    }

    pub fn keeps_to(&self, ports: &RangeInclusive<u16>) -> bool {
        self.ports == *ports
    }

    pub fn on_any_port(self) -> Self {
        Self { ports: 0..=0, ..self }
    }

    /// UCX pairs cards with no regard to any GPU, and each worker opens all that it may. So it gets only those that are
    /// nearest to `gpu`, a PCI address, or on a later `turn` a spare one.
    pub fn choose_cards(self, found: &Lanes, sysfs: &Path, gpu: Option<&str>, turn: u32) -> Self {
        let names =
            BTreeSet::from_iter(found.0.iter().filter(|lane| lane.is_card()).map(|lane| lane.device.clone()));
        let place = |name: &String| {
            let (card, _port) = name.split_once(':')?;
            Some(sysfs.join("class/infiniband").join(card).join("device"))
        };
        let gpu = gpu.map(|address| pci_device(sysfs, address));
        let Choice { cards, is_spare } = choose_cards(names.into_iter().collect(), gpu, turn, place);
        Self { cards, has_spare_card: is_spare, ..self }
    }

    /// Those of the lanes that UCX `found` which it may open.
    pub fn narrow(&self, found: &Lanes) -> Result<Lanes> {
        let on_loopback = |lane: &Lane| lane.is_tcp() && lane.device == "lo";
        let only_loopback = self.loopback && found.any(on_loopback);
        let allowed = |lane: &&Lane| {
            if lane.is_tcp() {
                self.tcp && (on_loopback(lane) || !only_loopback)
            } else if lane.is_card() {
                self.cards.contains(&lane.device) && !is_needless(lane, found)
            } else {
                let reaches_peer = self.same_host || !(lane.is_queue() || lane.is_mapping());
                let is_second_queue = self.is_thrifty && lane.transport == "posix" && found.has("sysv");
                reaches_peer && !is_second_queue && (self.device.is_gpu() || !lane.is_for_gpus())
            }
        };
        let lanes: Lanes = found.0.iter().filter(allowed).cloned().collect();
        ensure!(
            lanes.any(|lane| !lane.is_for_gpus() && lane.transport != "self"),
            Unavailable,
            "UCX has no RDMA device but {found}; it shares memory only on one host, and uses tcp only if both ends' \
             settings name ucx"
        );
        Ok(lanes)
    }

    /// UCX refuses or warns of a setting for a transport that it lacks, so each depends on the `lanes`.
    pub fn settings(&self, api: &Api, lanes: &Lanes) -> Vec<Setting> {
        let mut settings = Vec::new();
        let mut set = |name: &str, value: &str| settings.push((name.to_string(), value.to_string()));
        // Before 1.17, a transport's settings go without its name.
        let of =
            |prefix: &str, name: &str| format!("{}{name}", if api.is_at_least(17) { prefix } else { "" });

        set("TLS", &list(lanes.0.iter().map(|lane| &*lane.transport)));
        // We keep our registrations ourselves. UCX's cache would keep them longer, and hook the allocator.
        set("RCACHE_ENABLE", "n");
        // Only the newer protocols put GPU memory, and before 1.16 they do not survive a lost peer.
        set("PROTO_ENABLE", if api.is_at_least(16) { "y" } else { "n" });
        if lanes.has("sysv") || lanes.has("posix") {
            // Without this, peer-error mode passes over shared memory.
            set("MM_ERROR_HANDLING", "y");
            // Large fragments double the default's 5 GB/s. Their length has 16 bits: at 64k, bytes are lost.
            set("MM_SEG_SIZE", &emulation::SEGMENT_BYTES.to_string());
            // Each worker then takes 2.4 MiB for a transport, and not 30.
            set("MM_FIFO_SIZE", &emulation::QUEUE_LEN.to_string());
            set("MM_RX_BUFS_GROW", "40");
        }
        let is_network = |lane: &Lane| lane.is_tcp() || lane.is_card();
        if lanes.any(is_network) {
            set(
                "NET_DEVICES",
                &list(lanes.0.iter().filter(|lane| is_network(lane)).map(|lane| &*lane.device)),
            );
        }
        if lanes.has("tcp") {
            set(&of("TCP_", "TX_SEG_SIZE"), &SEGMENT_BYTES.to_string());
            set(&of("TCP_", "RX_SEG_SIZE"), &SEGMENT_BYTES.to_string());
            set(&of("TCP_", "CONN_NB"), "y");
            if self.has_port_range() {
                set(&of("TCP_", "PORT_RANGE"), &format!("{}-{}", self.ports.start(), self.ports.end()));
            }
        }
        if lanes.any(Lane::is_card) && !self.device.is_gpu() {
            // Without its cache UCX reckons with a registration for each put, and would copy all but long ones.
            // A GPU's short puts have no such copy, so below a threshold they would be emulated.
            set("ZCOPY_THRESH", "4k");
        }
        if lanes.any(Lane::is_card) {
            // One read must cover all the puts before it.
            set("MAX_RMA_RAILS", "1");
            // Only handshakes are received. At UCX's defaults each worker would pin 70 MB for them.
            set("IB_RX_QUEUE_LEN", "128");
            set("IB_RX_BUFS_GROW", "128");
            set("IB_TX_BUFS_GROW", "64");
        }
        if lanes.any(Lane::is_card) && !api.is_at_least(16) {
            // A card had a cache of its own then, which would keep a key valid after the fence.
            set("REG_METHODS", "direct");
        }
        if lanes.any(|lane| !lane.has_fence()) {
            // In peer-error mode, such a lane otherwise carries no put itself.
            set("RNDV_THRESH", "inf");
        }
        if lanes.has("cuda_ipc") {
            // The trial of a pool is a get, which is otherwise off without NVLink.
            set(&of("CUDA_IPC_", "ENABLE_GET_ZCOPY"), "on");
            if !api.is_at_least(22) {
                // The cache is the whole process's, and would keep a dead peer's memory mapped.
                set(&of("CUDA_IPC_", "CACHE"), "n");
            }
        }
        if api.is_at_least(22) {
            // It would turn a put into a rendezvous, which the receiver carries out.
            set("RMA_PPLN_ENABLE", "n");
        }
        settings
    }
}

/// Whether the same card has a better lane for the same job. One without a fence is used only for want of any other.
fn is_needless(lane: &Lane, found: &Lanes) -> bool {
    let card_has =
        |test: &dyn Fn(&Lane) -> bool| found.any(|other| other.device == lane.device && test(other));
    match lane.transport.strip_suffix("_verbs") {
        Some(kind) => card_has(&|other| other.transport == format!("{kind}_mlx5")),
        None => !lane.has_fence() && card_has(&Lane::is_connection),
    }
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names)).join(",")
}

#[cfg(test)]
mod tests {
    use disagg_core::staging::RingShape;
    use disagg_testkit::present;

    use super::*;

    const CARD: &str = "NET_DEVICES=mlx5_0:1";
    const SHORT_QUEUES: &str = "MAX_RMA_RAILS=1 IB_RX_QUEUE_LEN=128 IB_RX_BUFS_GROW=128 IB_TX_BUFS_GROW=64";

    fn scope(device: Device) -> Scope {
        let mut setup = LinkSetup::new([].into(), device, RingShape::new(1, 1, 64));
        setup.named = false;
        Scope::of(&setup, true)
    }

    fn lanes(names: &str) -> Lanes {
        Lanes::of_context(&String::from_iter(names.split(' ').map(|lane| format!("# resource 0 : {lane}\n"))))
    }

    fn narrowed(scope: Scope, found: &Lanes) -> String {
        scope.choose_cards(found, Path::new("/nonesuch"), None, 0).narrow(found).unwrap().to_string()
    }

    #[test]
    fn a_setting_is_made_only_for_the_lanes_and_versions_that_need_it() {
        let Some(api) = present("ucx", Api::load(None)) else { return };
        let host = Device::Host;
        let gpu = Device::Cuda(0);
        for (device, minor, lane, expected) in [
            (gpu, 16, "rc_mlx5/mlx5_0:1", &*format!("{CARD} {SHORT_QUEUES}")),
            (gpu, 15, "rc_mlx5/mlx5_0:1", &format!("{CARD} {SHORT_QUEUES} REG_METHODS=direct")),
            (gpu, 19, "srd/mlx5_0:1", &format!("{CARD} {SHORT_QUEUES} RNDV_THRESH=inf")),
            (host, 16, "rc_mlx5/mlx5_0:1", &format!("{CARD} ZCOPY_THRESH=4k {SHORT_QUEUES}")),
            (gpu, 16, "cuda_ipc/cuda", "ENABLE_GET_ZCOPY=on CACHE=n"),
            (gpu, 21, "cuda_ipc/cuda", "CUDA_IPC_ENABLE_GET_ZCOPY=on CUDA_IPC_CACHE=n"),
            (gpu, 22, "cuda_ipc/cuda", "CUDA_IPC_ENABLE_GET_ZCOPY=on RMA_PPLN_ENABLE=n"),
        ] {
            let settings = scope(device).settings(&Api { version: [1, minor, 0], ..api }, &lanes(lane));
            let own = settings.iter().skip_while(|(name, _)| name != "PROTO_ENABLE").skip(1);
            assert_eq!(
                Vec::from_iter(own.map(|(name, value)| format!("{name}={value}"))).join(" "),
                expected
            );
        }
    }

    #[test]
    fn tcp_opens_only_when_named_and_no_wider_than_the_control_connection() {
        let found = lanes("tcp/lo tcp/eth0 cuda_ipc/cuda rc_mlx5/mlx5_0:1");
        for (device, tcp, loopback, lanes) in [
            (Device::Host, false, false, "rc_mlx5/mlx5_0:1"),
            (Device::Host, true, true, "tcp/lo, rc_mlx5/mlx5_0:1"),
            (Device::Cuda(0), true, false, "tcp/lo, tcp/eth0, cuda_ipc/cuda, rc_mlx5/mlx5_0:1"),
        ] {
            assert_eq!(narrowed(Scope { tcp, loopback, ..scope(device) }, &found), lanes);
        }
    }

    #[test]
    fn a_sender_that_cannot_be_watched_shares_no_memory() {
        let found = lanes("sysv/memory cma/memory cuda_copy/cuda cuda_ipc/cuda rc_mlx5/mlx5_0:1");
        let apart = Scope { same_host: false, ..scope(Device::Cuda(0)) };
        assert_eq!(narrowed(apart, &found), "cuda_copy/cuda, rc_mlx5/mlx5_0:1");
    }

    #[test]
    fn a_card_keeps_one_kind_of_connection_and_of_datagram_and_a_lane_without_a_fence_only_if_it_has_no_other()
     {
        let found =
            lanes("dc_mlx5/a:1 rc_verbs/a:1 rc_mlx5/a:1 ud_verbs/a:1 ud_mlx5/a:1 srd/b:1 ud_verbs/b:1");
        assert_eq!(narrowed(scope(Device::Host), &found), "rc_mlx5/a:1, ud_mlx5/a:1, srd/b:1, ud_verbs/b:1");
    }

    #[test]
    fn a_gpu_gets_the_card_on_its_own_switch_and_later_a_spare_one() {
        let sysfs = tempfile::tempdir().unwrap();
        for (link, device) in [
            ("class/infiniband/mlx5_0/device", "pci0000:10/0000:10:01.0/0000:11:00.0"),
            ("class/infiniband/mlx5_1/device", "pci0000:20/0000:20:01.0/0000:21:00.0"),
            ("bus/pci/devices/0000:22:00.0", "pci0000:20/0000:20:01.0/0000:22:00.0"),
        ] {
            let [link, device] = [link, device].map(|path| sysfs.path().join(path));
            std::fs::create_dir_all(&device).unwrap();
            std::fs::create_dir_all(link.parent().unwrap()).unwrap();
            std::os::unix::fs::symlink(device, link).unwrap();
        }
        let found = lanes("rc_mlx5/mlx5_0:1 rc_mlx5/mlx5_1:1");
        for (turn, expected, is_spare) in [(0, "rc_mlx5/mlx5_1:1", false), (2, "rc_mlx5/mlx5_0:1", true)] {
            let scope = scope(Device::Cuda(0)).choose_cards(&found, sysfs.path(), Some("0000:22:00.0"), turn);
            assert_eq!(
                (&*scope.narrow(&found).unwrap().to_string(), scope.has_spare_card),
                (expected, is_spare)
            );
        }
    }
}
