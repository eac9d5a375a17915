use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::processes::children;
use crate::{ENDLESS, MOVING, SMALL, command, json, without_libraries};

/// The transports that are available, given that each has passed every check and each other has its reason.
#[track_caller]
pub fn passed(sweep: &Value) -> Vec<&str> {
    let (available, others): (Vec<_>, Vec<_>) =
        sweep["transports"].as_array().unwrap().iter().partition(|row| row["available"] == true);
    assert!(others.iter().all(|row| row["problem"].is_string()), "{sweep}");
    for row in &available {
        assert!(row["passed"] == true && row["bench"]["verified"] == true, "{row}");
        assert_eq!(row["bench"]["transport"], row["transport"]);
        assert_eq!(row["kill"]["pages"], "released");
        let figures = [&row["share"], &row["cancel"]["released_ms"], &row["kill"]["reported_ms"]];
        assert!(figures.iter().all(|figure| figure.as_f64() > Some(0.0)), "{row}");
    }
    available.iter().map(|row| row["transport"].as_str().unwrap()).collect()
}

#[test]
fn a_sweep_has_a_row_for_every_transport_and_a_reason_for_each_that_is_unavailable() {
    let output = without_libraries(command(&format!("{SMALL} --gen tp2 --sweep"))).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    let rows = text.lines().skip_while(|line| !line.starts_with("transport")).skip(1).take(5);
    let (names, paths): (Vec<_>, Vec<_>) =
        rows.map(|row| Vec::from_iter(row.split_whitespace())).map(|cells| (cells[0], cells[2])).unzip();
    assert_eq!(names, ["local", "efa", "ucx", "nccl", "tcp"]);
    assert_eq!(paths, ["mapped", "unavailable", "unavailable", "unavailable", "staged"]);
    assert_eq!(["released in", "pages released"].map(|words| text.matches(words).count()), [2, 2], "{text}");
    assert!(text.lines().any(|line| line.starts_with("ucx is unavailable") && line.contains("install UCX")));
}

#[test]
fn ranks_that_the_mishap_passes_by_still_come_through() {
    for (transport, flags) in [
        ("local", "--ctx pp2 --gen pp2 --workflow sync --concurrency 2"),
        ("tcp", "--ctx dp2 --gen dp2 --workflow generation-first"),
        ("tcp", "--ctx cp2 --gen cp2 --cached-tokens 40"),
    ] {
        let sweep = json(&mut command(&format!("{SMALL} --sweep --transport {transport} {flags}")));
        assert_eq!(passed(&sweep), [transport], "{flags}");
    }
}

#[test]
fn a_transport_that_fails_fails_the_sweep_but_the_others_are_still_tried() {
    let mut sweep = without_libraries(command(&format!("{ENDLESS} --sweep --json")));
    sweep.env("DISAGG_LOG", "info");
    let mut sweep = sweep.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut last = String::new();
    for line in BufReader::new(sweep.stderr.take().unwrap()).lines() {
        last = line.unwrap();
        if last.contains(MOVING) {
            kill_process(children(sweep.id())[0], Signal::KILL).unwrap();
        }
    }
    let output = sweep.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*last), (Some(1), "error: a check failed on local, tcp"));
    let row = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["transports"][4];
    assert!(
        row["passed"] == false && row["problem"].as_str().unwrap().contains("killed by signal 9"),
        "{row}"
    );
}

#[test]
fn a_sweep_that_can_show_nothing_does_not_pass() {
    for (flags, status, cause) in [
        ("--transport ucx", 1, "no transport that was asked for is available"),
        ("--block-tokens 25 --cached-tokens 75", 2, "--sweep needs bytes to move"),
        ("--layer-us 5", 2, "--layer-us"),
    ] {
        let output =
            without_libraries(command(&format!("{SMALL} --ctx tp1 --sweep {flags}"))).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(log.contains(cause) && output.status.code() == Some(status), "{flags}: {output:?}");
    }
}
