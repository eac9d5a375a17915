//! Someone on the network's path, who reads or damages every connection between two ranks.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use disagg_core::planner::Area;
use disagg_core::wire::channel::Capabilities;
use disagg_testkit::cases::for_each_seed;
use disagg_testkit::oracle::MARKER;
use disagg_tests::{
    ClosedPort, Damage, Engine, Flow, Harm, Spec, Tap, assert_error, concurrently, eventually, for_case,
    models, proxy_with, within,
};
use disagg_transceiver::transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};
use disagg_transceiver::{Aux, DType, Encryption, ErrorKind, KvSlice, RankGroup, Result, Settings, TcpGroup};
use disagg_transport_tcp::Tcp;

const TOKENS: u32 = 200;
const SECRET: &str = "a secret of the test's own";
const CARD_KEY: &str = "the key of a network card";
const TAG: &str = "the tag of a request";
const FIRST_TOKEN: u32 = 0x1234_abcd;
/// The first connection only asks for the roster.
const CONTROL: usize = 1;
const DATA: Flow = Flow { connection: 2, is_from_dialler: false };

/// `tcp`, whose receiver first hands over a key, as that of an RDMA link does.
struct Keyed;

#[async_trait]
impl Transport for Keyed {
    fn name(&self) -> &str {
        "keyed"
    }

    async fn outlet(&self, setup: &LinkSetup, mut relay: Relay) -> Result<Box<dyn Outlet>> {
        assert_eq!(relay.receive::<String>().await?, CARD_KEY);
        Tcp::default().outlet(setup, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        relay.send(&CARD_KEY)?;
        Tcp::default().inlet(setup, relay).await
    }
}

/// Two ranks, of which the context one advertises the tap's address.
struct Scene {
    context: Engine,
    generation: Engine,
    tap: Tap,
}

/// How a request has ended.
struct Ending {
    outcome: Result<()>,
    /// Whether the receiver's cache has a byte that is neither the right one nor untouched.
    has_wrong_byte: bool,
}

fn spec(encryption: &str) -> Spec {
    Spec::new(&models::attention(4), "tp1").over("keyed").set("secrets", SECRET).set("encryption", encryption)
}

fn cache_bytes(engine: &Engine) -> Vec<u8> {
    let mut all = Vec::new();
    for region in engine.cache.regions().iter() {
        let mut bytes = vec![0; region.len() as usize];
        region.read(0, &mut bytes).unwrap();
        all.extend(bytes);
    }
    all
}

impl Scene {
    fn new(context: Spec, generation: Spec, damage: Option<Damage>) -> Self {
        let port = ClosedPort::reserve();
        let advertised = SocketAddr::new(Ipv4Addr::new(127, 0, 0, 2).into(), port.address.port());
        let context = context.set("ports", advertised.port()).set("advertise", advertised.ip());
        Self {
            context: Engine::with_transport(&context, Arc::new(Keyed)),
            generation: Engine::with_transport(&generation, Arc::new(Keyed)),
            tap: Tap::new(advertised, port.address, damage),
        }
    }

    fn alike(spec: &Spec, damage: Option<Damage>) -> Self {
        Self::new(spec.clone(), spec.clone(), damage)
    }

    fn transfer(&self) -> Ending {
        let Self { context, generation, .. } = self;
        let request = generation.allocate(1, TOKENS);
        generation.compute(&request, &Area::ALL);
        let right = cache_bytes(generation);
        generation.wipe(MARKER);

        let params = context.transceiver().params().with_id(1).with_tag(TAG);
        let tx = context.transceiver().send(&params, &context.prefill(1, TOKENS).pages).unwrap();
        tx.send(KvSlice::all()).unwrap();
        tx.finish(Aux::first_token(FIRST_TOKEN));
        let rx = generation.transceiver().receive(tx.params(), request.pages.clone()).unwrap();
        let outcome =
            within(rx.received()).map(|received| assert_eq!(received.aux.first_tokens, [FIRST_TOKEN]));
        within(rx.released()).unwrap();
        let found = cache_bytes(generation);
        let is_unfinished = outcome.is_err();
        let is_wrong = |(found, right): (&u8, &u8)| found != right && !(is_unfinished && *found == MARKER);
        Ending { outcome, has_wrong_byte: found.iter().zip(&right).any(is_wrong) }
    }

