//! Peers that are not what they should be, each beside a good transfer.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use disagg_core::planner::Area;
use disagg_testkit::gpu;
use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Log, Memory, Spec, Tap, assert_error, aux, for_case, models, proxy, within};
use disagg_transceiver::transport::{
    Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Transport, async_trait,
};
use disagg_transceiver::{Error, ErrorKind, KvSlice, Remedy, RequestParams, Result, SessionState};
use rmpv::Value;

const TOKENS: u32 = 30;
const OLD: &str = "the old cluster secret";
const NEW: &str = "the new cluster secret";

fn spec() -> Spec {
    Spec::new(&models::attention(4), "tp1").over("tcp")
}

fn failure(generation: &Engine, params: &RequestParams) -> Error {
    let pages = generation.manager.allocate(TOKENS).unwrap();
    generation.transceiver().receive(params, pages).and_then(within).unwrap_err()
}

/// Runs `trouble` while a request from `context` to `good` is half done, and then completes that.
fn beside_a_good_transfer(context: &Engine, good: &Engine, trouble: impl FnOnce()) {
    let source = context.prefill(100, TOKENS);
    let request = good.allocate(100, TOKENS);
    let tx = context.transceiver().send(&context.transceiver().params().with_id(100), &source.pages).unwrap();
    let rx = good.transceiver().receive(tx.params(), request.pages.clone()).unwrap();
    tx.send(KvSlice::layer(0)).unwrap();
    within(rx.reached(SessionState::Transferring)).unwrap();
    trouble();
    tx.send(KvSlice::all().layers(1..Area::ALL.layers.end)).unwrap();
    within(tx.finish(aux(100))).and_then(|()| within(rx)).unwrap();
    good.check(&[request]).unwrap();
}

#[test]
fn only_peers_that_share_a_secret_meet_and_no_secret_is_logged() {
    let log = Log::capture();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("secrets");
    std::fs::write(&file, format!("\u{feff}# the secrets of the cluster\r\n{NEW}\r\n{OLD}\r\n")).unwrap();
    let context = Engine::alone(&spec().set("secrets_file", file.display()), None);
    let [old, new, wrong, none] = [OLD, NEW, "the wrong cluster secret", ""]
        .map(|secret| Engine::alone(&spec().set("secrets", secret), None));
    let tx = context.offer(1, TOKENS);
    beside_a_good_transfer(&context, &old, || {
        assert_error(&failure(&wrong, tx.params()), ErrorKind::Untrusted, &["secrets differ"]);
        assert_error(&failure(&none, tx.params()), ErrorKind::Untrusted, &["only one side has"]);
    });
    new.fetch(tx.params(), TOKENS);
    assert_error(
        &failure(&new, none.offer(2, TOKENS).params()),
        ErrorKind::Untrusted,
        &["only one side has"],
    );

    let shown = format!("{:?} {:?}", old.transceiver().settings(), context.transceiver().snapshot());
    assert!(log.count("secrets differ") > 0 && !shown.contains(OLD));
    assert_eq!([log.count(OLD), log.count(NEW)], [0, 0]);
}

#[test]
fn secrets_rotate_from_their_file_and_a_bad_file_changes_nothing() {
    let log = Log::capture();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("rotating");
    std::fs::write(&file, OLD).unwrap();
    let rotating = Engine::alone(&spec().set("secrets_file", file.display()), None);
    // A new peer each time, since an open connection is not asked again.
    let meets = |secret: &str| {
        let peer = Engine::alone(&spec().set("secrets", secret), None);
        let [dialled, dialling] = [[&peer, &rotating], [&rotating, &peer]].map(|[dialler, listener]| {
            within(dialler.transceiver().connect(&listener.transceiver().params()))
                .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Untrusted))
                .is_ok()
        });
        assert_eq!(dialled, dialling);
        dialled
    };
    let connected = Engine::alone(&spec().set("secrets", OLD), None);
    beside_a_good_transfer(&rotating, &connected, || {
        assert_eq!([OLD, NEW].map(meets), [true, false]);
        for (content, expected) in [
            (format!("{NEW}\n{OLD}"), [true, true]),
            (NEW.into(), [false, true]),
            ("short".into(), [false, true]),
            (String::new(), [false, true]),
        ] {
            std::fs::write(&file, &content).unwrap();
            assert_eq!([OLD, NEW].map(meets), expected, "{content:?}");
        }
        std::fs::remove_file(&file).unwrap();
        assert_eq!([OLD, NEW, ""].map(meets), [false, true, false]);
    });
    assert_eq!(log.count(&format!("stay in force: {}", file.display())), 3);
}

#[test]
fn an_address_that_a_request_names_learns_nothing_of_it_and_nothing_to_replay() {
    const TAG: &str = "the tag of a request";
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec().set("secrets", NEW), None));
    let tx = context.offer(1, TOKENS);
    let real: SocketAddr = tx.params().ctx_info_endpoint.as_ref().unwrap().parse().unwrap();
    // The best that it can do without the secret is to let the real rank answer.
    let lure = Tap::new(([127, 0, 0, 1], 0).into(), real, None);
    let mut params = tx.params().clone().with_tag(TAG);
    params.ctx_info_endpoint = Some(lure.address.to_string());
    assert_error(&failure(&generation, &params), ErrorKind::Untrusted, &["was dialled as"]);
    for words in [TAG, "roster", "discover"] {
        assert!(!lure.has_seen(words.as_bytes()), "{words}");
    }

    let (_, overheard) = lure.recorded().into_iter().find(|(flow, _)| flow.is_from_dialler).unwrap();
    let mut stream = TcpStream::connect(real).unwrap();
    let mut answer = Vec::new();
    stream.write_all(&overheard).and_then(|()| stream.read_to_end(&mut answer)).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("secrets differ"));
    generation.fetch(tx.params(), TOKENS);
}

