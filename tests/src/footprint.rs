//! What this process holds of the system.

use std::fs;

/// Its threads, its descriptors (ports among them), and its mappings of shared memory.
#[derive(Debug, PartialEq)]
pub(crate) struct Footprint {
    threads: Vec<String>,
    descriptors: Vec<String>,
    mappings: Vec<String>,
}

impl Footprint {
    /// The CUDA driver keeps what it opens for good, so beside a GPU only our own threads count.
    pub fn now(beside_gpu: bool, kept_by_library: &[String]) -> Self {
        let counts = |name: &String| !kept_by_library.iter().any(|kept| name.contains(kept));
        let entries = |folder| fs::read_dir(folder).expect("procfs").flatten().map(|entry| entry.path());
        let threads =
            entries("/proc/self/task").filter_map(|task| fs::read_to_string(task.join("comm")).ok());
        // An inherited descriptor's file may be deleted meanwhile, which changes its name.
        let descriptors = entries("/proc/self/fd").filter_map(|link| {
            Some(fs::read_link(link).ok()?.display().to_string().replace(" (deleted)", ""))
        });
        let maps = fs::read_to_string("/proc/self/maps").expect("procfs");
        let shared = maps.lines().filter(|line| line.contains("memfd:") || line.contains("/dev/shm"));
        let threads =
            threads.filter(|name| !beside_gpu || name.starts_with("disagg-")).filter(counts).collect();
        if beside_gpu {
            return Self { threads, descriptors: Vec::new(), mappings: Vec::new() };
        }
        Self {
            threads,
            descriptors: descriptors.filter(counts).collect(),
            mappings: shared.map(String::from).filter(counts).collect(),
        }
    }
}

/// How much another process holds.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Its resident memory of its own, which leaves out mappings of its peers.
    pub private_kib: u64,
    /// Its resident shared memory.
    pub shared_kib: u64,
    /// The memory that network cards have pinned for it.
    pub pinned_kib: u64,
    /// Its threads.
    pub threads: u64,
    /// Its descriptors.
    pub descriptors: usize,
    /// Its mappings of shared memory.
    pub mappings: usize,
}

impl Usage {
    /// That of the process with this id.
    pub fn of(pid: u32) -> Self {
        let [status, maps] =
            ["status", "maps"].map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).expect("procfs"));
        let number = |key: &str| {
            status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
        };
        Self {
            private_kib: number("RssAnon:").or_else(|| number("VmRSS:")).expect("a size"),
            shared_kib: number("RssShmem:").unwrap_or(0),
            pinned_kib: number("VmPin:").unwrap_or(0),
            threads: number("Threads:").expect("a count"),
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).expect("procfs").count(),
            mappings: maps
                .lines()
                .filter(|line| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s')))
                .count(),
        }
    }
}
