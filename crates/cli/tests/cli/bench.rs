use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::processes::{assert_all_end, children};
use crate::{ENDLESS, MOVING, SMALL, command, json};

#[test]
fn eight_processes_verify_in_every_workflow_over_both_transports() {
    for (transport, path) in [("auto", "mapped"), ("tcp", "staged")] {
        for workflow in ["context-first", "generation-first", "sync"] {
            let report =
                json(&mut command(&format!("{SMALL} --transport {transport} --workflow {workflow}")));
            let named = if transport == "auto" { "local" } else { transport };
            assert_eq!(
                [&report["transport"], &report["path"], &report["memory"]],
                [named, path, "host"],
                "{workflow}"
            );
            assert_eq!(report["verified"], true);
            assert_eq!(report["bytes"], 96 * 23_040 * 4 / 3);
            let number = |key: &str| report[key].as_f64().unwrap();
            assert!((number("gb_per_s") * number("p50_ms") * 1e6 / number("bytes") - 1.0).abs() < 1e-9);
            assert!(number("p99_ms") >= number("p50_ms") && number("limit_gb_per_s") > 0.0);
        }
    }
}

#[test]
fn unlike_sides_verify() {
    for flags in [
        "--ctx dp2pp2 --gen dp2tp2 --workflow generation-first",
        "--ctx dp2 --gen dp2pp2 --workflow sync",
        "--ctx cp2 --gen tp2cp2 --gen-block-tokens 7 --gen-layout layers-nhd --dtype nvfp4",
        "--ctx pp2 --cached-tokens 70 --concurrency 2 --transport tcp",
        "--gen tp2 --block-tokens 25 --cached-tokens 75",
    ] {
        assert_eq!(json(&mut command(&format!("{SMALL} {flags}")))["verified"], true, "{flags}");
    }
}

#[test]
fn settings_reach_the_ranks_and_the_path_is_the_one_taken() {
    for workflow in ["context-first", "sync"] {
        let mut bench = command(&format!("{SMALL} --gen tp2 --workflow {workflow}"));
        let report = json(bench.env("DISAGG_FORCE_STAGING", "true"));
        assert_eq!([&report["transport"], &report["path"]], ["local", "staged"]);
    }
}

#[test]
fn the_report_says_what_crossed_the_link_and_whether_it_was_encrypted() {
    for (transport, encryption, encrypted) in
        [("tcp", "auto", false), ("tcp", "always", true), ("local", "always", false)]
    {
        // `bytes` counts whole blocks, so these are full.
        let mut bench = command(&format!("{SMALL} --ctx tp1 --block-tokens 25 --transport {transport}"));
        let report = json(bench.env("DISAGG_ENCRYPTION", encryption));
        assert!(report["verified"] == true && report["encrypted"] == encrypted, "{report}");
        let [bytes, wire_bytes] = ["bytes", "wire_bytes"].map(|key| report[key].as_u64().unwrap());
        assert!(bytes < wire_bytes && wire_bytes < bytes + bytes / 100, "{report}");
    }
}

#[test]
fn values_like_a_real_caches_are_compressed_where_the_link_is_slow_or_both_ends_insist() {
    for (flags, variables, is_compressed) in [
        ("--content normal", &[("DISAGG_COMPRESSION", "always")][..], true),
        (
            "--content normal --gen tp4 --layout layers-nhd",
            &[("DISAGG_COMPRESSION", "always"), ("DISAGG_ENCRYPTION", "always")],
            true,
        ),
        ("--content random", &[("DISAGG_COMPRESSION", "always")], false),
        ("--content normal", &[("DISAGG_MAX_MBIT_PER_S", "1000")], true),
        ("--content normal", &[("DISAGG_MAX_MBIT_PER_S", "1000"), ("DISAGG_COMPRESSION", "off")], false),
    ] {
        // The warm-up request has 64 MiB, which is enough for both ends to learn the link's rate.
        let shape = "--model llama-3.1-8b --tokens 512 --ctx tp1 --requests 1 --memory host --transport tcp";
        let report = json(command(&format!("bench {shape} {flags}")).envs(variables.iter().copied()));
        let [bytes, wire_bytes] = ["bytes", "wire_bytes"].map(|key| report[key].as_f64().unwrap());
        let expected = if is_compressed { 1.30..1.31 } else { 0.99..1.0 };
        assert!(
            report["verified"] == true && expected.contains(&(bytes / wire_bytes)),
            "{flags} {variables:?}: {report}"
        );
    }
}

