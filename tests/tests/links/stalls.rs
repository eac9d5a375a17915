//! A transport of one's own is watched like the others, though it does nothing for that.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Spec, aux, concurrently, eventually, models, within};
use disagg_transceiver::transport::{
    Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Transport, async_trait,
};
use disagg_transceiver::{Error, ErrorKind, KvSlice, Result};

use super::scenarios::SILENCE;

const TOKENS: u32 = 64;
/// A send that is delayed by just this long then fails, while the next chunk waits for its stream.
const FAILS: Duration = Duration::from_millis(101);
static FAILED_SENDS: AtomicUsize = AtomicUsize::new(0);

/// Stages every byte, and makes each send of its first link wait for as long as `delay` says of its slot.
struct Delayed {
    inner: SimTransport,
    delay: fn(u32) -> Duration,
    links: AtomicUsize,
    sends: Arc<AtomicUsize>,
}

struct DelayedOutlet {
    inner: Box<dyn Outlet>,
    delay: fn(u32) -> Duration,
    sends: Arc<AtomicUsize>,
}

#[async_trait]
impl Transport for Delayed {
    fn name(&self) -> &str {
        self.inner.name()
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        let is_first = self.links.fetch_add(1, Ordering::Relaxed) == 0;
        let delay = if is_first { self.delay } else { |_| Duration::ZERO };
        Ok(Box::new(DelayedOutlet {
            inner: self.inner.outlet(setup, relay).await?,
            delay,
            sends: self.sends.clone(),
        }))
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        self.inner.inlet(setup, relay).await
    }
}

#[async_trait]
impl Outlet for DelayedOutlet {
    fn profile(&self) -> &Profile {
        self.inner.profile()
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let delay = (self.delay)(slot);
        if delay == FAILS {
            FAILED_SENDS.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(delay).await;
            return Err(Error::new(ErrorKind::Exhausted, "no buffer space"));
        }
        tokio::time::sleep(delay).await;
        self.sends.fetch_add(1, Ordering::Relaxed);
        self.inner.send(slot, payload).await
    }
}

/// Runs `test` on a context rank and a generation rank, over a one-sided link and over a two-sided one.
fn on_both_kinds(delay: fn(u32) -> Duration, test: impl Fn(&Engine, &Engine, &Delayed) + Sync) {
    let spec = Spec::new(&models::attention(4), "tp1")
        .set("transfer_timeout_ms", SILENCE.as_millis())
        .over("sim")
        .set("force_staging", true)
        .set("streams", 2);
    concurrently([SimTransport::one_sided(1), SimTransport::two_sided(1)], |inner| {
        let transport = Arc::new(Delayed { inner, delay, links: 0.into(), sends: Arc::default() });
        let [context, generation] = [(); 2].map(|()| Engine::with_transport(&spec, transport.clone()));
        test(&context, &generation, &transport);
    });
}

#[test]
fn a_link_with_one_dead_stream_is_replaced_and_its_request_completes() {
    let second_stream_is_dead = |slot| if slot % 2 == 1 { Duration::MAX } else { Duration::ZERO };
    on_both_kinds(second_stream_is_dead, |context, generation, transport| {
        generation.fetch(context.offer(1, TOKENS).params(), TOKENS);
        assert_eq!(transport.links.load(Ordering::Relaxed), 2);
    });
}

#[test]
fn a_slow_link_is_kept_though_its_queue_outlasts_the_transfer_timeout() {
    // 64 slices of a chunk each, two at a time, take 4 s.
    on_both_kinds(
        |_| Duration::from_millis(125),
        |context, generation, transport| {
            let source = context.prefill(1, TOKENS);
            let params = context.transceiver().params().with_id(1);
            let tx = context.transceiver().send(&params, &source.pages).unwrap();
            (0..TOKENS).for_each(|token| tx.send(KvSlice::all().tokens(token..token + 1)).unwrap());
            tx.finish(aux(1));
            generation.fetch(tx.params(), TOKENS);
            assert_eq!(transport.links.load(Ordering::Relaxed), 1);
        },
    );
}

#[test]
fn a_link_is_kept_while_its_request_waits_for_prefill_and_its_probes_touch_no_page() {
    on_both_kinds(
        |_| Duration::ZERO,
        |context, generation, transport| {
            let source = context.prefill(0, TOKENS);
            let params = context.transceiver().params().with_id(0);
            let tx = context.transceiver().send(&params, &source.pages).unwrap();
            let request = generation.allocate(0, TOKENS);
            let rx = generation.transceiver().receive(tx.params(), request.pages.clone()).unwrap();
            // The first probes come after a whole timeout.
            eventually(|| (transport.sends.load(Ordering::Relaxed) >= 2).then_some(()).ok_or("no probe"));
            generation.check(&[]).unwrap();
            tx.send(KvSlice::all()).unwrap();
            within(tx.finish(aux(0))).and_then(|()| within(rx)).unwrap();
            generation.check(&[request]).unwrap();
            assert_eq!(transport.links.load(Ordering::Relaxed), 1);
        },
    );
}

#[test]
fn nothing_follows_a_failed_chunk_on_its_stream() {
    let spec = Spec::new(&models::attention(4), "tp1").over("sim");
    let sends = Arc::<AtomicUsize>::default();
    let inner = SimTransport::two_sided(1);
    let transport = Arc::new(Delayed { inner, delay: |_| FAILS, links: 0.into(), sends: sends.clone() });
    let [context, generation] = [(); 2].map(|()| Engine::with_transport(&spec, transport.clone()));
    generation.fetch(context.offer(1, TOKENS).params(), TOKENS);
    assert_eq!((transport.links.load(Ordering::Relaxed), FAILED_SENDS.load(Ordering::Relaxed)), (2, 1));
}