    /// Whether the tap has seen the first token, the tag, the card's key, and any 16 bytes of the cache.
    fn leaks(&self) -> [bool; 4] {
        let recorded = self.tap.recorded();
        let seen: HashSet<&[u8]> = recorded.iter().flat_map(|(_, bytes)| bytes.windows(16)).collect();
        [
            self.tap.has_seen(&[&[0xce][..], &FIRST_TOKEN.to_be_bytes()].concat()),
            self.tap.has_seen(TAG.as_bytes()),
            self.tap.has_seen(CARD_KEY.as_bytes()),
            cache_bytes(&self.context).chunks(16).any(|run| seen.contains(run)),
        ]
    }
}

#[test]
fn a_capture_holds_no_token_key_or_cache_bytes_if_either_end_asks_for_encryption() {
    for (context, generation, is_encrypted) in [
        ("always", "always", true),
        ("always", "off", true),
        ("off", "always", true),
        ("auto", "auto", false),
        ("off", "off", false),
    ] {
        for_case((context, generation), || {
            let scene = Scene::new(spec(context), spec(generation), None);
            let ending = scene.transfer();
            assert!(ending.outcome.is_ok() && !ending.has_wrong_byte);
            assert_eq!(scene.leaks(), [!is_encrypted; 4]);
            assert!(!scene.tap.has_seen(SECRET.as_bytes()));
            for engine in [&scene.context, &scene.generation] {
                let peer = engine.transceiver().peers().remove(0);
                assert_eq!([peer.encrypted, peer.link.unwrap().encrypted], [is_encrypted; 2]);
                assert_eq!(peer.wire_version, 2);
            }
        });
    }
}

#[test]
fn control_messages_leave_the_socket_for_a_mailbox_only_if_both_ends_have_that_capability() {
    let spec = spec("off").over("local").set("secrets", "");
    let scene = Scene::alike(&spec, None);
    scene.transfer().outcome.unwrap();
    assert!(scene.tap.has_seen(b"roster") && !scene.tap.has_seen(b"claim"));

    static SOCKET_HAD_CLAIM: AtomicBool = AtomicBool::new(false);
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec, None));
    let tx = context.offer(1, TOKENS);
    let params = proxy_with(Capabilities(0), tx.params(), 2, |fields| {
        if fields.iter().any(|(name, _)| name.as_str() == Some("claim")) {
            SOCKET_HAD_CLAIM.store(true, Ordering::Relaxed);
        }
    });
    generation.fetch(&params, TOKENS);
    within(&tx).unwrap();
    assert!(SOCKET_HAD_CLAIM.load(Ordering::Relaxed));
}

#[test]
fn compression_is_asked_for_only_if_both_ends_have_that_capability() {
    static WAS_ASKED_FOR: AtomicBool = AtomicBool::new(false);
    let spec = Spec::new(&models::typed(4, DType::Bf16), "tp1").over("tcp").set("compression", "always");
    for capabilities in [Capabilities::MAILBOX, Capabilities::OURS] {
        let [context, generation] = [(); 2].map(|()| Engine::alone(&spec, None));
        let tx = context.offer(1, TOKENS);
        let params = proxy_with(capabilities, tx.params(), 2, |fields| {
            if fields.iter().any(|(name, _)| name.as_str() == Some("wants_compression")) {
                WAS_ASKED_FOR.store(true, Ordering::Relaxed);
            }
        });
        generation.fetch(&params, TOKENS);
        within(&tx).unwrap();
        assert_eq!(WAS_ASKED_FOR.load(Ordering::Relaxed), capabilities == Capabilities::OURS);
    }
}

#[test]
fn compressed_chunks_put_a_fifth_less_on_the_link() {
    let crossed = |spec: &Spec| {
        let scene = Scene::alike(spec, None);
        let ending = scene.transfer();
        assert!(ending.outcome.is_ok() && !ending.has_wrong_byte, "{:?}", ending.outcome);
        let (_, bytes) = scene.tap.recorded().into_iter().find(|(flow, _)| *flow == DATA).unwrap();
        bytes.len() as f64
    };
    let spec = spec("always").compressed();
    let share = crossed(&spec) / crossed(&spec.set("compression", "off"));
    assert!((0.76..0.8).contains(&share), "{share}");
}

#[test]
fn a_rank_counts_the_bytes_that_really_cross() {
    let scene = Scene::alike(&spec("always").set("chunk_bytes", 1000), None);
    scene.transfer().outcome.unwrap();
    let ranks = [&scene.context, &scene.generation];
    let counted = || ranks.iter().map(|rank| rank.transceiver().snapshot().wire_bytes).sum::<u64>();
    let crossed = || scene.tap.recorded().iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
    // The handshakes are not counted. They take three times the first connection's bytes, and the chunks' tags as many again.
    let greetings = scene.tap.recorded().into_iter().filter(|(flow, _)| flow.connection == 0);
    let handshakes = 4 * greetings.map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
    eventually(|| match crossed().checked_sub(counted()) {
        Some(uncounted) if uncounted < handshakes => Ok(()),
        uncounted => Err((uncounted, handshakes)),
    });
}