#[test]
fn streaming_reports_what_remains_after_the_last_layer() {
    let report = json(&mut command(&format!("{SMALL} --ctx pp2 --workflow generation-first --layer-us 100")));
    assert!(report["verified"] == true && report["stream_tail_ms"].is_f64(), "{report}");
}

#[test]
fn a_bad_run_names_its_cause_and_sets_the_exit_status() {
    for (flags, status, cause) in [
        ("--frobnicate", 2, "--frobnicate"),
        ("--ctx tp0", 2, "1 to 1024 ranks"),
        ("--gen 4", 2, "is no topology"),
        ("--ctx pp33", 2, "more stages than the model's 32 layers"),
        ("--dtype int3", 2, "unknown element type"),
        ("--model nonesuch", 2, "llama-3.1-8b"),
        ("--tokens 0", 2, "--tokens"),
        ("--tokens 5 --cached-tokens 6", 2, "--cached-tokens 6 is more than"),
        ("--tokens 16000000 --concurrency 8", 2, "lower --tokens"),
        ("--settings /nonesuch.toml", 2, "/nonesuch.toml"),
        ("--transport tcp --provider tcp", 2, "--provider is for efa"),
        ("--tokens 1 --ctx tp1 --transport efa --provider nonesuch", 1, "efa"),
        ("--tokens 1 --ctx tp1 --transport nccl", 1, "nccl"),
    ] {
        let output = command(&format!("bench --memory host {flags}")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(cause) && output.stdout.is_empty(), "{flags}: {message}");
        assert_eq!(output.status.code(), Some(status), "{flags}: {message}");
    }
}

#[test]
fn a_missing_device_is_a_failed_run() {
    let output = command("bench --memory gpu").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no GPU"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_busy_model_is_refused_beside_host_memory() {
    let output = command("bench --busy --memory host").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains("--busy cannot go with --memory host") && output.stdout.is_empty(), "{message}");
    assert_eq!(output.status.code(), Some(2), "{message}");
}

#[test]
fn requests_move_while_a_model_keeps_the_gpu_busy() {
    let Some(_) = disagg_testkit::gpu() else { return };
    let line = "bench --busy --memory gpu --model smollm2-135m --tokens 75 --requests 2 --ctx tp1";
    let report = json(&mut command(line));
    assert_eq!(report["memory"], "gpu");
    assert_eq!(report["verified"], true);
    assert_eq!(report["requests"], 2);
    assert_eq!(report["bytes"], 96 * 23_040);
}

/// A benchmark that is moving requests and would go on for long, with its two ranks.
fn running() -> (Child, BufReader<ChildStderr>, Vec<Pid>) {
    let mut bench = command(ENDLESS).env("DISAGG_LOG", "info").stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(bench.stderr.take().unwrap());
    assert!(log.by_ref().lines().any(|line| line.unwrap().contains(MOVING)));
    let ranks = children(bench.id());
    assert_eq!(ranks.len(), 2);
    (bench, log, ranks)
}

#[test]
fn a_killed_rank_is_named_and_ends_the_run() {
    let (mut bench, mut log, ranks) = running();
    kill_process(ranks[0], Signal::KILL).unwrap();
    let mut message = String::new();
    log.read_to_string(&mut message).unwrap();
    assert!(message.contains("rank 0: its process was killed by signal 9"), "{message}");
    assert_eq!(bench.wait().unwrap().code(), Some(1));
    assert_all_end(&ranks);
}

#[test]
fn no_rank_outlives_a_killed_command() {
    let (mut bench, _log, ranks) = running();
    bench.kill().unwrap();
    bench.wait().unwrap();
    assert_all_end(&ranks);
}
