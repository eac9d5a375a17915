//! Connections to our own listener that do not speak the protocol.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use disagg_core::wire::channel::Preamble;
use disagg_tests::Command::*;
use disagg_tests::{
    Hosting, Instance, PATIENCE, Part, Spec, Traffic, Workflow, eventually, for_case, models,
};

fn assert_closed(mut stream: TcpStream) {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let end = stream.read_to_end(&mut Vec::new()).map(drop).map_err(|cause| cause.kind());
    assert!(matches!(end, Ok(()) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn bad_input_closes_only_its_own_connection() {
    let specs = ["tp1", "tp2"].map(|topology| Spec::new(&models::attention(4), topology));
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    let endpoint = context.admit(&mut generation, 1, 80).params.ctx_info_endpoint.unwrap();
    context.run(&Prefill(1, Part::FIRST_LAYER));
    generation.run(&Receive(1));
    generation.wait_for_first_bytes();

    let say = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(&endpoint).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let greeted = |rest: &[u8]| [&Preamble::OURS.to_bytes(), rest].concat();
    let unfinished = [say(b""), say(b"disa"), say(&greeted(&[9, 0]))];
    for (name, bytes) in [
        ("an HTTP request", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec()),
        ("a version from the future", Preamble(900..=901).to_bytes().to_vec()),
        ("a huge length", greeted(&[0xff; 4])),
        ("more than a stranger may send", greeted(&5000_u32.to_le_bytes())),
        ("a frame of nonsense", greeted(&[3, 0, 0, 0, 0xc1, 0xc1, 0xc1])),
    ] {
        for_case(name, || assert_closed(say(&bytes)));
    }

    context.run(&Prefill(1, Part::OTHER_LAYERS));
    assert!(generation.wait_for_release(GenerationStatus, 1).iter().all(|view| view.completed == [1]));
    generation.run(&Verify);
    assert_eq!(context.wait_for_release(ContextStatus, 1)[0].completed, [1]);
    context.stop();
    unfinished.into_iter().for_each(assert_closed);
    generation.stop();
}

#[test]
fn half_a_header_is_not_waited_for_beyond_the_connect_timeout() {
    let spec = Spec::new(&models::attention(4), "tp1").set("connect_timeout_ms", 50);
    let [mut context] = Instance::start([spec], &Hosting::Processes);
    let mut stream = TcpStream::connect(context.params().ctx_info_endpoint.unwrap()).unwrap();
    stream.write_all(b"disa").unwrap();
    assert_closed(stream);
    context.stop();
}

#[test]
fn a_flood_of_silent_connections_is_bounded_and_locks_no_peer_out() {
    let specs = [(); 2].map(|()| Spec::new(&models::attention(4), "tp1"));
    let [mut context, mut generation] = Instance::start(specs, &Hosting::Processes);
    let endpoint = context.params().ctx_info_endpoint.unwrap();
    let before = context.ranks[0].usage();
    let greeted = |_| {
        let mut stream = TcpStream::connect(&endpoint).unwrap();
        stream.read_exact(&mut [0; Preamble::BYTES]).map(|()| stream).unwrap()
    };
    let mut flood = Vec::from_iter((0..600).map(greeted));
    flood.drain(..600 - 512).for_each(assert_closed);
    eventually(|| {
        (context.ranks[0].usage().descriptors == before.descriptors + 512).then_some(()).ok_or("too many")
    });
    Traffic::default().run(Workflow::ContextFirst, &mut context, &mut generation);
    context.stop();
    generation.stop();
}
