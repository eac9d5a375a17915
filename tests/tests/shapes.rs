//! Shapes of cache that transfer engines are known to get wrong, with the bytes and operations that each takes.

use disagg_testkit::oracle;
use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{Engine, Hosting, Spec, Traffic, assert_error, for_case, within};
use disagg_transceiver::{
    Buffer, DType, Device, ErrorKind, Grant, Holding, KvCache, KvSlice, LayerGroup, Layout, LifeCycle, Model,
    PageTable, Pages, Path, Placement, Region, Role, Strides,
};

/// 256 bytes to a token.
fn model() -> Model {
    Model::attention(2, 4, 8, DType::Bf16).unwrap()
}

/// Moves a prompt into these pages, checks the whole cache, and gives the bytes that moved.
fn bytes_moved(
    context: &Engine,
    generation: &Engine,
    pages: Pages,
    prompt_tokens: u32,
    cached_tokens: u32,
) -> u64 {
    let tx = context.offer(1, prompt_tokens);
    let grant = Grant::new(pages.clone()).prompt_tokens(prompt_tokens).cached_tokens(cached_tokens);
    let rx = generation.transceiver().receive(tx.params(), grant).unwrap();
    within(rx.received()).and_then(|_| within(tx.released())).unwrap();
    let wanted = disagg_core::planner::Wanted { prompt_tokens, cached_tokens };
    generation.check(&[oracle::Request::new(1, pages).wanting(wanted)]).unwrap();
    assert_eq!(tx.status().bytes, rx.status().bytes);
    rx.status().bytes
}

fn engines<const N: usize>(specs: [Spec; N]) -> [Engine; N] {
    specs.map(|spec| Engine::alone(&spec.capacity_tokens(2176), None))
}

#[test]
fn eight_heads_go_between_eight_ranks_and_sixteen_and_every_rank_releases() {
    let model = Model::attention(2, 8, 8, DType::Bf16).unwrap();
    for topologies in [["tp8", "tp16"], ["tp16", "tp8"]] {
        let specs = topologies.map(|topology| Spec::new(&model, topology));
        let sim = SimTransport::one_sided(0);
        for_case(topologies, || Traffic::prompts(&[40]).run_all_workflows(specs, &Hosting::Threads(sim)));
    }
}

#[test]
fn of_two_fresh_blocks_after_a_prefix_only_the_one_with_prompt_tokens_is_written() {
    let [context, generation] = engines([(); 2].map(|()| Spec::new(&model(), "tp1").block_tokens(64)));
    let with_room_to_decode = generation.manager.allocate(2049).unwrap();
    assert_eq!(bytes_moved(&context, &generation, with_room_to_decode, 2048, 1984), 64 * 256);
}

#[test]
fn head_major_blocks_of_16_become_token_major_blocks_of_32() {
    let spec = Spec::new(&model(), "tp1");
    let [context, generation] =
        engines([spec.clone().block_tokens(16), spec.block_tokens(32).layout(Layout::V2Nhd)]);
    assert_eq!(bytes_moved(&context, &generation, generation.manager.allocate(50).unwrap(), 50, 0), 12_800);
}

#[test]
fn a_window_of_128_moves_blocks_54_to_62_and_a_full_layer_all() {
    let spec = Spec::new(&disagg_tests::models::windowed(&model(), &[128, 4096], 0), "tp1").block_tokens(16);
    let [context, generation] = engines([spec.clone(), spec]);
    let moved = bytes_moved(&context, &generation, generation.manager.allocate(1000).unwrap(), 1000, 0);
    // The next token sees 873 to 999, which lie in those blocks.
    assert_eq!(moved, (127 + 1000) * 128);
}

