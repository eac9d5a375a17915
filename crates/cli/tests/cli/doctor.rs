use disagg_tests::{ClosedPort, Spec, engines, models};
use disagg_transceiver::{DType, KvCache, KvCacheManager, Model, Transceiver};

use crate::{command, json, succeed, without_libraries};

#[test]
fn a_host_without_the_libraries_is_told_what_works_and_what_to_install() {
    let report = json(&mut without_libraries(command("doctor --memory host")));
    let findings = report["transports"].as_array().unwrap();
    let verdicts =
        findings.iter().map(|finding| (finding["name"].as_str().unwrap(), finding["works"] == true));
    let expected = [("local", true), ("efa", false), ("ucx", false), ("nccl", false), ("tcp", true)];
    assert_eq!(Vec::from_iter(verdicts), expected);
    assert_eq!([&findings[0]["link"]["path"], &findings[4]["link"]["path"]], ["mapped", "staged"]);
    for (finding, remedy) in findings[1..].iter().zip(["install libfabric", "install UCX"]) {
        assert!(finding["problem"].as_str().unwrap().contains(remedy), "{finding}");
    }
}

#[test]
fn a_named_transport_without_its_library_is_a_failed_run_and_auto_does_without() {
    for line in ["doctor", "bench --ctx tp1 --tokens 1"] {
        let output =
            without_libraries(command(&format!("{line} --memory host --transport ucx"))).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(said.contains("/nonesuch.so") && said.contains("install UCX"), "{said}");
        assert_eq!(output.status.code(), Some(1));
    }
    assert_eq!(
        json(&mut without_libraries(command("bench --memory host --ctx tp1 --tokens 1")))["verified"],
        true
    );
}

#[test]
fn a_settings_file_chooses_the_transports_and_an_unknown_one_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let doctor = || command(&format!("doctor --memory host --settings {}", file.path().display()));
    std::fs::write(&file, "transports = ['tcp']").unwrap();
    let findings = json(&mut doctor())["transports"].clone();
    assert_eq!((findings.as_array().unwrap().len(), &findings[0]["name"]), (1, &"tcp".into()));

    std::fs::write(&file, "transports = ['rdma']").unwrap();
    let output = doctor().output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains(r#"no transport "rdma""#), "{output:?}");
    assert_eq!(output.status.code(), Some(2));

    std::fs::write(&file, "transports = ['ucx', 'tcp']").unwrap();
    assert_eq!(without_libraries(doctor()).output().unwrap().status.code(), Some(1));
}

#[test]
fn it_works_beside_a_server_that_holds_the_ports_of_its_settings() {
    let ranks = engines(&Spec::new(&models::attention(2), "tp1"), None);
    let endpoint = ranks[0].transceiver().params().ctx_info_endpoint.unwrap();
    let (_, port) = endpoint.rsplit_once(':').unwrap();
    let doctor = |flags: &str| {
        json(command(&format!("doctor --memory host --transport tcp {flags}")).env("DISAGG_PORTS", port))
    };
    assert_eq!(doctor("")["transports"][0]["works"], true);
    assert_eq!(doctor(&format!("--peer {endpoint}"))["peers"][0]["link"]["transport"], "tcp");
}

#[test]
fn an_instance_with_scales_and_opaque_blocks_is_reached() {
    let model = Model::attention(2, 2, 16, DType::Fp8).unwrap();
    let plain = KvCacheManager::builder(&model).block_tokens(48).capacity_tokens(96).build().unwrap();
    let mut table = plain.description().table().clone();
    for placement in &mut table.placements {
        placement.opaque = true;
        placement.scale = Some(0.5 + placement.layer as f32);
    }
    let cache =
        KvCache::new(&model, plain.description().holding().clone(), table, plain.regions().to_vec()).unwrap();
    let rank = Transceiver::builder(&cache).start_blocking().unwrap();
    let endpoint = rank.params().ctx_info_endpoint.unwrap();
    let report = json(&mut command(&format!("doctor --memory host --transport tcp --peer {endpoint}")));
    assert_eq!(report["peers"][0]["link"]["transport"], "tcp");
}

#[test]
fn a_running_instance_of_any_model_is_reached_and_a_wrong_secret_or_address_is_named() {
    let spec = Spec::new(&models::mamba(), "tp2").set("secrets", "a secret of the test's own");
    let ranks = engines(&spec, None);
    let endpoint = ranks[0].transceiver().params().ctx_info_endpoint.unwrap();
    let doctor = |endpoint: &str, secret| {
        let mut doctor = command(&format!("doctor --memory host --transport tcp --peer {endpoint}"));
        doctor.env("DISAGG_SECRETS", secret);
        doctor
    };
    let peers = json(&mut doctor(&endpoint, "a secret of the test's own"))["peers"].clone();
    assert_eq!([&peers[0]["link"]["transport"], &peers[1]["link"]["transport"]], ["tcp", "tcp"]);
    for (encryption, ending) in [("auto", "tcp, staged, not encrypted"), ("always", "tcp, staged, encrypted")]
    {
        let mut doctor = doctor(&endpoint, "a secret of the test's own");
        let said = succeed(doctor.env("DISAGG_ENCRYPTION", encryption)).output;
        assert_eq!(said.lines().filter(|line| line.ends_with(ending)).count(), 2, "{said}");
    }

    let closed = ClosedPort::reserve();
    for (endpoint, words) in [(endpoint, "secret"), (closed.address.to_string(), "cannot connect")] {
        let output = doctor(&endpoint, "another secret of some length").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && said.contains(words) && said.contains(&endpoint),
            "{output:?}"
        );
    }
}
