//! Our side of the CUDA driver, against a fake one. Each test has GPUs of its own, whose ways are in `fake.c`.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::process::Command;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use disagg_core::ErrorKind;
use disagg_memory::{Device, Region};

const ONLY_FREEING_WAITS: u32 = 0;
const NOTHING_WAITS: u32 = 1;
const UNKNOWN_CODES: u32 = 2;
const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough for what must not happen to have happened.
const A_WHILE: Duration = Duration::from_millis(50);

struct Fake {
    set_busy: extern "C" fn(u32, i32),
    enter_other_context: extern "C" fn(u32),
}

/// Once it is loaded, it is what the name `libcuda.so.1` stands for.
fn fake() -> &'static Fake {
    static FAKE: OnceLock<Fake> = OnceLock::new();
    FAKE.get_or_init(|| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/fake.c");
        let file = format!("{}/fake-cuda-{}.so", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", &file];
        assert!(Command::new("cc").args(arguments).status().unwrap().success());
        // SAFETY: the file is the fake, and these are its functions' signatures.
        unsafe {
            let library = libc::dlopen(CString::new(&*file).unwrap().as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null());
            std::fs::remove_file(&file).unwrap();
            let find = |name: &CStr| libc::dlsym(library, name.as_ptr());
            Fake {
                set_busy: std::mem::transmute::<*mut c_void, extern "C" fn(u32, i32)>(find(c"set_busy")),
                enter_other_context: std::mem::transmute::<*mut c_void, extern "C" fn(u32)>(find(
                    c"enter_other_context",
                )),
            }
        }
    })
}

fn open(ordinal: u32) -> Device {
    fake();
    drop(Device::Cuda(ordinal).enter().unwrap());
    Device::Cuda(ordinal)
}

/// The engine's kernels, which run until this is dropped.
struct Busy(u32);

impl Busy {
    fn on(ordinal: u32) -> Self {
        (fake().set_busy)(ordinal, 1);
        Self(ordinal)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        (fake().set_busy)(self.0, 0);
    }
}

#[test]
fn a_code_that_no_bindings_know_is_an_error_with_its_number() {
    let error = open(UNKNOWN_CODES).free_bytes().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert_eq!(error.to_string(), "cuMemGetInfo_v2 failed: CUDA error 31337");
}

#[test]
fn an_older_driver_fails_only_the_calls_that_it_lacks() {
    let device = open(3);
    assert_eq!(device.free_bytes(), Ok(1 << 30));
    let error = device.pci_address().unwrap_err();
    assert!(error.to_string().contains("driver has no cuDeviceGetPCIBusId"), "{error}");
}

#[test]
fn queued_work_is_followed_by_whichever_call_waits_for_it() {
    for ordinal in [4, ONLY_FREEING_WAITS] {
        let device = open(ordinal);
        let busy = Busy::on(ordinal);
        let signals = [(); 2].map(|()| device.queued_work().unwrap().unwrap());
        std::thread::sleep(A_WHILE);
        assert!(signals.iter().all(|signal| signal.fired() == Ok(false)));
        drop(busy);
        let deadline = Instant::now() + PATIENCE;
        while signals.iter().any(|signal| signal.fired() != Ok(true)) {
            assert!(Instant::now() < deadline, "a signal never fired");
            std::thread::yield_now();
        }
    }
}

#[test]
fn following_queued_work_is_refused_where_no_call_waits_for_it() {
    let error = open(NOTHING_WAITS).queued_work().err().unwrap();
    assert!(error.to_string().contains("no safe way"), "{error}");
}

#[test]
fn following_queued_work_is_refused_from_another_context_of_the_same_device_only() {
    let same = open(5);
    let other = open(3);
    (fake().enter_other_context)(5);
    assert_eq!(same.queued_work().err().unwrap().kind(), ErrorKind::Invalid);
    assert!(other.queued_work().is_ok());
}

#[test]
fn waiting_goes_on_after_the_loaded_modules_have_run_out() {
    let device = open(6);
    (0..3000).try_for_each(|_| device.wait_for_queued_work()).unwrap();
}

#[test]
fn dropped_memory_is_let_go_after_the_queued_work_and_nobody_waits_for_that() {
    for ordinal in [7, NOTHING_WAITS] {
        let device = open(ordinal);
        let (owner, alive) = mpsc::channel::<()>();
        // SAFETY: nothing reads or writes the fake's memory.
        let region =
            unsafe { Region::from_raw(device, std::ptr::without_provenance_mut(4096), 64, owner) }.unwrap();
        let busy = Busy::on(ordinal);
        drop(region);
        assert_eq!(alive.recv_timeout(A_WHILE), Err(mpsc::RecvTimeoutError::Timeout));
        assert_eq!(device.check_room(1 << 20), Ok(()));
        drop(busy);
        assert_eq!(alive.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    }
}
