//! Worked examples, whose offsets and block numbers were reckoned by hand.

mod slots;

use std::ops::Range;

use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::planner::{Area, Wanted};
use disagg_core::topology::Topology;

use slots::{Example, Piece, Slots};

/// With blocks of 8 tokens, one head of one K or V block is 4,096 bytes.
fn attention(layers: u32, heads: u32) -> Model {
    Model::attention(layers, heads, 128, DType::Fp32).unwrap()
}

fn windowed(windows: &[u32]) -> Model {
    let layer = |(layer, &tokens)| {
        Buffer::attention(layer, 1, 4, DType::Fp32)
            .map(|buffer| buffer.life(LifeCycle::Window { tokens, sinks: 0 }))
    };
    Model::new(windows.len() as u32, (0..).zip(windows).flat_map(layer)).unwrap()
}

/// Checks a prompt that ends inside its fourth block, and gives one of four whole blocks.
fn example(model: &Model, from: impl Into<Slots>, to: impl Into<Slots>) -> Example {
    let from = from.into();
    let to = to.into();
    Example::new(model, from.clone(), to.clone(), Wanted::all(30));
    Example::new(model, from, to, Wanted::all(32))
}

/// `pieces` of one slot, for each of `count` slots of these sizes.
fn repeated(count: u64, [from, to]: [u64; 2], pieces: &[Piece]) -> Vec<Piece> {
    let shift = |at| pieces.iter().map(move |piece| (piece.0 + at * from, piece.1 + at * to, piece.2));
    (0..count).flat_map(shift).collect()
}

fn in_dp_group(topology: &str, dp_rank: u32) -> Slots {
    Slots { dp_rank, ..topology.into() }
}

fn on_pages(block_tokens: u32, holes: usize, slots: Range<u32>) -> Slots {
    let pages = std::iter::repeat_n(None, holes).chain(slots.map(Some)).collect();
    Slots { block_tokens, pages: Some(pages), .."tp1".into() }
}

fn same_slots(ordinals: Range<u64>) -> Vec<(u64, u64)> {
    ordinals.map(|ordinal| (ordinal, ordinal)).collect()
}

#[test]
fn two_stages_of_two_heads_become_one_head_of_all_layers() {
    let example = example(&attention(4, 4), "tp2pp2", "tp4");
    for (receiver, writers) in (0..).zip([[0, 2], [0, 2], [1, 3], [1, 3]]) {
        assert_eq!((example.writers(receiver), example.bytes(receiver)), (writers.into(), 131_072));
    }
    let block = [(4096, 16384, 4096), (12288, 20480, 4096), (20480, 24576, 4096), (28672, 28672, 4096)];
    assert_eq!(example.pieces(2, 1), repeated(4, [32768; 2], &block));
}

#[test]
fn one_head_of_all_layers_becomes_two_stages_of_two_heads() {
    let example = example(&attention(4, 4), "tp4", "tp2pp2");
    assert_eq!([0, 1, 2, 3].map(|receiver| example.writers(receiver)), [[0, 1], [2, 3], [0, 1], [2, 3]]);
    let block = [(16384, 4096, 4096), (20480, 12288, 4096), (24576, 20480, 4096), (28672, 28672, 4096)];
    assert_eq!(example.pieces(1, 2), repeated(4, [32768; 2], &block));
}

#[test]
fn a_duplicated_head_is_sent_once_to_each_rank_that_holds_it() {
    let model = attention(4, 2);
    let head = 131_072;
    for (from, to, bytes) in [
        ("tp4", "tp1".into(), &[2 * head][..]),
        ("tp4", in_dp_group("dp2", 1), &[0, 2 * head]),
        ("tp8", "tp2".into(), &[head; 2]),
        ("tp1", "tp4".into(), &[head; 4]),
    ] {
        let example = example(&model, from, to);
        assert_eq!(Vec::from_iter((0..bytes.len() as u32).map(|receiver| example.bytes(receiver))), bytes);
    }
    let example = example(&model, "tp1", "tp4");
    for (receiver, offset) in (0..).zip([0, 0, 4096, 4096]) {
        assert_eq!(example.pieces(0, receiver), repeated(32, [8192, 4096], &[(offset, 0, 4096)]));
    }
}

