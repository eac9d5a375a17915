//! Ranks that a launcher starts, on one host.

use std::process::Command;

use disagg_testkit::present;
use disagg_tests::ClosedPort;
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::processes::assert_all_end;
use crate::ranks::{Ranks, SLURM, TORCHRUN};
use crate::{ENDLESS, SMALL, command, json, runs, under, without_libraries};

fn meeting(port: &ClosedPort, line: &str) -> String {
    format!("{line} --rendezvous {}", port.address)
}

fn mpirun(size: u32, line: &str) -> Command {
    let mut mpirun = Command::new("mpirun");
    let on_loopback = "--mca oob_tcp_if_include lo --mca btl_tcp_if_include lo --host localhost";
    mpirun.args(format!("--oversubscribe --bind-to none {on_loopback} -n {size}").split(' '));
    mpirun.envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")));
    under(mpirun, line)
}

#[test]
fn a_sweep_under_mpirun_kills_ranks_without_ending_the_job() {
    let Some(()) = present("mpirun", runs("mpirun --version")) else { return };
    let port = ClosedPort::reserve();
    let line = meeting(&port, &format!("{SMALL} --ctx pp2 --gen tp2 --sweep"));
    let sweep = json(&mut without_libraries(mpirun(4, &line)));
    assert_eq!(crate::sweep::passed(&sweep), ["local", "tcp"]);
}

#[test]
fn too_few_ranks_under_mpirun_are_reported_once() {
    let Some(()) = present("mpirun", runs("mpirun --version")) else { return };
    let port = ClosedPort::reserve();
    let output = mpirun(3, &meeting(&port, SMALL)).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let complaint = "OMPI_COMM_WORLD_SIZE is 3, but --ctx and --gen need 4 + 4 = 8 ranks";
    assert_eq!((output.status.code(), log.matches(complaint).count()), (Some(2), 1), "{log}");
}

#[test]
fn ranks_of_torchrun_or_slurm_report_what_a_local_run_does() {
    let line = format!("{SMALL} --gen tp2 --transport tcp");
    let keys = |report: &Value| Vec::from_iter(report.as_object().unwrap().keys().cloned());
    let local = json(&mut command(&line));
    for variables in [TORCHRUN, SLURM] {
        let port = ClosedPort::reserve();
        let report =
            Ranks::start(variables, 3, |_| command(&meeting(&port, &format!("{line} --json")))).report();
        assert_eq!(keys(&report), keys(&local));
        for key in ["bytes", "verified", "transport", "path"] {
            assert_eq!(report[key], local[key], "{key}");
        }
    }
}

#[test]
fn a_launchers_variables_alone_change_nothing() {
    let mut bench = command(&format!("{SMALL} --ctx tp1"));
    assert_eq!(json(bench.envs([("RANK", "1"), ("WORLD_SIZE", "7")]))["verified"], true);
}

#[test]
fn ranks_on_other_clocks_are_timed_on_one() {
    const AHEAD_S: f64 = 20.0;
    let unshare = format!("--time --monotonic {AHEAD_S} --fork --kill-child");
    let Some(()) = present("timens", runs(&format!("unshare {unshare} true"))) else { return };
    // The two receivers share a clock that is behind the conductor's, or one of them is ahead of all others.
    for shifted in [0, 2] {
        let port = ClosedPort::reserve();
        let line =
            meeting(&port, &format!("{SMALL} --gen tp2 --workflow generation-first --layer-us 10 --json"));
        let ranks = Ranks::start(TORCHRUN, 3, |rank| {
            let mut starter = Command::new("unshare");
            starter.args(unshare.split(' '));
            if rank == shifted { under(starter, &line) } else { command(&line) }
        });
        let report = ranks.report();
        for key in ["p99_ms", "stream_tail_ms", "clock_error_ms"] {
            let seconds = report[key].as_f64().unwrap() / 1e3;
            assert!(seconds > 0.0 && seconds < AHEAD_S / 2.0, "{key}: {report}");
        }
    }
}

