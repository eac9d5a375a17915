//! Runs the GPU's tests where there is no GPU: the real engine and the kernels' real source, over a driver of our own.
//!
//! That checks the schedule, the tables and the kernels' arithmetic. It says nothing of the PTX, or of a GPU's ordering.

use std::process::Command;

use disagg_memory::Device;
use disagg_testkit::present;

#[test]
fn an_emulated_device_passes_the_same_tests() {
    let has_cuda = match Device::gpu_count() {
        Err(error) if error.to_string().contains("`cuda` feature") => Err(error),
        _ => Ok(()),
    };
    let compiler = Command::new("c++").arg("--version").output().map_err(|cause| format!("no c++: {cause}"));
    if present("cuda", has_cuda).is_none() || present("cc", compiler).is_none() {
        return;
    }
    let folder = format!("{}/emulated-gpu", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&folder).unwrap();
    let compiled = Command::new("c++")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-I."])
        .args(["-DKERNELS=\"../memory/src/cuda/kernels.cu\"", "tests/engines/emulator/driver.cpp", "-o"])
        .arg(format!("{folder}/libcuda.so.1"))
        .status();
    assert!(compiled.unwrap().success());

    let output = Command::new(std::env::current_exe().unwrap())
        .arg("gpu::")
        .env("LD_LIBRARY_PATH", folder)
        .env("DISAGG_REQUIRE_GPU", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && printed.contains("gpu::random_cases_arrive_intact ... ok"),
        "{printed}"
    );
}
