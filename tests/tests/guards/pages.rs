//! No page is written by one session while another reads or writes it.

use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Memory, Spec, assert_error, aux, models, within};
use disagg_transceiver::{
    ErrorKind, Grant, KvSlice, Pages, Request, RequestParams, Result, RxSession, Transceiver, TxSession,
};

use super::{TOKENS, ranks, spec};

/// Plain block ids, of 8 tokens each.
fn ids<const COUNT: usize>(blocks: [u32; COUNT]) -> Pages {
    Pages::new(8 * COUNT as u32, [blocks])
}

fn params(context: &Engine, id: u64) -> RequestParams {
    context.transceiver().params().with_id(id).generation_first()
}

/// Opens a request that stays open, since its other half never comes.
fn receive(rank: &Engine, id: u64, grant: impl Into<Grant>) -> Result<RxSession> {
    rank.transceiver().receive(&params(rank, id), grant)
}

fn send(rank: &Engine, id: u64, pages: &Pages) -> Result<TxSession> {
    rank.transceiver().send(&params(rank, id), pages)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    assert_error(&result.unwrap_err(), ErrorKind::Invalid, words);
}

#[test]
fn a_granted_page_is_nobody_elses_until_its_release() {
    let [mut rank] = ranks();
    let first = receive(&rank, 1, ids([3, 4])).unwrap();
    let taken = ["page 4 of layer group 0", "granted to request 1"];
    assert_refused(receive(&rank, 2, ids([5, 4])), &taken);
    assert_refused(receive(&rank, 2, Grant::new(ids([4, 5])).cached_tokens(8)), &taken);
    assert_refused(send(&rank, 3, &ids([4, 6])), &taken);
    let chunked = send(&rank, 3, &Pages::unallocated(16)).unwrap();
    assert_refused(chunked.send(ids([6, 4]).into()), &taken);
    let claim = rank.transceiver().claim(&params(&rank, 4)).unwrap();
    assert_refused(claim.grant(ids([4])), &taken);
    let request = Request::generation(params(&rank, 5)).unwrap();
    assert_refused(rank.face.request_and_receive_async(&request, ids([4])), &taken);
    let twin = Transceiver::builder(&rank.cache).start_blocking().unwrap();
    assert_refused(twin.receive(&params(&rank, 6), ids([4])), &taken);

    // The refusals took nothing, and room beyond the prompt is not written.
    claim.grant(Grant::new(ids([5, 6, 4])).prompt_tokens(16)).unwrap();
    first.cancel();
    within(first.released()).unwrap();
    chunked.send(ids([3, 4]).into()).unwrap();
}

#[test]
fn pages_in_quarantine_are_not_granted_to_the_next_attempt() {
    let sim = SimTransport::one_sided(0);
    let [context, generation] = [(); 2].map(|()| Engine::alone(&spec("tp1"), Some(&sim)));
    let offer = context.offer(1, TOKENS);
    let prompt = generation.allocate(1, TOKENS);
    let attempt = |params: &RequestParams| generation.transceiver().receive(params, prompt.pages.clone());
    sim.hold();
    let first = attempt(offer.params()).unwrap();
    within(sim.holding());
    first.abort(&disagg_core::error!(Timeout, "the first attempt"));
    let retry = offer.params().clone().next_attempt();
    assert_refused(attempt(&retry), &["has not released it"]);
    sim.release();
    within(first.released()).unwrap();
    within(attempt(&retry).unwrap()).unwrap();
    generation.check(&[prompt]).unwrap();
}

#[test]
fn sources_and_cached_prefixes_are_shared_but_never_granted() {
    let [rank] = ranks();
    let sources = [1, 2].map(|id| send(&rank, id, &ids([0, 1])).unwrap());
    let with_prefix = |id, page| receive(&rank, id, Grant::new(ids([0, 2, page])).cached_tokens(16));
    let receivers = [with_prefix(3, 7).unwrap(), with_prefix(4, 8).unwrap()];
    for page in [0, 1, 2] {
        assert_refused(receive(&rank, 5, ids([page])), &["sending it, or has it as a cached prefix"]);
    }
    sources[0].cancel();
    receivers[0].cancel();
    for page in [1, 2] {
        assert_refused(receive(&rank, 5, ids([page])), &["cannot be granted"]);
    }
    sources[1].cancel();
    receivers[1].cancel();
    within(receivers[0].released()).and(within(receivers[1].released())).unwrap();
    let _free_again = receive(&rank, 5, ids([0, 1, 2])).unwrap();
}