#[test]
fn a_killed_rank_ends_all_and_rank_0_names_it() {
    let port = ClosedPort::reserve();
    let mut launched = Ranks::start(TORCHRUN, 2, |_| command(&meeting(&port, ENDLESS)));
    let ranks = launched.moving();
    kill_process(ranks[1], Signal::KILL).unwrap();
    let log = launched.end_with(1).log;
    assert!(log.contains("generation rank 0: its process was killed by signal 9"), "{log}");
    assert_all_end(&ranks);
}

#[test]
fn a_killed_supervisor_ends_all_and_leaves_no_rank_behind() {
    for killed in [0, 1] {
        let port = ClosedPort::reserve();
        let mut launched = Ranks::start(TORCHRUN, 2, |_| command(&meeting(&port, ENDLESS)));
        let ranks = launched.moving();
        launched.0[killed].0.kill().unwrap();
        let survivor = launched.endings().remove(1 - killed);
        assert!(survivor.log.contains(&format!("error: rank {killed} has left")), "{survivor:?}");
        assert_eq!(survivor.status, Some(1));
        assert_all_end(&ranks);
    }
}

#[test]
fn one_ranks_trouble_is_told_by_rank_0_and_sets_every_status() {
    for (flags, status, cause) in [
        ("--transport ucx --cached-tokens 1", 2, "rank 1: it has other flags than rank 0"),
        ("--transport ucx --cached-tokens 76", 2, "rank 1: --cached-tokens 76 is more than"),
        ("--transport ucx", 1, "install UCX"),
    ] {
        let port = ClosedPort::reserve();
        let line = |rank| meeting(&port, &format!("{SMALL} --ctx tp1 {}", ["--transport ucx", flags][rank]));
        let ending = Ranks::start(SLURM, 2, |rank| without_libraries(command(&line(rank)))).end_with(status);
        assert!(ending.log.contains(cause) && ending.output.is_empty(), "{ending:?}");
    }
}

#[test]
fn a_rank_binds_what_its_settings_give() {
    let port = ClosedPort::reserve();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "bind = '127.0.0.2'").unwrap();
    // With no transport in common, the ranks say where they are.
    let ranks = Ranks::start(TORCHRUN, 2, |rank| {
        let mut bench = command(&meeting(&port, &format!("{SMALL} --ctx tp1")));
        bench.arg("--settings").arg(file.path()).env("DISAGG_TRANSPORTS", ["tcp", "local"][rank]);
        bench
    });
    let log = ranks.end_with(2).log;
    assert!(log.contains("rank 0 (127.0.0.2:"), "{log}");
}

#[test]
fn a_rank_that_cannot_meet_the_others_says_why() {
    let port = ClosedPort::reserve();
    let address = port.address.to_string();
    for (variables, address, status, cause) in [
        ("", &*address, 2, "--rendezvous needs a launcher"),
        ("RANK=one WORLD_SIZE=2", &address, 2, r#"RANK: "one" is not a whole number"#),
        ("RANK=2 WORLD_SIZE=2", &address, 2, "RANK is 2, but WORLD_SIZE is 2"),
        ("RANK=0 WORLD_SIZE=2", "127.0.0.1", 2, "must be rank 0's HOST:PORT"),
        ("RANK=0 WORLD_SIZE=2", "127.0.0.1:0", 2, "the other ranks cannot dial it"),
        ("RANK=0 WORLD_SIZE=2 DISAGG_GROUP_TIMEOUT_MS=50", &address, 1, "rank 1 has not joined"),
        ("RANK=1 WORLD_SIZE=2 DISAGG_GROUP_TIMEOUT_MS=50", &address, 1, "rank 0 did not answer"),
    ] {
        let mut bench = command(&format!("{SMALL} --ctx tp1 --rendezvous {address}"));
        let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let output = bench.env_clear().envs(variables).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(log.contains(cause) && output.status.code() == Some(status), "{cause}: {output:?}");
    }
}
