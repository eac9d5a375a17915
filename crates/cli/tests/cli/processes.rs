//! Finds a command's ranks, and sees that they end.

use std::time::{Duration, Instant};

use rustix::process::Pid;

pub const STEERING: [&str; 4] = ["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME", "NCCL_HOSTID"];

pub fn children(parent: u32) -> Vec<Pid> {
    let all = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
    all.filter(|pid| stat(*pid).is_some_and(|(_, its)| its == parent)).collect()
}

/// Which of the variables that steer the libraries it has.
pub fn steering(pid: Pid) -> Vec<&'static str> {
    let environment = std::fs::read(format!("/proc/{}/environ", pid.as_raw_nonzero())).unwrap();
    let is_set =
        |name: &&str| environment.split(|byte| *byte == 0).any(|pair| pair.starts_with(name.as_bytes()));
    STEERING.into_iter().filter(is_set).collect()
}

/// Whether the process is alive, and its parent.
fn stat(pid: Pid) -> Option<(bool, u32)> {
    let text = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()? != "Z", fields.next()?.parse().ok()?))
}

pub fn assert_all_end(ranks: &[Pid]) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while ranks.iter().any(|rank| stat(*rank).is_some_and(|(alive, _)| alive)) {
        assert!(Instant::now() < deadline, "a rank outlived the command");
        std::thread::sleep(Duration::from_millis(5));
    }
}
