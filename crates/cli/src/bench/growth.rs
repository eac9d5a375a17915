//! How much a rank's resident memory grows over its idle, connected size.

/// The kernel keeps the peak, so nothing samples it while the clock runs.
#[derive(Clone, Copy)]
pub struct Growth {
    idle: Option<u64>,
}

impl Growth {
    pub fn from_now() -> Self {
        Self { idle: resident("VmRSS:") }
    }

    /// Runs `work`, and gives how far above the idle size it peaked; nothing if the kernel does not say.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> (T, Option<u64>) {
        // Writing 5 resets the peak. Without a reset, the peak might be from before `work`.
        let is_reset = self.idle.is_some() && std::fs::write("/proc/self/clear_refs", "5").is_ok();
        let idle = if is_reset { self.idle } else { None };
        let output = work();
        (output, idle.zip(resident("VmHWM:")).map(|(idle, peak)| peak.saturating_sub(idle)))
    }
}

fn resident(key: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok());
    kib.map(|kib| kib << 10)
}
