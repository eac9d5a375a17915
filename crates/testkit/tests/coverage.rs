//! The random cases really are of every kind, judged by what they contain.

use std::collections::BTreeSet;

use disagg_core::cache::{Description, LayerGroup, Placement};
use disagg_core::model::{Buffer, DType, LifeCycle, Role};
use disagg_core::planner::Area;
use disagg_testkit::cases::{Case, Instance, MAX_REGION_BYTES, MAX_REGIONS, Transfer};

/// Kinds by name, each with whether the case is one.
type Kinds = Vec<(&'static str, bool)>;

/// The fewest cases that a property test of the planner or an engine runs.
const CASES: u64 = 150;

fn is_window(life: LifeCycle) -> bool {
    matches!(life, LifeCycle::Window { .. })
}

fn has_cp(side: &Instance) -> bool {
    side.ranks[0].holding().blocks(LifeCycle::Full).of > 1
}

fn keeps_a_layer_whole(rank: &std::sync::Arc<Description>) -> bool {
    rank.held().any(|(buffer, ..)| rank.holding().blocks_of(buffer) != rank.holding().blocks(buffer.life))
}

fn block_sizes(side: &Instance) -> BTreeSet<u32> {
    let groups = side.ranks.iter().flat_map(|rank| &rank.table().groups);
    groups.filter(|group| group.life != LifeCycle::PerRequest).map(|group| group.block_tokens).collect()
}

fn of_model(side: &Instance) -> Kinds {
    let model = side.ranks[0].model();
    let any = |is: &dyn Fn(&Buffer) -> bool| model.buffers().iter().any(is);
    let has = |role: Role| any(&|buffer| buffer.role == role);
    let lacks_index = |buffer: &Buffer| model.buffer(buffer.layer, &Role::INDEX_KEY).is_none();
    let sinks = any(&|buffer| matches!(buffer.life, LifeCycle::Window { sinks: 1.., .. }));
    vec![
        (
            "several KV heads",
            any(&|buffer| buffer.role == Role::KEY && buffer.heads > 1 && !buffer.one_sided),
        ),
        ("a latent", has(Role::LATENT)),
        ("an indexer on some layers", has(Role::INDEX_KEY) && any(&lacks_index)),
        ("fp8", any(&|buffer| buffer.role == Role::KEY && buffer.dtype == DType::Fp8)),
        ("nvfp4 with scales", has(Role::KEY.block_scale())),
        ("sinks beside full layers", sinks && any(&|buffer| buffer.life == LifeCycle::Full)),
        ("chunked attention", any(&|buffer| matches!(buffer.life, LifeCycle::Chunked { .. }))),
        ("recurrent state", has(Role::SSM_STATE) && has(Role::conv("x")) && has(Role::conv("b"))),
        ("an empty layer", model.layers().any(|layer| !any(&|buffer| buffer.layer == layer))),
        ("a one-sided draft layer", any(&|buffer| buffer.one_sided)),
        ("a user's buffer", has(Role::new("hidden_state"))),
        ("compressed entries", any(&|buffer| matches!(buffer.life, LifeCycle::Compressed { .. }))),
        ("odd rows", any(&|buffer| buffer.dtype == DType::Byte && buffer.row_bytes() % 2 == 1)),
    ]
}

fn of_topology(side: &Instance) -> Kinds {
    let model = side.ranks[0].model();
    let heads = |buffer: &Buffer| {
        let first_group =
            side.ranks.iter().map(|rank| rank.holding()).filter(|holding| holding.dp_rank() == 0);
        first_group.map(|holding| holding.heads(buffer)).filter(|heads| !heads.is_empty()).collect::<Vec<_>>()
    };
    let keys = model.buffers().iter().filter(|buffer| buffer.role == Role::KEY && buffer.heads > 1);
    let shares = keys.map(heads).next().unwrap_or_default();
    let layers = |rank: &Description| {
        let holds =
            |&layer: &u32| !rank.holding().heads(&Buffer::new(layer, Role::KEY, DType::Byte, 1)).is_empty();
        model.layers().filter(holds).count()
    };
    let overlap = shares.windows(2).any(|pair| pair[0] != pair[1] && pair[1].start < pair[0].end);
    vec![
        ("TP above the head count", !has_cp(side) && shares.windows(2).any(|pair| pair[0] == pair[1])),
        (
            "heads that do not divide",
            !overlap && shares.windows(2).any(|pair| pair[0].len() != pair[1].len()),
        ),
        ("overlapping head ranges", overlap),
        ("uneven PP", side.ranks.iter().any(|rank| layers(rank) != layers(&side.ranks[0]))),
        ("attention DP", side.ranks.iter().any(|rank| rank.holding().dp_rank() > 0)),
        ("CP", has_cp(side)),
        ("a layer that CP keeps whole", has_cp(side) && side.ranks.iter().any(keeps_a_layer_whole)),
    ]
}

fn of_layout(side: &Instance) -> Kinds {
    let rank = &side.ranks[0];
    let any = |is: &dyn Fn(&Buffer, &Placement, &LayerGroup) -> bool| {
        rank.held().any(|(buffer, placement, group)| group.block_tokens > 1 && is(buffer, placement, group))
    };
    let order = |is: fn([u64; 4]) -> bool| {
        any(&|buffer, key, _| {
            let value = rank.placement(buffer.layer, &Role::VALUE).filter(|_| buffer.role == Role::KEY);
            value.is_some_and(|value| {
                is([key.strides.block, value.offset - key.offset, key.strides.head, key.strides.token])
            })
        })
    };
    let groups = &rank.table().groups;
    let lives: BTreeSet<_> = groups.iter().map(|group| group.life).collect();
    let padded = |buffer: &Buffer, at: &Placement| {
        !at.strides.head.min(at.strides.token).is_multiple_of(buffer.row_bytes())
    };
    vec![
        ("coalesced HND", order(|[block, layer, head, token]| block > layer && layer > head && head > token)),
        (
            "coalesced NHD",
            order(|[block, layer, head, token]| block > layer && layer > token && token > head),
        ),
        ("a tensor per layer", order(|[block, layer, head, token]| layer > block && block > head.max(token))),
        ("heads outside blocks", order(|[block, _, head, _]| head > block)),
        ("tokens outside blocks", order(|[block, _, _, token]| token > block)),
        ("layers inside tokens", order(|[_, layer, _, token]| token > layer)),
        ("padding", any(&|buffer, placement, _| padded(buffer, placement))),
        ("an odd offset", any(&|buffer, at, _| buffer.row_bytes() % 2 == 0 && at.offset % 2 == 1)),
        (
            "sub-blocks",
            any(&|_, at, group| at.strides.sub_block.is_some_and(|sub| sub.0 < group.block_tokens)),
        ),
        ("rows in parts", any(&|_, placement, _| placement.strides.parts.is_some())),
        ("opaque blocks", any(&|_, placement, _| placement.opaque)),
        ("several regions", rank.region_bytes().len() > 1),
        ("several groups of one life cycle", lives.len() < groups.len()),
        (
            "windows in a full group",
            any(&|buffer, _, group| is_window(buffer.life) && !is_window(group.life)),
        ),
    ]
}

fn of_pages(transfers: &[Transfer], side: usize) -> Kinds {
    let requests =
        transfers.iter().flat_map(|transfer| [&transfer.context, &transfer.generation][side].values());
    let lists: Vec<_> = requests.flat_map(|request| request.pages.blocks()).collect();
    vec![
        ("holes", lists.iter().any(|list| list.contains(&None))),
        ("shuffled pages", lists.iter().any(|list| !list.iter().flatten().is_sorted())),
    ]
}

fn of_both_sides(case: &Case) -> Kinds {
    let [from, to] = [&case.context, &case.generation].map(block_sizes);
    let any = |is: fn(&Transfer) -> bool| case.transfers.iter().any(is);
    let sliced = |is: fn(&Area) -> bool| case.transfers.iter().flat_map(|transfer| &transfer.slices).any(is);
    vec![
        ("CP on both sides", has_cp(&case.context) && has_cp(&case.generation)),
        ("block sizes that do not divide", from.iter().any(|a| to.iter().any(|b| a % b != 0 && b % a != 0))),
        ("a cached prefix", any(|it| (16..it.wanted.prompt_tokens).contains(&it.wanted.cached_tokens))),
        ("a cached prompt", any(|it| it.wanted.cached_tokens == it.wanted.prompt_tokens)),
        ("slices by chunk", sliced(|area| area.tokens.start > 0)),
        ("slices by layer", sliced(|area| area.layers.start > 0)),
        ("slices by both", sliced(|area| area.tokens.start > 0 && area.layers.start > 0)),
        ("several requests", case.transfers.len() > 1),
    ]
}

#[test]
fn every_kind_comes_up_on_each_side() {
    let kinds = |seed| {
        let case = Case::random(seed);
        let sides = [&case.context, &case.generation].into_iter().enumerate().flat_map(|(index, side)| {
            [of_model(side), of_topology(side), of_layout(side), of_pages(&case.transfers, index)]
        });
        sides.chain([of_both_sides(&case)]).flatten().collect::<Kinds>()
    };
    let cases: Vec<_> = (0..CASES).map(kinds).collect();
    for (index, (name, _)) in cases[0].iter().enumerate() {
        let count = cases.iter().filter(|kinds| kinds[index].1).count();
        assert!(count >= 2, "{count} of {CASES} cases have {name}");
    }
}

#[test]
fn cases_keep_within_their_stated_sizes() {
    disagg_testkit::cases::for_each(1000, |case| {
        for sizes in case.context.ranks.iter().chain(&case.generation.ranks).map(|rank| rank.region_bytes()) {
            assert!(sizes.len() <= MAX_REGIONS && sizes.iter().all(|size| *size <= MAX_REGION_BYTES));
        }
    });
}

#[test]
fn a_seed_always_gives_the_same_case() {
    let moves = || format!("{:?}", Case::random(7).moves());
    assert_eq!(moves(), moves());
}
