//! The port that a rank needs, and the addresses that it publishes and dials.

use std::io::{Read, Write};
use std::net::TcpStream;

use disagg_core::wire::channel::Preamble;
use disagg_testkit::present;
use disagg_tests::Command::*;
use disagg_tests::{
    ChannelGroup, ClosedPort, Engine, Hosting, Instance, Job, Network, Spec, Traffic, Workflow, assert_error,
    concurrently, models, within,
};
use disagg_transceiver::{ErrorKind, RequestParams, Settings, TcpGroup, Transceiver};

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
fn the_leader_of_an_attention_dp_group_needs_no_second_port() {
    let spec = spec("dp2pp2");
    let ports = [(); 4].map(|()| ClosedPort::reserve());
    concurrently(ChannelGroup::mesh(4).into_iter().zip(0..), |(group, rank)| {
        let port = ports[rank as usize].address.port();
        let settings = spec.settings().unwrap().ports(port..=port);
        let (_, cache) = spec.cache(rank).unwrap();
        Transceiver::builder(&cache).group(group).settings(settings).start_blocking().unwrap()
    });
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

/// Starts the ranks of `topology`, each on a host of `network` and with an address to bind, and says how each fared.
fn start_on_hosts(
    network: &Network,
    topology: &str,
    places: &[(usize, String)],
) -> Vec<Result<Transceiver, String>> {
    let spec = spec(topology).set("allow_unauthenticated", true);
    let ranks = ChannelGroup::mesh(places.len()).into_iter().zip(0..).zip(places);
    concurrently(ranks, |((group, rank), (host, bind))| {
        network.move_thread_to(*host);
        let settings = spec.clone().set("bind", bind).settings().unwrap();
        let (_, cache) = spec.cache(rank).unwrap();
        let started = Transceiver::builder(&cache).group(group).settings(settings).start_blocking();
        started.map_err(|error| error.to_string())
    })
}

#[test]
fn ranks_on_several_hosts_may_all_keep_to_loopback_as_a_generation_instance_does_but_not_only_some() {
    let Some(network) = present("netns", Network::new()) else { return };
    let loopback = |host| (host, "127.0.0.1".to_string());
    let public = |host| (host, network.address(host));
    for (topology, places, refusal) in [
        ("tp2", vec![public(0), public(1)], None),
        ("tp2", vec![loopback(0), loopback(1)], None),
        ("tp2", vec![public(0), loopback(0)], None),
        ("tp2", vec![public(0), loopback(1)], Some("rank 1 advertises 127.0.0.1:")),
        ("dp2tp2", vec![loopback(0), loopback(0), loopback(1), loopback(1)], None),
        (
            "dp2tp2",
            vec![loopback(0), loopback(1), loopback(1), loopback(1)],
            Some("rank 0 advertises 127.0.0.1:"),
        ),
    ] {
        for started in start_on_hosts(&network, topology, &places) {
            match (started, refusal) {
                (Ok(_), None) => {}
                (Err(error), Some(refusal)) if error.contains(refusal) => {}
                (started, _) => panic!("{topology} on {places:?}: {started:?}"),
            }
        }
    }
}

#[test]
fn another_hosts_loopback_is_refused_at_the_call_though_a_neighbour_listens_there() {
    let Some(network) = present("netns", Network::new()) else { return };
    let engines = concurrently([(0, 7400), (0, 0), (1, 7400), (1, 0)], |(host, port)| {
        network.move_thread_to(host);
        Engine::alone(&spec("tp1").set("ports", port), None)
    });
    let [context, beside_it, neighbour, elsewhere] = &engines[..] else { unreachable!() };
    let tx = context.offer(1, 16);
    let generation_first = context.transceiver().params().with_id(2).generation_first();
    for params in [tx.params(), &generation_first] {
        let params = RequestParams::from_json(&params.to_json()).unwrap();
        for generation in [neighbour, elsewhere] {
            let error = generation.transceiver().claim(&params).unwrap_err();
            assert_error(&error, ErrorKind::Invalid, &["127.0.0.1:7400", "another host"]);
        }
    }
    beside_it.fetch(tx.params(), 16);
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
