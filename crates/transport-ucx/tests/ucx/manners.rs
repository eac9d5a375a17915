//! What the transport does to its process, and how it refuses.

use std::fs;
use std::process::Command;
use std::time::Duration;

use disagg_core::ErrorKind;
use disagg_core::planner::{Address, Run};
use disagg_memory::Device;
use disagg_testkit::present;
use disagg_transport::Transport;
use disagg_transport_ucx::Ucx;

use crate::rig::{POOL_BYTES, Rig, SENT, alone, count};

fn descriptors() -> Vec<String> {
    let links =
        fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|entry| fs::read_link(entry.path()).ok());
    links.map(|link| link.display().to_string()).collect()
}

/// This process's listening tcp sockets, as the kernel spells their addresses.
fn listeners() -> Vec<String> {
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default());
    let tables = tables.concat();
    let ours = descriptors();
    let rows = tables.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let listening = rows.filter(|row| row[3] == "0A" && ours.contains(&format!("socket:[{}]", row[9])));
    listening.map(|row| row[1].to_string()).collect()
}

/// UCX's sockets survive `exec`, so a test that runs alone inherits those of the tests beside it.
fn listeners_but(inherited: &[String]) -> Vec<String> {
    listeners().into_iter().filter(|address| !inherited.contains(address)).collect()
}

#[test]
fn a_link_leaves_signal_handlers_and_the_environment_as_they_were() {
    let state = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        // SAFETY: all zeros is a valid action, which the call only fills.
        #[allow(unsafe_code)]
        let handler = |signal| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        let ignored = status.lines().find(|line| line.starts_with("SigIgn")).map(String::from);
        (Vec::from_iter((1..32).map(handler)), ignored, Vec::from_iter(std::env::vars_os()))
    };
    alone(&[], || {
        let before = state();
        let Some(rig) = Rig::new("sysv,tcp") else { return };
        let _link = rig.connect().unwrap();
        assert_eq!(state(), before);
    });
}

#[test]
fn unless_it_is_named_it_opens_no_port_and_refuses_tcp() {
    alone(&[], || {
        let inherited = listeners();
        let Some(mut rigs) = Rig::new("sysv,tcp").zip(Rig::new("tcp")).map(<[_; 2]>::from) else { return };
        rigs.iter_mut().flat_map(|rig| &mut rig.setups).for_each(|setup| setup.named = false);
        let (outlet, _inlet) = rigs[0].connect().unwrap();
        assert_eq!((&*outlet.profile().lanes, listeners_but(&inherited)), ("sysv/memory", vec![]));
        let error = rigs[1].connect().err().unwrap();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("name ucx"), "{error}");
    });
}

#[test]
fn its_ports_are_on_loopback_and_in_the_range() {
    alone(&[], || {
        let inherited = listeners();
        let Some(mut rig) = Rig::new("tcp") else { return };
        rig.setups.iter_mut().for_each(|setup| setup.ports = 0x7100..=0x71ff);
        let _link = rig.connect().unwrap();
        let found = listeners_but(&inherited);
        assert!(
            found.len() == 4 && found.iter().all(|address| address.starts_with("0100007F:71")),
            "{found:?}"
        );
    });
}

#[test]
fn a_link_makes_do_with_fewer_workers_before_it_leaves_the_range() {
    alone(&[], || {
        let inherited = listeners();
        let Some(mut rig) = Rig::new("tcp") else { return };
        rig.setups[0].ports = 0x7200..=0x7200;
        rig.setups[1].ports = 0x7201..=0x7202;
        let (outlet, inlet) = rig.connect().unwrap();
        let found = listeners_but(&inherited);
        assert!(
            found.len() == 3 && found.iter().all(|address| address.starts_with("0100007F:72")),
            "{found:?}"
        );
        assert!(outlet.profile().fallback.as_ref().unwrap().contains("fewer workers"));
        assert_eq!(inlet.profile().fallback, None);
        rig.wait(rig.write(&outlet)).unwrap().unwrap();
        assert_eq!(count(rig.pool(), SENT), POOL_BYTES);
    });
}

#[test]
fn links_that_come_and_go_leave_nothing_behind() {
    let footprint = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps.lines().filter(|line| line.contains("/SYSV") || line.contains("/dev/shm"));
        (descriptors().len(), shared.count())
    };
    alone(&[], || {
        for transports in ["tcp", "sysv,posix"] {
            let Some(rig) = Rig::new(transports) else { return };
            let before = footprint();
            for _ in 0..10 {
                let (outlet, _inlet) = rig.connect().unwrap();
                let _unfinished = rig.write(&outlet);
                outlet.close();
            }
            rig.until(|| footprint() <= before && footprint().1 == 0);
        }
    });
}

#[test]
fn an_idle_link_sleeps() {
    let processor_time = || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let stats = tasks.filter_map(|task| fs::read_to_string(task.path().join("schedstat")).ok());
        Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
    };
    alone(&[], || {
        for transports in ["tcp", "sysv"] {
            let Some(rig) = Rig::new(transports) else { return };
            let (outlet, _inlet) = rig.connect().unwrap();
            rig.wait(rig.write(&outlet)).unwrap().unwrap();
            let rest = |millis| rig.within(Duration::from_millis(millis), std::future::pending::<()>());
            rest(50);
            let before = processor_time();
            rest(500);
            let used = processor_time().saturating_sub(before);
            assert!(used < Duration::from_millis(5), "{transports} used {used:?}");
            rig.pool().fill(0).unwrap();
            rig.wait(rig.write(&outlet)).unwrap().unwrap();
            assert_eq!(count(rig.pool(), SENT), POOL_BYTES);
        }
    });
}

#[test]
fn a_run_outside_either_pool_is_refused_whole() {
    let Some(rig) = Rig::new("tcp") else { return };
    let (outlet, _inlet) = rig.connect().unwrap();
    let start = Address::default();
    let end = Address { region: 0, offset: POOL_BYTES - 1 };
    let other = Address { region: 1, offset: 0 };
    for (from, to) in [(start, end), (end, start), (start, other)] {
        let runs = [Run { len: 1, ..Run::default() }, Run { from, to, len: 2 }];
        assert_eq!(rig.wait(outlet.write(&runs)).unwrap_err().kind(), ErrorKind::Protocol);
    }
    assert_eq!(count(rig.pool(), SENT), 0);
}

#[test]
fn a_missing_or_old_library_is_an_error_that_says_what_to_install() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("old.c");
    let library = folder.path().join("libold.so");
    let refusal = |finding: &str| {
        let error = Ucx::default().library(Some(library.clone())).probe(Device::Host).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            [finding, "install UCX 1.14"].iter().all(|words| error.to_string().contains(words)),
            "{error}"
        );
    };
    refusal("libold.so");
    fs::write(&source, "void ucp_get_version(int *a, int *b, int *c) { *a = 1; *b = 13; *c = 1; }").unwrap();
    let built = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
    if present("cc", built).is_some() {
        refusal("is version 1.13.1, which can abort");
    }
}
