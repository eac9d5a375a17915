//! Runs GPU tests where there is no GPU: our real code and the kernels' real source, over a driver of our own.
//!
//! That checks the schedule, the tables and the kernels' arithmetic. It says nothing of the PTX, or of a GPU's ordering.

use std::process::Command;

use disagg_memory::Device;

use crate::present;

const EMULATED: &str = "DISAGG_TEST_EMULATED";

/// Whether the GPUs are the driver's of [`run_tests`]. If not, it prints that the calling test was skipped.
pub fn is_in_use() -> bool {
    let found = std::env::var_os(EMULATED).ok_or("it runs only over the emulated driver");
    present("emulator", found).is_some()
}

/// Builds the driver in `folder`, and runs those of this program's tests over it whose names contain one of `filters`.
///
/// # Panics
/// If one fails, or a filter matches none.
pub fn run_tests(folder: &str, filters: &[&str]) {
    let has_cuda = match Device::gpu_count() {
        Err(error) if error.to_string().contains("`cuda` feature") => Err(error),
        _ => Ok(()),
    };
    let compiler = Command::new("c++").arg("--version").output().map_err(|cause| format!("no c++: {cause}"));
    if present("cuda", has_cuda).is_none() || present("cc", compiler).is_none() {
        return;
    }
    std::fs::create_dir_all(folder).expect("a folder for the driver");
    let compiled = Command::new("c++")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC"])
        .args(["-I../memory/src/cuda", "src/emulator/driver.cpp", "-o"])
        .arg(format!("{folder}/libcuda.so.1"))
        .status();
    assert!(compiled.expect("the compiler runs").success());

    let output = Command::new(std::env::current_exe().expect("this program's path"))
        .args(filters)
        .env("LD_LIBRARY_PATH", folder)
        .env("DISAGG_REQUIRE_GPU", "1")
        .env(EMULATED, "1")
        .output()
        .expect("the tests run");
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{printed}");
    for filter in filters {
        assert!(printed.contains(filter), "no test matches {filter}: {printed}");
    }
}
