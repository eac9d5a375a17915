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
        let descriptors =
            entries("/proc/self/fd").filter_map(|link| Some(fs::read_link(link).ok()?.display().to_string()));
        let maps = fs::read_to_string("/proc/self/maps").expect("procfs");
        let shared = maps.lines().filter(|line| line.contains("memfd:") || line.contains("/dev/shm"));
        Self {
            threads: threads
                .filter(|name| !beside_gpu || name.starts_with("disagg-"))
                .filter(counts)
                .collect(),
            descriptors: descriptors.filter(|_| !beside_gpu).filter(counts).collect(),
            mappings: shared.filter(|_| !beside_gpu).map(String::from).filter(counts).collect(),
        }
    }
}
