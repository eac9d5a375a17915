//! Settings from a file and from variables, in processes of their own.

use disagg_tests::{Hosting, Instance, Spec, Traffic, assert_error, models};
use disagg_transceiver::{ErrorKind, Path};

fn spec() -> Spec {
    Spec::new(&models::attention(4), "tp2")
}

#[test]
fn variables_override_a_file_and_an_unknown_one_does_no_harm() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("disagg.toml");
    std::fs::write(&file, "lease_ms = 111_000\nchunk_bytes = 4096\nstreams = 2\ntransports = ['local']\n")
        .unwrap();
    let configured = spec()
        .settings_file(file)
        .variable("DISAGG_LEASE_MS", "222000")
        .variable("DISAGG_TRANSPORTS", "tcp")
        .variable("DISAGG_SERVICE_PORT_HTTP", "80");
    let views = Traffic::default().run_all_workflows([configured.clone(), configured], &Hosting::Processes);
    assert!(views.iter().all(|view| view.lease_ms_and_chunk_bytes == (222_000, 4096)), "{views:?}");
    crate::memory::assert_links(&views, "tcp", Path::Staged);
}

#[test]
fn a_wrong_key_or_value_stops_every_rank_and_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("disagg.toml");
    std::fs::write(&file, "leas_ms = 5\n").unwrap();
    for (spec, kind, words) in [
        (spec().settings_file(file), ErrorKind::Invalid, ["disagg.toml", "leas_ms"]),
        (spec().variable("DISAGG_STREAMS", "many"), ErrorKind::Invalid, ["DISAGG_STREAMS", "many"]),
        (
            spec().variable("DISAGG_LEASE_S", "5"),
            ErrorKind::Invalid,
            ["DISAGG_LEASE_S is", "DISAGG_LEASE_MS"],
        ),
        (spec().variable("DISAGG_TRANSPORTS", "pigeon"), ErrorKind::Unavailable, ["pigeon", "tcp"]),
    ] {
        Instance::refusals(spec, &Hosting::Processes)
            .iter()
            .for_each(|error| assert_error(error, kind, &words));
    }
}
