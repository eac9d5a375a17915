//! Draws the parts of a small case.

use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::planner::{Area, Wanted};
use disagg_core::topology::{Holding, Topology};
use fastrand::Rng;

use super::{Axis, Blueprint, Case, Layout, MAX_REGIONS};

const MAX_RANKS: u32 = 12;

pub(super) fn case(rng: &mut Rng) -> Case {
    let shared = model(rng);
    let opaque = one_in(rng, 8).then(|| pick(rng, &[1, 2, 3, 4, 8]));
    let [context, generation] = [(); 2].map(|()| {
        let model = with_draft_layer(rng, &shared);
        Blueprint { holdings: holdings(rng, &model), layout: layout(rng, opaque), model }
    });
    let wanted: Vec<_> = (0..pick(rng, &[1, 1, 2, 3])).map(|_| wanted(rng)).collect();
    let mut case = Case::build(rng, [context, generation], &wanted);
    for transfer in &mut case.transfers {
        transfer.slices = slices(rng, transfer.wanted.prompt_tokens, shared.layers().end);
    }
    case
}

pub(super) fn one_in(rng: &mut Rng, times: u32) -> bool {
    rng.u32(..times) == 0
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn model(rng: &mut Rng) -> Model {
    let layers = rng.u32(1..=5);
    let heads = pick(rng, &[1, 2, 2, 3, 4, 4, 6]);
    let latent = one_in(rng, 4);
    let (dtype, values) = match rng.u32(..6) {
        0 => (DType::Nvfp4, pick(rng, &[16, 32])),
        1 => (DType::Fp8, pick(rng, &[4, 8, 16])),
        2 => (DType::Byte, pick(rng, &[1, 3, 7, 13, 33])),
        _ => (pick(rng, &[DType::Bf16, DType::Fp16, DType::Fp32]), pick(rng, &[1, 4, 8])),
    };
    let windows = [(); 2].map(|()| match (rng.u32(1..=24), pick(rng, &[0, 0, 1, 4, 9])) {
        (tokens, 0) if tokens % 2 == 0 => LifeCycle::Chunked { tokens },
        (tokens, sinks) => LifeCycle::Window { tokens, sinks },
    });
    let [windowed, recurrent, indexed, gaps] = [2, 3, 3, 4].map(|times| one_in(rng, times));
    let mut buffers = Vec::new();
    for layer in 0..layers {
        let may_be_empty = !buffers.is_empty() || layer + 1 < layers;
        if gaps && may_be_empty && one_in(rng, 3) {
            continue;
        }
        if recurrent && rng.bool() {
            buffers.extend(recurrent_state(layer, heads));
            continue;
        }
        let life = if windowed && rng.bool() { pick(rng, &windows) } else { LifeCycle::Full };
        if latent {
            buffers.push(Buffer::new(layer, Role::LATENT, dtype, 3 * values).life(life));
        } else {
            buffers.extend(Buffer::attention(layer, heads, values, dtype).map(|buffer| buffer.life(life)));
        }
        if indexed && rng.bool() {
            let life = pick(
                rng,
                &[LifeCycle::Full, LifeCycle::Compressed { tokens: 2 }, LifeCycle::Compressed { tokens: 7 }],
            );
            buffers.push(Buffer::new(layer, Role::INDEX_KEY, DType::Byte, 12).life(life));
        }
    }
    if one_in(rng, 5) {
        let hidden = Buffer::new(layers - 1, Role::new("hidden_state"), DType::Bf16, rng.u32(1..=200));
        buffers.push(hidden.life(LifeCycle::PerRequest));
    }
    Model::new(layers, buffers).expect("a valid model")
}

fn recurrent_state(layer: u32, groups: u32) -> [Buffer; 4] {
    let heads = 2 * groups;
    [
        (Role::SSM_STATE, heads, 16),
        (Role::conv("x"), heads, 6),
        (Role::conv("b"), groups, 3),
        (Role::conv("c"), groups, 3),
    ]
    .map(|(role, heads, values)| {
        Buffer::new(layer, role, DType::Fp32, values).by_head(heads).life(LifeCycle::PerRequest)
    })
}

fn with_draft_layer(rng: &mut Rng, model: &Model) -> Model {
    let draft = Buffer::attention(model.layers().end, 2, 4, DType::Bf16).map(Buffer::one_sided);
    if one_in(rng, 6) { model.clone().with_buffers(draft).expect("a valid model") } else { model.clone() }
}

fn holdings(rng: &mut Rng, model: &Model) -> Vec<Holding> {
    let layers = model.layers().end;
    if one_in(rng, 8) {
        let of = rng.u32(3..=6);
        let overlapping = |part: &[u32]| {
            let range = part[0].saturating_sub(rng.u32(..2))..of.min(part[1] + rng.u32(..2));
            Holding::layers(0..=layers).head_range(range, of)
        };
        return [0, 1 + of / 4, of - 1, of]
            .windows(2)
            .filter(|part| part[0] < part[1])
            .map(overlapping)
            .collect();
    }
    loop {
        let stages = if one_in(rng, 3) { cuts(rng, layers, 2) } else { vec![0, layers] };
        let topology = Topology::default()
            .tp(pick(rng, &[1, 1, 2, 2, 3, 4, 8]))
            .dp(pick(rng, &[1, 1, 1, 1, 2]))
            .cp(pick(rng, &[1, 1, 1, 1, 2, 3]))
            .pp_stages(stages.windows(2).map(|stage| stage[1] - stage[0]));
        if topology.size() <= MAX_RANKS {
            let holdings = topology.ranks().map(|rank| rank.holding(model).expect("a valid topology"));
            let whole = one_in(rng, 3).then(|| rng.u32(..layers));
            return holdings.map(|holding| holding.keep_whole(whole)).collect();
        }
    }
}

/// Both sides of an opaque case have pieces of `opaque` tokens.
fn layout(rng: &mut Rng, opaque: Option<u32>) -> Layout {
    let mut layout = if rng.bool() { Layout::hnd(1) } else { Layout::nhd(1) };
    match rng.u32(..3) {
        0 => rng.shuffle(&mut layout.order),
        1 => layout = layout.per_layer(),
        _ => {}
    }
    let unit = pick(rng, &[1, 2, 4, 8, 16, 16]);
    if one_in(rng, 3) {
        layout.padding = [(); 5].map(|()| unit * rng.u64(..2));
    }
    layout.margin = unit * rng.u64(..4);
    layout.regions = rng.u32(1..=MAX_REGIONS as u32);
    layout.windows_in_full = one_in(rng, 4);
    layout.sub_block = one_in(rng, 4).then(|| opaque.unwrap_or(rng.u32(1..=4)));
    let sub_block = layout.sub_block;
    layout.block_tokens = (0..pick(rng, &[1, 1, 2]))
        .map(|_| match sub_block {
            Some(tokens) => tokens * rng.u32(1..=3),
            None => opaque.unwrap_or(pick(rng, &[1, 2, 3, 4, 4, 5, 8, 8, 16])),
        })
        .collect();
    if opaque.is_some() {
        layout.order.sort_by_key(|axis| *axis == Axis::Token);
        layout.opaque = true;
        layout.padding[4] = 0;
    } else if one_in(rng, 4) {
        layout.part_bytes = Some([pick(rng, &[3, 4, 8, 16]), pick(rng, &[1, 2, 4])]);
    }
    layout
}

fn wanted(rng: &mut Rng) -> Wanted {
    let prompt_tokens = if one_in(rng, 4) { pick(rng, &[1, 8, 16, 48]) } else { rng.u32(1..=60) };
    let some = rng.u32(..=prompt_tokens);
    Wanted { prompt_tokens, cached_tokens: pick(rng, &[0, 0, 0, 0, some, some, prompt_tokens]) }
}

fn slices(rng: &mut Rng, prompt: u32, layers: u32) -> Vec<Area> {
    let [tokens, layers] =
        [prompt, layers + 1].map(|end| if one_in(rng, 3) { cuts(rng, end, 3) } else { vec![0, u32::MAX] });
    let chunk = |tokens: &[u32]| {
        let area = |layers: &[u32]| Area { tokens: tokens[0]..tokens[1], layers: layers[0]..layers[1] };
        layers.windows(2).map(area).collect::<Vec<_>>()
    };
    tokens.windows(2).flat_map(chunk).collect()
}

/// 0, up to `most` points between, and `end`.
fn cuts(rng: &mut Rng, end: u32, most: u32) -> Vec<u32> {
    let mut cuts: Vec<_> = (0..most).map(|_| rng.u32(..=end)).chain([0, end]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    cuts
}
