use crate::{command, json, without_libraries};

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
