//! A link that breaks gives way to the next transport, and comes back once it works again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Spec, assert_error, concurrently, eventually, models, within};
use disagg_transceiver::transport::{Inlet, LinkSetup, Outlet, Relay, Transport, async_trait};
use disagg_transceiver::{Error, ErrorKind, LinkInfo};

const TOKENS: u32 = 200;

fn start(spec: &Spec, sim: &SimTransport) -> [Engine; 2] {
    [(); 2].map(|()| Engine::alone(spec, Some(sim)))
}

fn spec() -> Spec {
    Spec::new(&models::attention(4), "tp1").over("sim,tcp")
}

fn cable_is_out() -> Error {
    Error::new(ErrorKind::PeerLost, "the cable is out")
}

fn only_link(engine: &Engine) -> Result<LinkInfo, usize> {
    match &engine.transceiver().peers()[..] {
        [peer] => Ok(peer.link.clone().unwrap()),
        peers => Err(peers.len()),
    }
}

#[test]
fn a_request_goes_on_over_the_next_transport_and_later_ones_return_to_the_better() {
    concurrently([SimTransport::one_sided(1), SimTransport::two_sided(1)], |sim| {
        let [context, generation] = start(&spec().set("checksums", true), &sim);
        sim.fail_next(1, cable_is_out());
        let tx = context.offer(1, TOKENS);
        generation.fetch(tx.params(), TOKENS);
        within(&tx).unwrap();
        assert_eq!([&context, &generation].map(|side| side.transceiver().snapshot().fallbacks), [1, 1]);

        eventually(|| {
            let link = only_link(&generation).map_err(|peers| format!("{peers} peers"))?;
            if link.transport == "sim" && link.fallback.is_none() { Ok(()) } else { Err(format!("{link:?}")) }
        });
        let before = sim.operations();
        generation.fetch(context.offer(2, TOKENS).params(), TOKENS);
        assert!(sim.operations() > before);
    });
}

#[test]
fn in_strict_mode_a_broken_link_is_made_again_and_never_gives_way() {
    let sim = SimTransport::one_sided(1);
    let [context, generation] = start(&spec().set("strict", true), &sim);
    sim.fail_next(2, cable_is_out());
    generation.fetch(context.offer(1, TOKENS).params(), TOKENS);
    assert_eq!(only_link(&generation).unwrap().transport, "sim");
    assert_eq!(generation.transceiver().snapshot().fallbacks, 0);
}

#[test]
fn only_what_had_not_arrived_is_sent_again() {
    let sim = SimTransport::two_sided(1);
    let [context, generation] = start(&spec().over("sim"), &sim);
    generation.fetch(context.offer(1, TOKENS).params(), TOKENS);
    let chunks = sim.operations();

    sim.hold_after(chunks - 2);
    let tx = context.offer(2, TOKENS);
    let breaker = || {
        within(sim.holding());
        sim.fail_next(1, cable_is_out());
        sim.release();
    };
    std::thread::scope(|scope| {
        scope.spawn(breaker);
        generation.fetch(tx.params(), TOKENS);
    });
    // The ring has two slots, so at most those two and the one that failed are lost.
    let repeated = sim.operations() - 2 * chunks;
    assert!(chunks > 10 && (1..=4).contains(&repeated), "{repeated} of {chunks} chunks");
}

#[test]
fn a_request_fails_with_the_links_reason_if_every_new_link_breaks_too() {
    let sim = SimTransport::one_sided(1);
    let [context, generation] = start(&spec().over("sim"), &sim);
    sim.fail_next(u32::MAX, cable_is_out());
    let tx = context.offer(1, TOKENS);
    let rx = generation.transceiver().receive(tx.params(), generation.allocate(1, TOKENS).pages).unwrap();
    for error in [within(rx).unwrap_err(), within(&tx).unwrap_err()] {
        assert_error(&error, ErrorKind::PeerLost, &["the cable is out"]);
    }
    generation.wait_until_idle();
}

/// The simulated transport, which makes no link for as long as `is_down` says.
struct Outage {
    sim: SimTransport,
    is_down: AtomicBool,
    refusals: AtomicUsize,
}

#[async_trait]
impl Transport for Outage {
    fn name(&self) -> &str {
        self.sim.name()
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> disagg_transceiver::Result<Box<dyn Outlet>> {
        self.sim.outlet(setup, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> disagg_transceiver::Result<Box<dyn Inlet>> {
        if self.is_down.load(Ordering::Relaxed) {
            self.refusals.fetch_add(1, Ordering::Relaxed);
            return Err(cable_is_out());
        }
        self.sim.inlet(setup, relay).await
    }
}

#[test]
fn a_request_waits_out_an_outage_of_its_only_transport_unless_its_sender_is_evicted() {
    for is_evicted in [false, true] {
        let outage =
            Arc::new(Outage { sim: SimTransport::one_sided(1), is_down: false.into(), refusals: 0.into() });
        let [context, generation] =
            [(); 2].map(|()| Engine::with_transport(&spec().over("sim"), outage.clone()));
        let tx = context.offer(1, TOKENS);
        within(generation.transceiver().connect(tx.params())).unwrap();
        outage.is_down.store(true, Ordering::Relaxed);
        outage.sim.fail_next(1, cable_is_out());
        let request = generation.allocate(1, TOKENS);
        let rx = generation.transceiver().receive(tx.params(), request.pages.clone()).unwrap();
        eventually(
            || if outage.refusals.load(Ordering::Relaxed) >= 3 { Ok(()) } else { Err("no third try") },
        );
        if is_evicted {
            assert!(generation.transceiver().evict(tx.params().ctx_info_endpoint.as_ref().unwrap()));
            assert!(rx.status().released);
            continue;
        }
        outage.is_down.store(false, Ordering::Relaxed);
        within(rx).unwrap();
        generation.check(&[request]).unwrap();
    }
}
