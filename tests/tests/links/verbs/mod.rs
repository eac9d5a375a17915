//! Two hosts with a real verbs stack. These tests run in the guests of `scripts/check-verbs.sh`, one at a time.
//!
//! The receiver is this process, and its senders are on the other host. `DISAGG_TEST_VERBS` names the transport: `ucx`,
//! or `efa` for libfabric.

mod fabric;
mod senders;
mod unfenced;

use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_testkit::oracle::{self, MARKER};
use disagg_tests::{Command, Engine, Part, Spec, Usage, assert_error, eventually, models, within};
use disagg_transceiver::{ErrorKind, LinkInfo, Path, RxSession, SessionState, transport};

use super::{Fence, Link, endurance};
use fabric::Cut;
use senders::{Order, Sender};
use unfenced::Unfenced;

const SENDERS: &str = "192.0.2.1";
const RECEIVER: &str = "192.0.2.2";
/// One block, whose runs are long enough to go from page to page.
const TOKENS: u32 = 128;
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// An emulated host needs this long to close a link and to register its pools again.
const FENCE_TIME: Duration = Duration::from_secs(5);
/// Longer than a card waits before it sends a packet again.
const RETRANSMISSION: Duration = Duration::from_secs(5);

fn transport() -> String {
    std::env::var("DISAGG_TEST_VERBS").expect("DISAGG_TEST_VERBS")
}

fn on_verbs(spec: Spec) -> Spec {
    let spec = spec.over(&transport()).set("efa_provider", "verbs");
    // libfabric finds the cards through librdmacm, which keeps each open once for the life of the process.
    if transport() == "efa" { spec.library_keeps("infiniband") } else { spec }
}

fn spec(host: &str) -> Spec {
    let spec = Spec::new(&models::wide(), "tp1").block_tokens(TOKENS).capacity_tokens(2 * TOKENS);
    let spec = spec.set("bind", host).set("secrets", "a secret of the test's own").set("chunk_bytes", 65_536);
    on_verbs(spec).set("peer_timeout_ms", PEER_TIMEOUT.as_millis())
}

fn fetch(receiver: &Engine, sender: &mut Sender, id: u64) {
    receiver.fetch(&sender.offer(id, TOKENS, Part::ALL), TOKENS);
    sender.run(Command::ContextStatus(None));
    eventually(|| if sender.run(Command::Retire).used_pages == 0 { Ok(()) } else { Err("pages are in use") });
}

fn links(receiver: &Engine) -> Vec<LinkInfo> {
    receiver.transceiver().peers().into_iter().filter_map(|peer| peer.link).collect()
}

#[track_caller]
fn assert_on_a_card(link: &LinkInfo) {
    assert!(
        link.transport == transport() && link.lanes.contains("rdma") && link.path == Path::Direct,
        "{link:?}"
    );
}

/// A request whose first layer has arrived.
struct Begun {
    session: RxSession,
    request: oracle::Request,
}

impl Begun {
    fn new(receiver: &Engine, sender: &mut Sender) -> Self {
        receiver.wipe(MARKER);
        let params = sender.offer(1, TOKENS, Part::FIRST_LAYER);
        let request = receiver.allocate(1, TOKENS);
        let session = receiver.transceiver().receive(&params, request.pages.clone()).unwrap();
        within(session.reached(SessionState::Transferring)).unwrap();
        links(receiver).iter().for_each(assert_on_a_card);
        Self { session, request }
    }

    /// Has the sender's card post the other layers into a `cut` fabric. It goes on sending them again.
    fn leave_writes_in_flight(&self, sender: &mut Sender, cut: &Cut) {
        let before = cut.dropped();
        sender.run(Command::Prefill(1, Part::OTHER_LAYERS));
        eventually(|| if cut.dropped() > before + 20 { Ok(()) } else { Err("no write has been dropped") });
    }

    /// Waits for the loss and the release, with no eviction, and then puts a canary into the pages.
    fn release_within(self, limit: Duration, receiver: &Engine) {
        let start = Instant::now();
        assert_error(&within(self.session.outcome()).unwrap_err(), ErrorKind::PeerLost, &["context rank 0"]);
        let reported = start.elapsed();
        within(self.session.released()).unwrap();
        println!("reported after {reported:.1?}, and released after {:.1?}", start.elapsed());
        assert!(start.elapsed() < limit + FENCE_TIME);
        receiver.wipe(MARKER);
    }
}

/// Whether the canary is whole after the sender's card has had time to send again.
fn canary_survives(receiver: &Engine) -> bool {
    std::thread::sleep(RETRANSMISSION);
    receiver.check(&[]).is_ok()
}

#[test]
#[ignore = "it runs in a guest"]
fn the_host_of_the_senders() {
    senders::serve();
}

#[test]
#[ignore = "it runs in a guest"]
fn a_request_goes_from_page_to_page() {
    let receiver = Engine::alone(&spec(RECEIVER), None);
    let mut sender = Sender::start(spec(SENDERS));
    fetch(&receiver, &mut sender, 1);
    assert_on_a_card(&links(&receiver)[0]);
    println!("{:?}, {:?}", links(&receiver), Usage::of(std::process::id()));
}

#[test]
#[ignore = "it runs in a guest"]
fn a_killed_senders_pages_return_and_another_sender_keeps_its_link() {
    let receiver = Engine::alone(&spec(RECEIVER), None);
    let [mut doomed, mut bystander] = [(); 2].map(|()| Sender::start(spec(SENDERS)));
    fetch(&receiver, &mut bystander, 2);
    let begun = Begun::new(&receiver, &mut doomed);
    doomed.order(&Order::Kill);
    begun.release_within(Duration::ZERO, &receiver);
    assert!(canary_survives(&receiver));
    assert_eq!(links(&receiver).len(), 1);
    fetch(&receiver, &mut bystander, 3);
    assert_on_a_card(&links(&receiver)[0]);
}

