//! How the command takes what people type, and what it prints for them.

use std::process::Stdio;

use disagg_testkit::present;

use crate::{MOVING, SMALL, command, json, succeed, without_libraries};

#[test]
fn flags_with_units_and_names_in_any_case_equal_their_plain_spellings() {
    for (typed, plain) in [
        ("--tokens 128K --cached-tokens 1k", "--tokens 131072 --cached-tokens 1024"),
        ("--dtype fp8_e4m3", "--dtype fp8"),
        ("--dtype Float32 --model SmolLM2-135M", "--dtype fp32 --model smollm2-135m"),
        ("--prefill TP2 --decode Pp2 --layout LAYERS_NHD", "--ctx tp2 --gen pp2 --layout layers-nhd"),
        ("--layers 2 --latent 1K --window 0.5K", "--layers 2 --latent 1024 --window 512"),
        ("--link-gb-per-s 100Gbit/s", "--link-gb-per-s 12.5"),
    ] {
        let [typed, plain, default] =
            [typed, plain, ""].map(|flags| json(&mut command(&format!("plan {flags}"))));
        assert_eq!(typed, plain);
        assert_ne!(typed, default);
    }
    let flags = "--transport TCP --memory Host --workflow Generation-First --content NORMAL --layer-us 0.1ms";
    let mut bench =
        command(&format!("bench --model smollm2-135m --tokens 32 --requests 1 --ctx tp1 {flags}"));
    let report = json(bench.envs([("DISAGG_BIND", "lo"), ("DISAGG_LEASE_MS", "1min")]));
    assert_eq!([&report["transport"], &report["workflow"]], ["tcp", "generation-first"]);
    assert!(report["stream_tail_ms"].as_f64() > Some(0.0), "{report}");

    let doctor = json(command("doctor --memory host").env("DISAGG_TRANSPORTS", "Local"));
    assert_eq!(doctor["transports"][0]["name"], "local");
}

#[test]
fn a_closed_pipe_changes_no_exit_status() {
    let bench = format!("{SMALL} --ctx tp1 --verbose");
    for (line, status) in
        [("--help", 0), ("plan", 0), (&bench, 0), ("plan --model none", 2), ("plan --none", 2)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ended = command(line).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(ended.code(), Some(status), "{line}");
    }
}