#[test]
fn a_damaged_data_connection_is_replaced_and_its_request_arrives_whole() {
    let damage = |harm| Some(Damage { flow: DATA, offset: 100_000, harm });
    for harm in Harm::ALL {
        for_case(harm, || {
            for spec in [spec("always"), spec("always").compressed()] {
                let scene = Scene::alike(&spec, damage(harm));
                let ending = scene.transfer();
                assert!(ending.outcome.is_ok() && !ending.has_wrong_byte, "{:?}", ending.outcome);
                assert!(scene.tap.recorded().iter().any(|(flow, _)| flow.connection > DATA.connection));
            }
        });
    }
    // In the clear, the same damage goes unnoticed.
    assert!(Scene::alike(&spec("off"), damage(Harm::Flip)).transfer().has_wrong_byte);
}

#[test]
fn a_damaged_control_message_fails_its_request_with_the_cause() {
    let spec = spec("always").set("chunk_bytes", 1000);
    for harm in Harm::ALL {
        for_case(harm, || {
            // This is amid the chunks' notices.
            let flow = Flow { connection: CONTROL, is_from_dialler: false };
            let ending = Scene::alike(&spec, Some(Damage { flow, offset: 20_000, harm })).transfer();
            assert_error(&ending.outcome.unwrap_err(), ErrorKind::Corrupt, &["context rank 0", "altered"]);
            assert!(!ending.has_wrong_byte);
        });
    }
}

#[test]
fn damage_anywhere_ends_in_an_error_or_the_right_bytes() {
    let whole = Scene::alike(&spec("always").set("streams", 2), None);
    whole.transfer().outcome.unwrap();
    let flows = whole.tap.recorded();
    // A lost byte can leave both ends waiting for each other, until one of these ends it.
    let deadlines = ["connect_timeout_ms", "peer_timeout_ms", "transfer_timeout_ms", "shutdown_timeout_ms"];
    let spec = deadlines.iter().fold(spec("always").set("streams", 2), |spec, key| spec.set(key, 2000));
    let specs = [spec.clone(), spec.compressed()];
    let mut seeds = Vec::new();
    for_each_seed(96, |seed| seeds.push(seed));
    for batch in seeds.chunks(16) {
        concurrently(batch, |&seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let flow = Flow { connection: random.usize(..flows.len() / 2), is_from_dialler: random.bool() };
            let (_, bytes) = flows.iter().find(|(other, _)| *other == flow).unwrap();
            let damage =
                Damage { flow, offset: random.usize(..bytes.len()), harm: Harm::ALL[random.usize(..4)] };
            for_case((seed, damage), || {
                assert!(!Scene::alike(&specs[seed as usize % 2], Some(damage)).transfer().has_wrong_byte)
            });
        });
    }
}

/// What rank 0 of a group of two gathers, when rank 1 sends [`TAG`] over and over through a tap.
fn gather_through_tap(encryption: Encryption, damage: Option<Damage>) -> (Result<Vec<u8>>, Tap) {
    let timeout = Duration::from_secs(600);
    let settings = Settings::default().ignore_environment().encryption(encryption);
    let listener = TcpGroup::listen("127.0.0.1:0").unwrap();
    let tap = Tap::new(([127, 0, 0, 1], 0).into(), listener.address(), damage);
    let gathered = std::thread::scope(|threads| {
        threads.spawn(|| {
            TcpGroup::join(tap.address, 1, 2, &settings)?.all_gather(TAG.repeat(100).as_bytes(), timeout)
        });
        listener.accept(2, &settings)?.all_gather(&[], timeout)
    });
    (gathered.map(|values| values.concat()), tap)
}

#[test]
fn a_group_hides_its_values_and_refuses_damaged_ones() {
    for (encryption, is_seen) in [(Encryption::Always, false), (Encryption::Off, true)] {
        let (gathered, tap) = gather_through_tap(encryption, None);
        assert_eq!(gathered.unwrap(), TAG.repeat(100).as_bytes());
        assert_eq!(tap.has_seen(TAG.as_bytes()), is_seen);
    }
    let damage =
        Damage { flow: Flow { connection: 0, is_from_dialler: true }, offset: 1000, harm: Harm::Flip };
    let (gathered, _) = gather_through_tap(Encryption::Always, Some(damage));
    assert_error(&gathered.unwrap_err(), ErrorKind::Corrupt, &["rank 1 of the group", "altered"]);
}