#[test]
fn a_latent_comes_once_from_whichever_replica() {
    let model =
        Model::new(4, (0..4).map(|layer| Buffer::new(layer, Role::LATENT, DType::Fp32, 128))).unwrap();
    let stages = example(&model, "tp2", "pp2");
    for (receiver, offset) in [(0, 0), (1, 8192)] {
        // The replicas take the layers in turn.
        let mut pieces = [0, 1].map(|sender| stages.pieces(sender, receiver)).concat();
        pieces.sort_unstable();
        assert_eq!(pieces, repeated(4, [16384, 8192], &[(offset, 0, 4096), (offset + 4096, 4096, 4096)]));
    }
    let wider = example(&model, "tp4", "tp8");
    (0..8).for_each(|receiver| assert_eq!(wider.pieces(receiver / 2, receiver), [(0, 0, 4 * 16384)]));
    for group in [0, 1] {
        let example = example(&model, "tp2", in_dp_group("dp2", group));
        assert_eq!([example.bytes(group), example.bytes(1 - group)], [4 * 16384, 0]);
    }
}

#[test]
fn uneven_stages_exchange_the_layers_that_they_share() {
    let model = attention(7, 4);
    let layer = 32768;
    let wide = example(&model, "tp2pp2", "pp4");
    assert_eq!([0, 1, 2, 3].map(|receiver| wide.writers(receiver)), [[0, 1], [0, 1], [2, 3], [2, 3]]);
    let narrow =
        example(&model, Topology::default().pp_stages([3, 2, 2]), Topology::default().pp_stages([4, 3]));
    assert_eq!([narrow.writers(0), narrow.writers(1)], [[0, 1], [1, 2]]);
    for (sender, receiver, layers, piece) in [
        (0, 0, [3, 4], (0, 0, 98304)),
        (1, 0, [2, 4], (0, 98304, 32768)),
        (1, 1, [2, 3], (32768, 0, 32768)),
        (2, 1, [2, 3], (0, 32768, 65536)),
    ] {
        assert_eq!(narrow.pieces(sender, receiver), repeated(4, layers.map(|count| count * layer), &[piece]));
    }
}

#[test]
fn the_attention_dp_rank_that_ran_prefill_serves_every_receiver() {
    let example = example(&attention(4, 4), in_dp_group("dp4", 2), "tp2pp2");
    for (receiver, offset) in (0..).zip([0, 8192, 65536, 65536 + 8192]) {
        assert_eq!(example.writers(receiver), [2]);
        let block = repeated(4, [16384, 8192], &[(offset, 0, 8192)]);
        assert_eq!(example.pieces(2, receiver), repeated(4, [131_072, 32768], &block));
    }
}

#[test]
fn a_head_is_one_piece_in_hnd_and_one_for_each_token_in_nhd() {
    let model = Model::attention(1, 2, 2, DType::Bf16).unwrap();
    for (token_major, expected) in [
        (false, &[(1000, 2008, 8), (1008, 2024, 8)][..]),
        (true, &[(1000, 2004, 4), (1004, 2012, 4), (1008, 2020, 4), (1012, 2028, 4)]),
    ] {
        let side = |topology: &str, base| Slots { block_tokens: 2, token_major, base, ..topology.into() };
        let example = Example::new(&model, side("tp4", 1000), side("tp1", 2000), Wanted::all(2));
        assert_eq!([example.pieces(2, 0), example.pieces(3, 0)].concat(), expected);
    }
}

#[test]
fn a_window_moves_the_blocks_that_the_next_token_sees() {
    for (prompts, ordinals) in [
        (&[1, 7, 8][..], 0..1),
        (&[9], 0..2),
        (&[23, 24], 0..3),
        (&[25, 30], 0..4),
        (&[31, 32], 1..4),
        (&[33], 1..5),
        (&[60], 4..8),
        (&[80], 7..10),
    ] {
        for &prompt in prompts {
            let example = Example::new(&windowed(&[24]), "tp1", "tp1", Wanted::all(prompt));
            assert_eq!(example.slots(Area::ALL, 0), same_slots(ordinals.clone()), "prompt {prompt}");
        }
    }
    let mixed = Example::new(&windowed(&[256, 24, 256, 24]), "tp1", "tp1", Wanted::all(80));
    assert_eq!([0, 1].map(|group| mixed.slots(Area::ALL, group)), [same_slots(7..10), same_slots(0..10)]);
}