#[test]
fn off_a_terminal_only_the_result_is_printed_unless_a_log_is_asked_for() {
    let bench =
        |flags: &str| without_libraries(command(&format!("{SMALL} --ctx tp1 --transport tcp {flags}")));
    assert_eq!(succeed(&mut bench("")).log, "");
    assert_eq!(succeed(&mut bench("--sweep")).log, "");

    let info = succeed(bench("").env("DISAGG_LOG", "INFO")).log;
    assert!(info.contains(MOVING) && !info.contains("DEBUG"), "{info}");
    for debug in [succeed(bench("").env("DISAGG_LOG", "debug")).log, succeed(&mut bench("-v")).log] {
        // Only the ranks' processes have requests.
        assert!(debug.contains("DEBUG request{"), "{debug}");
    }
    let wrong = succeed(command("plan").env("DISAGG_LOG", "loud")).log;
    assert!(wrong.contains(r#"DISAGG_LOG is "loud""#), "{wrong}");
}

#[test]
fn the_log_says_whether_each_link_is_encrypted() {
    for (encryption, words) in
        [("always", "is over tcp, and encrypted"), ("off", "is over tcp, and not encrypted")]
    {
        let mut bench = command(&format!("{SMALL} --transport tcp"));
        let log = succeed(bench.env("DISAGG_LOG", "info").env("DISAGG_ENCRYPTION", encryption)).log;
        assert!(log.contains(words), "{log}");
    }
}

#[test]
fn a_librarys_warnings_are_shown_only_on_request_or_after_a_failure() {
    let doctor = command("doctor --memory host --transport ucx").stdout(Stdio::null()).status().unwrap();
    let Some(()) = present("UCX", if doctor.success() { Ok(()) } else { Err("it does not work here") })
    else {
        return;
    };
    let bench = |transports: &str| {
        let mut bench = command(&format!("{SMALL} --ctx tp1 --transport ucx"));
        bench.envs([("UCX_NET_DEVICES", "lo,nonesuch"), ("UCX_TLS", transports)]);
        bench
    };
    assert_eq!(succeed(&mut bench("tcp")).log, "");
    assert!(succeed(bench("tcp").env("UCX_LOG_LEVEL", "warn")).log.contains("UCX  WARN"));
    let mut doctor = command("doctor --memory host --transport ucx");
    let report = crate::json(doctor.env("UCX_NET_DEVICES", "lo,nonesuch").env("UCX_LOG_LEVEL", "info"));
    assert_eq!(report["transports"][0]["works"], true);
    let failed = bench("nonesuch").output().unwrap();
    assert!(
        !failed.status.success() && String::from_utf8_lossy(&failed.stderr).contains("UCX  WARN"),
        "{failed:?}"
    );
}

#[test]
fn each_figure_of_a_benchmark_has_its_meaning_beside_it() {
    let text =
        succeed(&mut command("bench --memory host --model smollm2-135m --tokens 1 --requests 1 --gen tp2"))
            .output;
    let (heading, figures) = text.split_once("\n\n").unwrap();
    for words in ["1 token\n", "1 rank (tp1)", "2 ranks (tp2)", "1 request, "] {
        assert!(heading.contains(words), "{text}");
    }
    let cells = |row| Vec::from_iter(str::split(row, "   ").filter(|cell| !cell.is_empty()));
    let rows = Vec::from_iter(figures.lines().map(cells));
    assert!(rows.iter().all(|row| row.len() == 3), "{text}");
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row[0])),
        ["size", "median", "p99", "rate", "limit", "share", "path", "verified"]
    );
}

#[test]
fn a_benchmark_over_tcp_shows_its_cap_and_what_compression_has_left() {
    let mut bench =
        command("bench --memory host --ctx tp1 --tokens 64 --requests 1 --transport tcp --content normal");
    let text =
        succeed(bench.envs([("DISAGG_MAX_MBIT_PER_S", "10Gbit/s"), ("DISAGG_COMPRESSION", "always")])).output;
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for row in ["cap 10000 Mbit/s", "size 8 MiB", "sent 6.13 MiB"] {
        assert!(words.contains(row), "{text}");
    }
}

#[test]
fn bad_input_is_named_before_any_rank_starts() {
    let bench: &str = &format!("{SMALL} --ctx tp1");
    let sweep: &str = &format!("{bench} --sweep");
    for (line, variable, value, words) in [
        ("doctor", "DISAGG_LEASE_MS", "0", "error: lease_ms cannot be 0"),
        ("doctor", "DISAGG_PORTS", "9-1", "ports"),
        (bench, "DISAGG_SECRETS_FILE", "/nonesuch", "error: secrets_file: /nonesuch"),
        (bench, "DISAGG_TRANSPORTS", "rdma", r#"error: there is no transport "rdma""#),
        (sweep, "DISAGG_TRANSPORTS", "rdma", r#"error: there is no transport "rdma""#),
        ("doctor --peer 127.0.0.1", "DISAGG_LOG", "", "a host and a port"),
        ("doctor --peer tcp://127.0.0.1:1", "DISAGG_LOG", "", "a host and a port"),
        ("plan --model smollm2-135m --latent 64", "DISAGG_LOG", "", "cannot be used with"),
        ("plan --model smollm2-135m --window 32", "DISAGG_LOG", "", "cannot be used with"),
    ] {
        let output = command(line).env(variable, value).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && said.contains(words), "{line}: {output:?}");
    }
}

#[test]
fn an_unknown_variable_is_mentioned_once_however_many_ranks_start() {
    let log = succeed(command(&format!("{SMALL} --ctx tp2")).env("DISAGG_NONESUCH", "1")).log;
    assert_eq!(log.matches("DISAGG_NONESUCH").count(), 1, "{log}");
}