#[test]
fn registering_only_the_attention_pool_of_a_hybrid_model_fails() {
    let state = |layer| Buffer::new(layer, Role::SSM_STATE, DType::Fp32, 16).life(LifeCycle::PerRequest);
    let model = Model::new(4, (0..3).map(state).chain(Buffer::attention(3, 4, 8, DType::Bf16))).unwrap();
    let placements = [Role::KEY, Role::VALUE].into_iter().zip([0, 4096]);
    let placements =
        placements.map(|(role, offset)| Placement::new(3, role, 0, Strides::new(1024, 256, 16)).at(offset));
    let table = PageTable::new([LayerGroup::paged(LifeCycle::Full, 16, 4)], placements);
    let pool = Region::allocate(Device::Host, 8192).unwrap();
    let error = KvCache::new(&model, Holding::layers(0..4), table, vec![pool]).unwrap_err();
    assert_error(&error, ErrorKind::Invalid, &["layer 0", "did not register"]);
}

#[test]
fn scattered_pieces_take_one_operation_a_chunk_and_adjacent_ones_a_single_write() {
    const PIECES: u32 = 4096;
    let model = Model::new(1, [Buffer::new(0, Role::LATENT, DType::Byte, 4096)]).unwrap();
    let spec =
        Spec::new(&model, "tp1").block_tokens(1).capacity_tokens(2 * PIECES).set("chunk_bytes", 4 << 20);
    let cases = [
        (SimTransport::two_sided(0), 2, (Path::Staged, 4)),
        (SimTransport::one_sided(0), 1, (Path::Direct, 1)),
    ];
    for (sim, stride, expected) in cases {
        let id = 1;
        let [context, generation] = [(); 2].map(|()| Engine::alone(&spec, Some(&sim)));
        let request =
            oracle::Request::new(id, Pages::new(PIECES, [(0..PIECES).map(|piece| Some(piece * stride))]));
        context.compute(&request, &disagg_core::planner::Area::ALL);
        let params = context.transceiver().params().with_id(id);
        let tx = context.transceiver().send(&params, &request.pages).unwrap();
        let rx = generation.transceiver().receive(&params, request.pages.clone()).unwrap();
        tx.send(KvSlice::all()).unwrap();
        within(tx.finish(disagg_tests::aux(id))).and_then(|()| within(rx.received())).unwrap();
        generation.check(&[request]).unwrap();
        assert_eq!((rx.status().path.unwrap(), sim.operations()), expected);
    }
}

#[test]
fn a_band_of_long_runs_is_written_directly_while_one_of_short_runs_is_staged() {
    const PAGES: u32 = 64;
    const LONG: u32 = 1024;
    const SHORT: u32 = 8;
    for long_layer in [0, 20] {
        let row = |layer| if layer == long_layer { LONG } else { SHORT };
        let buffers = (0..21).map(|layer| Buffer::new(layer, Role::LATENT, DType::Byte, row(layer)));
        let model = Model::new(21, buffers).unwrap();
        let spec = Spec::new(&model, "tp1").layout(Layout::Layers).block_tokens(1).capacity_tokens(2 * PAGES);
        let spec = spec.set("chunk_bytes", 1024);
        let sim = SimTransport::one_sided(0);
        let [context, generation] = [(); 2].map(|()| Engine::alone(&spec, Some(&sim)));
        let groups = generation.manager.description().table().groups.len();
        let every_other_page = vec![Vec::from_iter((0..PAGES).map(|page| Some(2 * page))); groups];
        let request = oracle::Request::new(1, Pages::new(PAGES, every_other_page));
        let tx = context.offer(1, PAGES);
        let rx = generation.transceiver().receive(tx.params(), request.pages.clone()).unwrap();
        within(rx.received()).and_then(|_| within(&tx)).unwrap();
        generation.check(&[request]).unwrap();
        for status in [tx.status(), rx.status()] {
            assert_eq!(
                (status.path, status.bytes),
                (Some(Path::Mixed), u64::from(PAGES * (LONG + 20 * SHORT)))
            );
        }
        // One batch of writes, and chunks for the short rows alone.
        assert_eq!(sim.operations() as u32, 1 + PAGES * 20 * SHORT / 1024);
    }
}
