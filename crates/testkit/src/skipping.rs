//! Skipping a test, aloud, where its GPU or its library is absent.

use std::fmt::Display;
use std::io::Write;

use disagg_memory::Device;

/// Gives the thing called `name`, if it was `found`. Otherwise it prints that the calling test was skipped, and why.
///
/// # Panics
/// If the thing is absent and the variable `DISAGG_REQUIRE_<NAME>` is set.
pub fn present<T>(name: &str, found: Result<T, impl Display>) -> Option<T> {
    let variable = format!("DISAGG_REQUIRE_{}", name.to_uppercase());
    let reason = match found {
        Ok(thing) => return Some(thing),
        Err(reason) => reason,
    };
    assert!(std::env::var_os(&variable).is_none(), "{variable} is set, but: {reason}");
    let line = format!("skipped {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    // The test harness would swallow `eprintln!`.
    let _ = std::io::stderr().write_all(line.as_bytes());
    None
}

/// The first GPU, if it is [`present`].
///
/// # Panics
/// If there is none and `DISAGG_REQUIRE_GPU` is set.
pub fn gpu() -> Option<Device> {
    present("gpu", Device::gpu_count()).map(|_| Device::Cuda(0))
}
