//! Every block that a context-parallel rank grants is written, as a draft model needs.

use disagg_testkit::oracle::{self, MARKER};
use disagg_tests::{ChannelGroup, assert_error, concurrently, within};
use disagg_transceiver::*;

const TOKENS: u32 = 22;
const DRAFT: u32 = 1;

fn model() -> Model {
    let latent = |layer| Buffer::new(layer, Role::LATENT, DType::Bf16, 6 + layer);
    Model::new(1, [latent(0), latent(DRAFT)]).unwrap()
}

struct Side {
    /// It deals out the pages, and its holding tells the oracle what they must have.
    manager: KvCacheManager,
    transceiver: Transceiver,
}

/// Ranks that keep the draft layer whole. Unless that is `declared`, only their block lists show it.
fn instance(size: u32, declared: bool) -> Vec<Side> {
    concurrently(ChannelGroup::mesh(size as usize), |group| {
        let dealt = Holding::layers([0, DRAFT]).split_blocks(Split { index: group.rank(), of: size });
        let builder = KvCacheManager::builder(&model()).holding(dealt.clone().keep_whole([DRAFT]));
        let manager = builder.block_tokens(4).capacity_tokens(256).build().unwrap();
        manager.shuffle_free_pages(7);
        manager.regions().iter().for_each(|region| region.fill(MARKER).unwrap());
        let table = manager.description().table().clone();
        let undeclared = KvCache::new(&model(), dealt, table, manager.regions().to_vec()).unwrap();
        let cache = if declared { &*manager } else { &undeclared };
        let settings = Settings::default().checksums(true);
        let transceiver =
            Transceiver::builder(cache).group(group).settings(settings).start_blocking().unwrap();
        Side { manager, transceiver }
    })
}

fn offer(context: &[Side]) -> Vec<TxSession> {
    let offer = |Side { manager, transceiver }: &Side| {
        let request = oracle::Request::new(1, manager.allocate(TOKENS).unwrap());
        oracle::fill_regions(
            manager.description(),
            &request,
            &disagg_core::planner::Area::ALL,
            manager.regions(),
        );
        let session = transceiver.send(&transceiver.params().with_id(1), &request.pages).unwrap();
        session.send(KvSlice::all()).unwrap();
        session.finish(Aux::default());
        session
    };
    context.iter().map(offer).collect()
}

fn receive(generation: &[Side], params: &RequestParams) -> Vec<Result<()>> {
    concurrently(generation, |Side { manager, transceiver }| {
        let request = oracle::Request::new(1, manager.allocate(TOKENS)?);
        assert!(request.pages.blocks()[0].contains(&None) && !request.pages.blocks()[1].contains(&None));
        within(transceiver.receive(params, request.pages.clone())?)?;
        oracle::check_regions(manager.description(), &[request], manager.regions()).unwrap();
        Ok(())
    })
}

#[test]
fn a_draft_layer_arrives_whole_on_every_rank() {
    for (context, generation) in [
        (instance(1, true), instance(2, false)),
        (instance(1, true), instance(3, true)),
        (instance(2, true), instance(2, false)),
        (instance(2, false), instance(2, true)),
        (instance(2, true), instance(3, true)),
    ] {
        let offers = offer(&context);
        receive(&generation, offers[0].params()).into_iter().for_each(Result::unwrap);
        offers.iter().for_each(|offer| within(offer).unwrap());
    }
}

#[test]
fn blocks_that_no_sender_would_write_are_refused() {
    let context = instance(2, false);
    let generation = instance(2, false);
    let offers = offer(&context);
    for result in receive(&generation, offers[0].params()) {
        assert_error(&result.unwrap_err(), ErrorKind::Invalid, &["layer 1", "keep_whole"]);
    }
    let ours = [Some(0), None, Some(1), None];
    let some_of_theirs = Pages::new(16, [ours, [Some(0), Some(2), Some(1), None]]);
    let refusal =
        generation[0].transceiver.receive(&context[0].transceiver.params().with_id(2), some_of_theirs);
    assert_error(&refusal.unwrap_err(), ErrorKind::Invalid, &["block 3 of layer group 1", "or none"]);
}