#[test]
fn an_endpoint_that_is_not_allowed_is_never_dialled() {
    let context = Engine::alone(&spec(), None);
    let bystander = TcpListener::bind("127.0.0.1:0").unwrap();
    let tx = context.offer(1, TOKENS);
    let generation = Engine::alone(
        &spec().set("allowed_endpoints", tx.params().ctx_info_endpoint.as_ref().unwrap()),
        None,
    );
    let mut params = tx.params().clone();
    params.ctx_info_endpoint = Some(bystander.local_addr().unwrap().to_string());
    let transceiver = generation.transceiver();
    for error in [
        failure(&generation, &params),
        transceiver.decline(&params).unwrap_err(),
        within(transceiver.connect(&params)).unwrap_err(),
    ] {
        assert_error(&error, ErrorKind::Untrusted, &["allowed_endpoints"]);
    }
    generation.fetch(tx.params(), TOKENS);
    bystander.set_nonblocking(true).unwrap();
    assert!(bystander.accept().is_err());
}

#[test]
fn a_peer_that_sends_unknown_fields_is_served() {
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec().set("checksums", true), None));
    let tx = context.offer(1, TOKENS);
    let params = proxy(tx.params(), 2, |fields| {
        // A map of one may be an enum's variant, which is no struct.
        if fields.len() > 1 {
            fields.insert(
                1,
                (
                    "of_a_later_release".into(),
                    Value::Array(vec![7.into(), Value::Map(vec![("a".into(), Value::Nil)])]),
                ),
            );
        }
    });
    generation.fetch(&params, TOKENS);
    within(&tx).unwrap();
}

fn field<'a>(fields: &'a mut [(Value, Value)], name: &str) -> Option<&'a mut Value> {
    fields.iter_mut().find(|(key, _)| key.as_str() == Some(name)).map(|(_, value)| value)
}

#[test]
fn a_block_or_a_chunk_outside_the_grant_closes_only_its_own_connection() {
    type Rewrite = fn(&mut Vec<(Value, Value)>);
    let block: Rewrite = |fields| {
        if let Some(Value::Array(lists)) = field(fields, "blocks")
            && let [Value::Binary(ids)] = &mut lists[..]
        {
            ids[..4].copy_from_slice(&32_u32.to_le_bytes());
        }
    };
    let chunk: Rewrite = |fields| {
        if field(fields, "slot").is_some() {
            field(fields, "offset")
                .into_iter()
                .for_each(|offset| *offset = (u64::from(TOKENS) * 2048 - 1).into());
        }
    };
    for (rewrite, cause) in [(block, "no block 32"), (chunk, "bytes at 61439 of a slice of 61440")] {
        let [context, good, bad] = [(); 3].map(|()| Engine::alone(&spec(), None));
        let tx = context.offer(1, TOKENS);
        beside_a_good_transfer(&context, &good, || {
            let error = failure(&bad, &proxy(tx.params(), 2, rewrite));
            assert!(error.to_string().contains(cause), "{error}");
            bad.wait_until_idle();
            for_case(cause, || bad.check(&[]).unwrap());
        });
        good.fetch(&tx.params().clone().next_attempt(), TOKENS);
    }
}

/// Flips one bit of its first chunk.
struct Noisy(SimTransport);

struct NoisyOutlet(Box<dyn Outlet>, std::sync::Once);

#[async_trait]
impl Transport for Noisy {
    fn name(&self) -> &str {
        self.0.name()
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        Ok(Box::new(NoisyOutlet(self.0.outlet(setup, relay).await?, std::sync::Once::new())))
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        self.0.inlet(setup, relay).await
    }
}

#[async_trait]
impl Outlet for NoisyOutlet {
    fn profile(&self) -> &Profile {
        self.0.profile()
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        // A block of 8 tokens has 2 KiB of each layer's keys, and as much of its values.
        let at = (2 * 8 + 3) * 2048 + 77;
        let mut byte = [0];
        self.1.call_once(|| {
            payload
                .slot()
                .read(at, &mut byte)
                .and_then(|()| payload.slot().write(at, &[byte[0] ^ 16]))
                .unwrap()
        });
        self.0.send(slot, payload).await
    }
}

fn a_flipped_bit_is_named_by_layer_and_block(memory: Memory) {
    for wants_checksums in [[true, false], [false, true]] {
        let noisy = Arc::new(Noisy(SimTransport::two_sided(0)));
        let spec = Spec::new(&models::attention(4), "tp1").memory(memory).set("chunk_bytes", 1 << 20);
        let [context, generation] = wants_checksums
            .map(|wants| Engine::with_transport(&spec.clone().set("checksums", wants), noisy.clone()));
        let tx = context.offer(1, TOKENS);
        for error in [failure(&generation, tx.params()), within(&tx).unwrap_err()] {
            assert_error(&error, ErrorKind::Corrupt, &["block 2 of layer 1 does not match"]);
            assert_eq!(error.remedy(), Remedy::RetryHere);
        }
        generation.fetch(&tx.params().clone().next_attempt(), TOKENS);
    }
}

#[test]
fn a_flipped_bit_is_named_on_the_host() {
    a_flipped_bit_is_named_by_layer_and_block(Memory::Host);
}

#[test]
fn a_flipped_bit_is_named_on_the_gpu() {
    let Some(_) = gpu() else { return };
    a_flipped_bit_is_named_by_layer_and_block(Memory::Gpu);
}
