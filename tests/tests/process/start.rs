//! What a start loads, and how it fails.

use std::fs;
use std::process::Command;

use disagg_testkit::present;
use disagg_tests::assert_error;
use disagg_transceiver::{ErrorKind, Settings, Transceiver};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Pair, alone, available, cache, over};

fn has_loaded(library: &str) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains(library)
}

#[test]
fn without_a_card_auto_loads_no_library() {
    let has_card = fs::exists("/dev/infiniband").unwrap();
    let Some(()) = present("no_card", if has_card { Err("this host has RDMA cards") } else { Ok(()) }) else {
        return;
    };
    alone(&["auto"], &[], |_| {
        Pair::start(&over("auto").ignore_environment()).unwrap().transfer(1).unwrap();
        assert_eq!(["libucp", "libfabric", "libnccl"].map(has_loaded), [false; 3]);
    });
}

#[test]
fn auto_loads_at_the_start_a_library_that_it_may_need() {
    alone(&available(&["ucx", "efa"]), &[], |transport| {
        let (key, file) = if transport == "ucx" {
            ("ucx_library", "libucp.so.0")
        } else {
            ("efa_library", "libfabric.so.1")
        };
        assert!(!has_loaded(file));
        let _pair = Pair::start(&Settings::default().with(key, file).unwrap()).unwrap();
        assert!(has_loaded(file));
    });
}

#[test]
fn a_ucx_that_can_abort_is_refused_by_its_version_when_named_and_passed_over_by_auto() {
    let folder = tempfile::tempdir().unwrap();
    let source = "void ucp_get_version(int *a, int *b, int *c) { *a = 1; *b = 13; *c = 1; }";
    fs::write(folder.path().join("old.c"), source).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "old.c", "-o", "old.so"]).current_dir(&folder).status();
    let Some(_) = present("cc", built) else { return };
    let with_old =
        |transport| over(transport).ucx_library(Some(folder.path().join("old.so"))).ignore_environment();
    let refusal = Pair::start(&with_old("ucx")).err().unwrap();
    assert_error(&refusal, ErrorKind::Unavailable, &["is version 1.13.1", "install UCX"]);
    Pair::start(&with_old("auto")).unwrap().transfer(1).unwrap();
}

/// Each thread's stack takes 1 GiB of addresses here, so a limit on those counts threads.
#[test]
fn whichever_thread_cannot_be_started_the_start_gives_an_error() {
    let variables = [("RUST_MIN_STACK", "1073741824"), ("MALLOC_ARENA_MAX", "1")];
    alone(&["tcp"], &variables, |transport| {
        let cache = cache();
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        let in_use =
            pages.split(' ').next().unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64;
        let start_with_room_for = |threads: u64| {
            let current = Some(in_use + (threads << 30) + (1 << 29));
            setrlimit(Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap();
            Transceiver::builder(&cache).settings(over(transport).copy_threads(Some(2))).start_blocking()
        };
        for threads in 0..5 {
            assert_error(
                &start_with_room_for(threads).unwrap_err(),
                ErrorKind::Device,
                &["cannot start a thread"],
            );
        }
        start_with_room_for(16).unwrap();
    });
}
