//! What a link lets UCX open, and the settings that follow from it.

use std::ops::RangeInclusive;

use disagg_core::{Result, ensure};
use disagg_memory::Device;
use disagg_transport::LinkSetup;

use crate::active_message::SEGMENT_BYTES;
use crate::context::Setting;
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
    ports: RangeInclusive<u16>,
}

impl Scope {
    pub fn of(setup: &LinkSetup) -> Self {
        let loopback = setup.named && setup.local_ip.is_loopback();
        Self { device: setup.device, tcp: setup.named, loopback, ports: setup.ports.clone() }
    }

    pub fn has_port_range(&self) -> bool {
        self.ports != (0..=0)
    }

    pub fn on_any_port(self) -> Self {
        Self { ports: 0..=0, ..self }
    }

    /// Those of the lanes that UCX `found` which it may open.
    pub fn narrow(&self, found: &Lanes) -> Result<Lanes> {
        let on_loopback = |lane: &Lane| lane.is_tcp() && lane.device == "lo";
        let only_loopback = self.loopback && found.any(on_loopback);
        let allowed = |lane: &&Lane| {
            if lane.is_tcp() {
                self.tcp && (on_loopback(lane) || !only_loopback)
            } else {
                self.device.is_gpu() || !lane.is_for_gpus()
            }
        };
        let lanes: Lanes = found.0.iter().filter(allowed).cloned().collect();
        ensure!(
            lanes.any(|lane| !lane.is_for_gpus() && lane.transport != "self"),
            Unavailable,
            "UCX has only {found}, and uses tcp only if both ends' settings name ucx"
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
            set("MM_SEG_SIZE", "60k");
            // Each worker then takes 2.4 MiB for a transport, and not 30.
            set("MM_FIFO_SIZE", "32");
            set("MM_RX_BUFS_GROW", "40");
        }
        if lanes.has("tcp") {
            let networks = lanes.0.iter().filter(|lane| lane.is_tcp() || lane.is_card());
            set("NET_DEVICES", &list(networks.map(|lane| &*lane.device)));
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

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(std::collections::BTreeSet::from_iter(names)).join(",")
}

#[cfg(test)]
mod tests {
    use disagg_testkit::present;

    use super::*;

    #[test]
    fn a_setting_is_made_only_for_the_lanes_and_versions_that_need_it() {
        let Some(api) = present("ucx", Api::load(None)) else { return };
        let host = Device::Host;
        let gpu = Device::Cuda(0);
        for (device, minor, lane, expected) in [
            (gpu, 16, "rc/mlx5_0:1", "MAX_RMA_RAILS=1"),
            (host, 16, "rc/mlx5_0:1", "ZCOPY_THRESH=4k MAX_RMA_RAILS=1"),
            (gpu, 16, "cuda_ipc/cuda", "ENABLE_GET_ZCOPY=on CACHE=n"),
            (gpu, 21, "cuda_ipc/cuda", "CUDA_IPC_ENABLE_GET_ZCOPY=on CUDA_IPC_CACHE=n"),
            (gpu, 22, "cuda_ipc/cuda", "CUDA_IPC_ENABLE_GET_ZCOPY=on RMA_PPLN_ENABLE=n"),
        ] {
            let lanes = Lanes::of_context(&format!("# resource 0 : {lane}"));
            let scope = Scope { device, tcp: false, loopback: false, ports: 0..=0 };
            let settings = scope.settings(&Api { version: [1, minor, 0], ..api }, &lanes);
            let own = settings.iter().skip_while(|(name, _)| name != "PROTO_ENABLE").skip(1);
            assert_eq!(
                Vec::from_iter(own.map(|(name, value)| format!("{name}={value}"))).join(" "),
                expected
            );
        }
    }

    #[test]
    fn tcp_opens_only_when_named_and_no_wider_than_the_control_connection() {
        let found = ["tcp/lo", "tcp/eth0", "cuda_ipc/cuda", "rc_mlx5/mlx5_0:1"];
        let found = Lanes::of_context(&found.map(|lane| format!("# resource 0 : {lane}\n")).concat());
        for (device, tcp, loopback, lanes) in [
            (Device::Host, false, false, "rc_mlx5/mlx5_0:1"),
            (Device::Host, true, true, "tcp/lo, rc_mlx5/mlx5_0:1"),
            (Device::Cuda(0), true, false, "tcp/lo, tcp/eth0, cuda_ipc/cuda, rc_mlx5/mlx5_0:1"),
        ] {
            let scope = Scope { device, tcp, loopback, ports: 0..=0 };
            assert_eq!(scope.narrow(&found).unwrap().to_string(), lanes);
        }
    }
}