/// Whether the writes of a sender that froze with them in flight stay out of the released pages.
fn survives_a_frozen_sender(receiver: &Engine) -> bool {
    let mut sender = Sender::start(spec(SENDERS));
    let begun = Begun::new(receiver, &mut sender);
    let cut = Cut::roce();
    begun.leave_writes_in_flight(&mut sender, &cut);
    sender.order(&Order::Freeze);
    begun.release_within(PEER_TIMEOUT, receiver);
    drop(cut);
    let while_frozen = canary_survives(receiver);
    sender.order(&Order::Resume);
    while_frozen && canary_survives(receiver)
}

#[test]
#[ignore = "it runs in a guest"]
fn a_frozen_senders_late_writes_stay_out() {
    let receiver = Engine::alone(&spec(RECEIVER), None);
    assert!(survives_a_frozen_sender(&receiver));
    // A pool whose key still existed would be pinned.
    let pool_kib = receiver.cache.regions()[0].len() >> 10;
    assert!(Usage::of(std::process::id()).pinned_kib < pool_kib);
}

#[test]
#[ignore = "it runs in a guest"]
fn without_the_fence_those_writes_land() {
    let built_in = transport::built_in(&spec(RECEIVER).settings().unwrap());
    let real = built_in.into_iter().find(|found| found.name() == transport()).unwrap();
    assert!(!survives_a_frozen_sender(&Engine::with_transport(&spec(RECEIVER), Arc::new(Unfenced(real)))));
}

#[test]
#[ignore = "it runs in a guest"]
fn a_partition_returns_the_pages_and_the_two_go_on_after_it() {
    let receiver = Engine::alone(&spec(RECEIVER), None);
    let mut sender = Sender::start(spec(SENDERS));
    let begun = Begun::new(&receiver, &mut sender);
    let cut = Cut::everything();
    begun.leave_writes_in_flight(&mut sender, &cut);
    begun.release_within(PEER_TIMEOUT, &receiver);
    drop(cut);
    assert!(canary_survives(&receiver));
    sender.run(Command::Cancel(1));
    fetch(&receiver, &mut sender, 2);
}

/// Cuts the link of an open request, which must complete all the same. Gives the link on which it did.
fn heals(configure: impl Fn(Spec) -> Spec, cut: fn() -> Cut) -> LinkInfo {
    let spec =
        |host| configure(spec(host).set("transfer_timeout_ms", 20_000).set("connect_timeout_ms", 20_000));
    let receiver = Engine::alone(&spec(RECEIVER), None);
    let mut sender = Sender::start(spec(SENDERS));
    let begun = Begun::new(&receiver, &mut sender);
    let best = links(&receiver);
    let cut = cut();
    let start = Instant::now();
    begun.leave_writes_in_flight(&mut sender, &cut);
    within(begun.session).unwrap();
    println!("it completed {:.1?} after the cut", start.elapsed());
    receiver.check(&[begun.request]).unwrap();
    let fallback = links(&receiver).remove(0);

    drop(cut);
    let start = Instant::now();
    eventually(|| if links(&receiver) == best { Ok(()) } else { Err(links(&receiver)) });
    println!("the link was back {:.1?} after the mend", start.elapsed());
    fetch(&receiver, &mut sender, 2);
    assert_eq!(links(&receiver), best);
    fallback
}

#[test]
#[ignore = "it runs in a guest"]
fn a_request_outlives_its_card_over_tcp_and_the_next_returns_to_the_card() {
    let link = heals(|spec| spec.over(&format!("{},tcp", transport())), Cut::roce);
    assert!(link.transport == "tcp" && link.fallback.unwrap().contains("tcp is used instead of"));
}

#[test]
#[ignore = "it runs in a guest, with UCX on both cards"]
fn spare_card_takes_over_a_request() {
    let link = heals(|spec| spec, Cut::first_card);
    assert!(link.lanes.contains("rdma1") && link.fallback.unwrap().contains("spare network card"));
}

#[test]
#[ignore = "it runs in a guest, and leaves no other host"]
fn power_loss_of_the_sender_returns_the_pages() {
    let receiver = Engine::alone(&spec(RECEIVER), None);
    let mut sender = Sender::start(spec(SENDERS));
    let begun = Begun::new(&receiver, &mut sender);
    let cut = Cut::roce();
    begun.leave_writes_in_flight(&mut sender, &cut);
    sender.tell(&Order::PowerOff);
    begun.release_within(PEER_TIMEOUT, &receiver);
    drop(cut);
    assert!(canary_survives(&receiver));
}

fn within_one_guest(test: impl FnOnce(&Link)) {
    let transport = &transport();
    test(&Link { configure: &on_verbs, transport, lanes: "rdma", path: Path::Direct, fence: Fence::CutsOff });
}

#[test]
#[ignore = "it runs in a guest"]
fn many_peers_fit_the_usual_limits() {
    within_one_guest(|link| link.check_many_peers());
}

#[test]
#[ignore = "it runs in a guest"]
fn many_closed_links_leave_nothing_behind() {
    let links = std::env::var("DISAGG_TEST_LINKS").map_or(1000, |links| links.parse().expect("a number"));
    within_one_guest(|link| endurance::closed_links_leave_nothing_behind(link, links));
}
