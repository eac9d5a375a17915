//! Two make-believe hosts, as network namespaces on a switch of their own. It needs root, and `ip`.

use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Spec;

const INTERFACE: &str = "fabric0";
const INTERFACE_VARIABLES: [&str; 3] = ["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME"];

/// The namespaces of the two hosts, and of the switch. Dropping it deletes them.
pub struct Network {
    hosts: [String; 2],
    switch: String,
}

impl Network {
    /// Makes one, or says why it cannot.
    pub fn new() -> Result<Self, String> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = || format!("disagg-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let network = Self { hosts: [name(), name()], switch: name() };
        let Self { hosts, switch } = &network;
        for namespace in network.namespaces() {
            ip(&format!("netns add {namespace}"))?;
        }
        ip(&format!("-n {switch} link add switch up type bridge"))?;
        for (index, host) in hosts.iter().enumerate() {
            ip(&format!(
                "-n {switch} link add port{index} up master switch type veth peer {INTERFACE} netns {host}"
            ))?;
            ip(&format!("-n {host} address add {}/24 dev {INTERFACE}", address(index)))?;
            for link in ["lo", INTERFACE] {
                ip(&format!("-n {host} link set {link} up"))?;
            }
        }
        Ok(network)
    }

    /// Puts an instance of one rank on host 0 or 1, under a cluster secret.
    pub fn place(&self, host: usize, mut spec: Spec) -> Spec {
        spec.launcher = ["ip", "netns", "exec", &self.hosts[host]].map(String::from).into();
        let spec = spec.set("bind", address(host)).set("secrets", "a secret of the test's own");
        INTERFACE_VARIABLES.iter().fold(spec, |spec, name| spec.variable(name, INTERFACE))
    }

    /// A command that runs the program given as its arguments on host 0 or 1.
    pub fn enter(&self, host: usize) -> Command {
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", &self.hosts[host]])
            .envs(INTERFACE_VARIABLES.map(|name| (name, INTERFACE)));
        command
    }

    /// Moves the calling thread, and those that it starts, to host 0 or 1.
    pub fn move_thread_to(&self, host: usize) {
        let namespace =
            std::fs::File::open(format!("/run/netns/{}", self.hosts[host])).expect("the namespace");
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None).expect("entering a namespace");
    }

    /// The address of host 0 or 1.
    pub fn address(&self, host: usize) -> String {
        address(host)
    }

    /// How many bytes have reached host 0 or 1 through the switch.
    pub fn received_bytes(&self, host: usize) -> u64 {
        let counter = format!("/sys/class/net/{INTERFACE}/statistics/rx_bytes");
        let output = self.enter(host).args(["cat", &counter]).output().expect("reading a counter");
        String::from_utf8_lossy(&output.stdout).trim().parse().expect("a count of bytes")
    }

    /// Drops all packets, and tells neither host.
    pub fn partition(&self) {
        ip(&format!("-n {} link set port0 nomaster", self.switch)).expect("unplugging a port");
    }

    /// Lets them pass again.
    pub fn heal(&self) {
        ip(&format!("-n {} link set port0 master switch", self.switch)).expect("plugging a port in");
    }

    fn namespaces(&self) -> impl Iterator<Item = &String> {
        self.hosts.iter().chain([&self.switch])
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for namespace in self.namespaces() {
            let _ = ip(&format!("netns delete {namespace}"));
        }
    }
}

fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

fn ip(arguments: &str) -> Result<(), String> {
    let output =
        Command::new("ip").args(arguments.split(' ')).output().map_err(|cause| format!("ip: {cause}"))?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).trim().into()) }
}