#[test]
fn only_blocks_that_the_receiver_lacks_and_needs_move() {
    let full = Model::attention(1, 1, 4, DType::Fp32).unwrap();
    let short = windowed(&[16]);
    let long = windowed(&[24]);
    for (model, prompt_tokens, cached_tokens, from, to, expected) in [
        (
            &full,
            320,
            128,
            on_pages(64, 0, 10..15),
            on_pages(64, 2, 20..23),
            &[(12, 20), (13, 21), (14, 22)][..],
        ),
        (&full, 192, 192, on_pages(64, 0, 10..13), on_pages(64, 3, 20..21), &[]),
        (&short, 32, 0, on_pages(8, 2, 10..12), on_pages(8, 2, 20..22), &[(10, 20), (11, 21)]),
        (&short, 32, 8, on_pages(8, 2, 10..12), on_pages(8, 2, 20..22), &[(10, 20), (11, 21)]),
        (&short, 32, 16, on_pages(8, 2, 10..12), on_pages(8, 2, 20..22), &[(10, 20), (11, 21)]),
        (&short, 32, 24, on_pages(8, 2, 10..12), on_pages(8, 2, 20..22), &[(11, 21)]),
        (&short, 32, 32, on_pages(8, 2, 10..12), on_pages(8, 2, 20..22), &[]),
        (&long, 32, 16, on_pages(8, 1, 0..3), on_pages(8, 1, 10..13), &[(1, 11), (2, 12)]),
        // The receiver keeps more than the window, or has room for speculative tokens.
        (&windowed(&[8]), 16, 0, on_pages(8, 1, 10..11), on_pages(8, 0, 20..22), &[(10, 21)]),
        (&full, 16, 0, on_pages(8, 0, 10..13), on_pages(8, 0, 20..23), &[(10, 20), (11, 21)]),
    ] {
        let wanted = Wanted { prompt_tokens, cached_tokens };
        assert_eq!(Example::new(model, from, to, wanted).slots(Area::ALL, 0), expected, "{wanted:?}");
    }
}

#[test]
fn a_wanted_block_that_the_sender_lacks_is_named() {
    let Example(case) = Example::new(&attention(1, 1), "tp1", "tp1", Wanted::all(16));
    let plan = case.plans(&case.transfers[0]).into_values().next().unwrap();
    let error = plan.source(Wanted::all(16), &Area::ALL, &[vec![None, Some(1)]].into()).unwrap_err();
    assert!(error.to_string().contains("block 0 of layer 0"), "{error}");
}

/// A chunk moves its own tokens at once, so a block that two chunks share is in both.
#[test]
fn each_prefill_chunk_moves_the_blocks_of_its_wanted_tokens() {
    let example = |model: &Model, cached_tokens| {
        Example::new(model, "tp1", "tp1", Wanted { prompt_tokens: 37, cached_tokens })
    };
    let examples =
        [example(&attention(1, 1), 0), example(&attention(1, 1), 24), example(&windowed(&[16]), 0)];
    for (tokens, ordinals) in [
        (0..20, [0..3, 0..0, 0..0]),
        (20..23, [2..3, 0..0, 2..3]),
        (23..33, [2..5, 3..5, 2..5]),
        (33..37, [4..5, 4..5, 4..5]),
    ] {
        let area = Area { tokens, ..Area::ALL };
        let moved = examples.each_ref().map(|example| example.slots(area.clone(), 0));
        assert_eq!(moved, ordinals.map(same_slots), "{area:?}");
    }
}

#[test]
fn each_section_of_a_convolution_state_is_split_on_its_own() {
    let parts = [
        (Role::conv("x"), 64 * 3),
        (Role::conv("b"), 16 * 3),
        (Role::conv("c"), 16 * 3),
        (Role::SSM_STATE, 64 * 16),
    ];
    let layer = |layer| {
        parts.clone().map(|(role, values)| {
            Buffer::new(layer, role, DType::Fp32, values).by_head(4).life(LifeCycle::PerRequest)
        })
    };
    let model = Model::new(4, (0..4).flat_map(layer)).unwrap();
    // The SSM state follows the convolution state, which is 2,304 bytes on one side and 1,152 on the other.
    let halves = [
        [(0, 0, 768), (1536, 768, 192), (1920, 960, 192), (2304, 1152, 4096)],
        [(768, 0, 768), (1728, 768, 192), (2112, 960, 192), (2304 + 4096, 1152, 4096)],
    ];
    for prompt in [1, 30] {
        let example = Example::new(&model, "tp2", "tp4", Wanted::all(prompt));
        for receiver in 0..4 {
            assert_eq!((example.writers(receiver), example.bytes(receiver)), (vec![receiver / 2], 20992));
            let expected = repeated(4, [2304 + 8192, 1152 + 4096], &halves[receiver as usize % 2]);
            assert_eq!(example.pieces(receiver / 2, receiver), expected);
        }
    }
}