#[test]
fn one_request_may_not_name_a_page_twice() {
    let [rank] = ranks();
    assert_refused(receive(&rank, 1, ids([3, 3])), &["page 3 of layer group 0 was granted twice"]);
    assert_refused(receive(&rank, 1, Grant::new(ids([3, 3])).cached_tokens(8)), &["in the cached prefix"]);
    assert_refused(send(&rank, 1, &ids([3, 3])), &["given for blocks 0 and 1"]);
    let chunked = send(&rank, 1, &Pages::unallocated(16)).unwrap();
    chunked.send(KvSlice::chunk(0..8).pages(ids([3]))).unwrap();
    let reused = Pages::new(16, [[None, Some(3)]]);
    assert_refused(chunked.send(KvSlice::chunk(8..16).pages(reused)), &["given for blocks 0 and 1"]);
    chunked.send(KvSlice::chunk(8..16).pages(ids([3, 4]))).unwrap();

    // An engine's null block stands for every block of a prefix that it does not keep.
    let _null_prefix = receive(&rank, 2, Grant::new(ids([0, 0, 5])).cached_tokens(16)).unwrap();
}

#[test]
fn a_rank_sends_to_itself_into_other_pages_but_not_into_the_source() {
    let [rank] = ranks();
    let source = rank.prefill(1, TOKENS);
    let session = send(&rank, 1, &source.pages).unwrap();
    session.send(KvSlice::all()).unwrap();
    session.finish(aux(1));
    assert_refused(receive(&rank, 1, source.pages.clone()), &["sending it"]);
    let copy = rank.allocate(1, TOKENS);
    within(receive(&rank, 1, copy.pages.clone()).unwrap()).unwrap();
    rank.check(&[source, copy]).unwrap();
}

#[test]
fn layer_groups_that_draw_on_one_pool_share_its_page_numbers() {
    let alternating = models::windowed(&models::attention(2), &[100, 200], 0);
    let pages = |first, second| Pages::new(8, [[first], [second]]);
    let rank = Engine::alone(&Spec::new(&alternating, "tp1"), None);
    let _first = receive(&rank, 1, pages(1, 2)).unwrap();
    assert_refused(receive(&rank, 2, pages(2, 3)), &["granted to request 1"]);
    assert_refused(receive(&rank, 2, pages(3, 3)), &["granted twice"]);
    assert_refused(send(&rank, 2, &pages(3, 3)), &["same pool"]);

    let apart =
        Engine::alone(&Spec::new(&alternating, "tp1").layout(disagg_transceiver::Layout::Layers), None);
    let _both = [receive(&apart, 1, pages(1, 2)).unwrap(), receive(&apart, 2, pages(2, 1)).unwrap()];
}

#[test]
fn a_managers_cache_takes_no_other_managers_pages() {
    let [rank, other] = ranks();
    let foreign = other.manager.allocate(TOKENS).unwrap();
    let words = ["another KvCacheManager"];
    assert_refused(receive(&rank, 1, foreign.clone()), &words);
    assert_refused(send(&rank, 1, &foreign), &words);
    assert_refused(send(&rank, 1, &Pages::unallocated(TOKENS)).unwrap().send(foreign.clone().into()), &words);

    // An engine with memory of its own may use a manager for its ids alone.
    let own_memory = Engine::alone(&spec("tp1").memory(Memory::Heap), None);
    own_memory.fetch(other.offer(2, TOKENS).params(), TOKENS);
    let unlike = Engine::alone(&spec("tp1").memory(Memory::Heap).block_tokens(16), None);
    assert_refused(receive(&unlike, 1, foreign), &words);
}

#[test]
fn a_prefix_that_the_manager_shares_must_be_skipped() {
    let [context, generation] = ranks();
    let prefix = generation.prefill(1, 16);
    let pages = generation.manager.allocate_after(&prefix.pages, 16, TOKENS).unwrap();
    let longer = generation.manager.advance(&pages, TOKENS, TOKENS + 1).unwrap();
    let offer = context.offer(1, TOKENS);
    let receive = |grant: Grant| generation.transceiver().receive(offer.params(), grant);
    for grant in [pages.clone().into(), Grant::new(pages.clone()).cached_tokens(15), longer.into()] {
        assert_refused(receive(grant), &["share their first 16 tokens"]);
    }
    within(receive(Grant::new(pages.clone()).cached_tokens(16)).unwrap()).unwrap();
    generation.check(&[disagg_testkit::oracle::Request::new(1, pages)]).unwrap();
}

#[test]
fn a_windows_ring_may_repeat_a_page_only_once_it_has_come_round() {
    let rank = Engine::alone(&Spec::new(&models::windowed(&models::attention(1), &[16], 0), "tp1"), None);
    // Tokens 5 to 19 are live.
    assert_refused(send(&rank, 1, &Pages::new(20, [[3, 3, 4]])), &["given for blocks 0 and 1"]);
    let _ring = send(&rank, 1, &Pages::new(20, [[3, 4, 3]])).unwrap();
}
