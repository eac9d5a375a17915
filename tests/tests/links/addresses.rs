//! The port that a rank needs, and the addresses that it publishes and dials.

use std::io::{Read, Write};
use std::net::TcpStream;

use disagg_core::wire::Preamble;
use disagg_testkit::present;
use disagg_tests::Command::*;
use disagg_tests::{
    ClosedPort, Engine, Hosting, Instance, Job, Network, Spec, Traffic, Workflow, assert_error, concurrently,
    models, within,
};
use disagg_transceiver::{ErrorKind, Settings, TcpGroup};

fn spec(topology: &str) -> Spec {
    Spec::new(&models::attention(4), topology).over("tcp").set("streams", 4)
}

#[test]
fn one_port_serves_many_tcp_links_that_are_made_at_once() {
    let port = ClosedPort::reserve();
    let context = Engine::alone(&spec("tp1").set("ports", port.address.port()), None);
    let peers = [(); 8].map(|()| Engine::alone(&spec("tp1"), None));
    concurrently((1..).zip(&peers), |(id, peer)| peer.fetch(context.offer(id, 16).params(), 16));
}

#[test]
fn a_data_connection_without_a_links_token_is_closed() {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), None));
    let tx = context.offer(1, 16);
    let mut stranger = TcpStream::connect(tx.params().ctx_info_endpoint.as_ref().unwrap()).unwrap();
    stranger.write_all(&[&b"disagg data\n"[..], &[0; 16]].concat()).unwrap();
    let mut answer = Vec::new();
    stranger.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, Preamble::OURS.to_bytes());
    generation.fetch(tx.params(), 16);
}

#[test]
fn every_rank_refuses_to_publish_the_wildcard_address() {
    for error in Instance::refusals(spec("tp2").set("advertise", "0.0.0.0"), &Hosting::Processes) {
        assert_error(&error, ErrorKind::Invalid, &["advertise", "wildcard"]);
    }
}

#[test]
fn a_dial_that_cannot_work_fails_at_once_and_names_its_address() {
    let generation = Engine::alone(&spec("tp1"), None);
    let own = generation.transceiver().params();
    let (_, own_port) = own.ctx_info_endpoint.as_ref().unwrap().rsplit_once(':').unwrap();
    let closed = ClosedPort::reserve();
    for (endpoint, kind, reason) in [
        (format!("0.0.0.0:{own_port}"), ErrorKind::Invalid, "wildcard"),
        (format!("0:{own_port}"), ErrorKind::Invalid, "wildcard"),
        (format!("[::]:{own_port}"), ErrorKind::Invalid, "wildcard"),
        ("127.0.0.1:0".into(), ErrorKind::Invalid, "port 0"),
        (closed.address.to_string(), ErrorKind::PeerLost, "must set bind"),
    ] {
        let mut params = own.clone().with_id(1).generation_first();
        params.ctx_info_endpoint = Some(endpoint.clone());
        let pages = generation.manager.allocate(16).unwrap();
        let error = generation.transceiver().receive(&params, pages).and_then(within).unwrap_err();
        assert_error(&error, kind, &[&endpoint, reason]);
    }
}

#[test]
fn a_group_that_nobody_could_find_is_refused_at_once() {
    let error = TcpGroup::join("127.0.0.1:0", 1, 2, &Settings::default()).unwrap_err();
    assert_error(&error, ErrorKind::Invalid, &["127.0.0.1:0", "port 0"]);
}

#[test]
fn a_rank_that_is_reached_from_another_host_but_advertises_loopback_is_refused_at_once() {
    let Some(network) = present("netns", Network::new()) else { return };
    let place = |host| network.place(host, spec("tp1")).set("secrets", "").set("allow_unauthenticated", true);
    let confused = place(0).set("bind", "0.0.0.0").set("advertise", "127.0.0.1");
    let [mut confused, mut context, mut generation] =
        Instance::start([confused, place(0), place(1)], &Hosting::Processes);
    // As a router does that knows the pod's address.
    let mut params = confused.params().with_id(1);
    params.ctx_info_endpoint =
        params.ctx_info_endpoint.map(|own| own.replace("127.0.0.1", &network.address(0)));
    generation.run(&Expect(Job::new(params, 16)));
    let error = generation.attempt(&ReceiveSync(1)).remove(0).unwrap_err();
    assert_error(&error, ErrorKind::Invalid, &["192.0.2.1:", "advertises 127.0.0.1:"]);
    generation.retire();
    Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
}
