//! Where the transport does not apply, and what loading the library does to the process.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use disagg_core::staging::RingShape;
use disagg_core::{Error, ErrorKind};
use disagg_memory::{Device, Region};
use disagg_testkit::present;
use disagg_tests::{assert_error, within};
use disagg_transport::{LinkSetup, Relay, Transport};
use disagg_transport_nccl::Nccl;

const GPU: Device = Device::Cuda(0);

/// Its variables, but for the one that other tests set, and its signal handlers.
pub fn process_state() -> (Vec<(OsString, OsString)>, Vec<usize>) {
    // SAFETY: all zeros is a valid value of the C struct, and the call only fills it.
    let handler = |signal| unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    (std::env::vars_os().filter(|(name, _)| name != "NCCL_HOSTID").collect(), (1..32).map(handler).collect())
}

fn refusal(change: impl FnOnce(&mut LinkSetup)) -> Error {
    let ring = RingShape::new(1, 1, 4096);
    let mut setup = LinkSetup::new([Region::allocate_private(1).unwrap()].into(), GPU, ring);
    change(&mut setup);
    let nccl = Nccl::default();
    let error = within(nccl.outlet(&setup, Relay::pair().0)).err().unwrap();
    assert_eq!(within(nccl.inlet(&setup, Relay::pair().0)).err().unwrap(), error);
    error
}

#[test]
fn a_cache_on_the_host_at_either_end_is_passed_over() {
    assert_error(&refusal(|setup| setup.device = Device::Host), ErrorKind::Unavailable, &["host memory"]);
    assert_error(&refusal(|setup| setup.peer_on_gpu = false), ErrorKind::Unavailable, &["the peer's"]);
}

#[test]
fn sockets_are_passed_over_unless_the_transport_is_named() {
    if !Path::new("/dev/infiniband").exists() {
        assert_error(&refusal(|setup| setup.named = false), ErrorKind::Unavailable, &["RDMA", "tcp"]);
    }
}

#[test]
fn a_missing_library_says_what_to_install() {
    let error = Nccl::default().library(Some("/nowhere/libnccl.so.2".into())).probe(GPU).unwrap_err();
    assert_error(&error, ErrorKind::Unavailable, &["/nowhere", "install NCCL 2.27"]);
}

#[test]
fn an_old_library_says_what_to_install() {
    let folder = tempfile::tempdir().unwrap();
    for (code, version) in [(2708, "2.7.8"), (22_605, "2.26.5")] {
        let source = folder.path().join("old.c");
        let library = folder.path().join(version);
        std::fs::write(&source, format!("int ncclGetVersion(int *code) {{ *code = {code}; return 0; }}"))
            .unwrap();
        let cc = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
        let Some(_) = present("cc", cc) else { return };
        let error = Nccl::default().library(Some(library)).probe(GPU).unwrap_err();
        assert_error(&error, ErrorKind::Unavailable, &[version, "install NCCL 2.27"]);
    }
}

#[test]
fn the_library_has_our_functions_and_leaves_the_process_as_it_was() {
    let before = process_state();
    let Some(found) = present("nccl", Nccl::default().probe(GPU)) else { return };
    assert!(found.starts_with("NCCL 2."), "{found}");
    assert_eq!(process_state(), before);
}
