//! Launched ranks on two hosts, which are network namespaces.

use std::process::Command;

use disagg_testkit::present;
use disagg_tests::{ClosedPort, Network};
use disagg_transceiver::{Device, Settings, transport};

use crate::processes::{STEERING, steering};
use crate::ranks::{Ranks, TORCHRUN};
use crate::{ENDLESS, SMALL, command, under, without_libraries};

const SECRET: (&str, &str) = ("DISAGG_SECRETS", "a secret of the test's own");

/// Even ranks are on host 0, and odd ones on host 1.
fn rank_on(network: &Network, rank: usize, line: &str, variable: (&str, &str)) -> Command {
    let line = format!("{line} --rendezvous {}:7400", network.address(0));
    let mut command = under(network.enter(rank % 2), &line);
    command.envs([variable]);
    command
}

#[test]
fn the_requests_and_the_limit_both_cross_between_the_hosts() {
    let Some(network) = present("netns", Network::new()) else { return };
    let line = format!("{SMALL} --gen tp2 --json");
    let report =
        Ranks::start(TORCHRUN, 3, |rank| without_libraries(rank_on(&network, rank, &line, SECRET))).report();
    assert!(report["verified"] == true && report["transport"] == "local+tcp", "{report}");
    // There are three requests, and fifty rounds of the limit.
    assert!(network.received_bytes(1) > 50 * report["bytes"].as_u64().unwrap());
}

#[test]
fn between_hosts_requests_are_encrypted_unless_both_turn_that_off() {
    let Some(network) = present("netns", Network::new()) else { return };
    let line = format!("{SMALL} --ctx tp1 --json");
    for (settings, encrypted) in [(["auto", "auto"], true), (["off", "auto"], true), (["off", "off"], false)]
    {
        let ranks = Ranks::start(TORCHRUN, 2, |rank| {
            let mut bench = without_libraries(rank_on(&network, rank, &line, SECRET));
            bench.env("DISAGG_ENCRYPTION", settings[rank]);
            bench
        });
        let report = ranks.report();
        assert!(report["verified"] == true && report["encrypted"] == encrypted, "{settings:?}: {report}");
    }
}

#[test]
fn a_sweep_between_hosts_finds_that_only_tcp_reaches() {
    let Some(network) = present("netns", Network::new()) else { return };
    let line = format!("{SMALL} --ctx tp1 --sweep --json");
    let opt_out = ("DISAGG_ALLOW_UNAUTHENTICATED", "true");
    let sweep =
        Ranks::start(TORCHRUN, 2, |rank| without_libraries(rank_on(&network, rank, &line, opt_out))).report();
    assert_eq!(crate::sweep::passed(&sweep), ["tcp"]);
    let reason = sweep["transports"][0]["problem"].as_str().unwrap();
    assert!(reason.contains("no transport reaches") && reason.contains("local"), "{reason}");
}

#[test]
fn the_libraries_go_through_a_sweep_between_hosts() {
    let Some(network) = present("netns", Network::new()) else { return };
    let transports = transport::built_in(&Settings::default().efa_provider(Some("tcp".into())));
    for (library, name, flags) in [("ucx", "ucx", ""), ("libfabric", "efa", "--provider tcp")] {
        let transport = transports.iter().find(|transport| transport.name() == name).unwrap();
        let Some(_) = present(library, transport.probe(Device::Host)) else { continue };
        let line = format!("{SMALL} --ctx tp1 --sweep --json --transport {name} {flags}");
        let ranks = Ranks::start(TORCHRUN, 2, |rank| {
            let mut bench = rank_on(&network, rank, &line, SECRET);
            // The namespaces share memory, which real hosts do not.
            bench.env("UCX_TLS", "tcp");
            bench
        });
        assert_eq!(crate::sweep::passed(&ranks.report()), [name]);
    }
}

#[test]
fn without_a_secret_every_rank_refuses_at_once() {
    let Some(network) = present("netns", Network::new()) else { return };
    let line = format!("{SMALL} --ctx tp1");
    for ending in Ranks::start(TORCHRUN, 2, |rank| rank_on(&network, rank, &line, (SECRET.0, ""))).endings() {
        assert!(ending.log.contains("needs a cluster secret") && ending.status == Some(2), "{ending:?}");
    }
}

#[test]
fn the_libraries_are_kept_on_loopback_only_where_the_ranks_meet_there() {
    let Some(network) = present("netns", Network::new()) else { return };
    let port = ClosedPort::reserve();
    for (between_hosts, expected) in [(true, &[][..]), (false, &STEERING[..3])] {
        let mut ranks = Ranks::start(TORCHRUN, 2, |rank| {
            let mut bench = match between_hosts {
                true => rank_on(&network, rank, ENDLESS, SECRET),
                false => command(&format!("{ENDLESS} --rendezvous {}", port.address)),
            };
            STEERING.iter().for_each(|name| _ = bench.env_remove(name));
            bench
        });
        ranks.moving().into_iter().for_each(|rank| assert_eq!(steering(rank), expected));
    }
}
