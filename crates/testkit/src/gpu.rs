//! Skipping a test, aloud, where there is no GPU.

use std::io::Write;

use disagg_memory::Device;

/// The first GPU. Without one it says that the calling test skipped.
///
/// # Panics
/// If there is none and `DISAGG_REQUIRE_GPU` is set.
pub fn gpu() -> Option<Device> {
    let Err(reason) = Device::gpu_count() else { return Some(Device::Cuda(0)) };
    assert!(std::env::var_os("DISAGG_REQUIRE_GPU").is_none(), "DISAGG_REQUIRE_GPU is set, but: {reason}");
    let line = format!("skipped {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    // The test harness would swallow `eprintln!`.
    let _ = std::io::stderr().write_all(line.as_bytes());
    None
}
