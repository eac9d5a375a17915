//! Honest greetings, for a small model with every life cycle.

use std::sync::Arc;

use disagg_core::cache::{Description, LayerGroup, PageTable, Placement, Strides};
use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
use disagg_core::topology::{Holding, InstanceId, RankId, Roster, Topology};
use disagg_core::wire::Greeting;

pub const BLOCKS: u32 = 16;
const LIVES: [LifeCycle; 3] =
    [LifeCycle::Full, LifeCycle::Window { tokens: 12, sinks: 2 }, LifeCycle::PerRequest];

/// Rank 0 of `topology`.
pub fn greeting(topology: &str, block_tokens: u32, checksums: bool) -> Greeting {
    let buffer = |(layer, life)| Buffer::new(layer, Role::KEY, DType::Bf16, 4).by_head(2).life(life);
    let model = Model::new(3, (0..).zip(LIVES).map(buffer)).unwrap();
    let topology: Topology = topology.parse().unwrap();
    let caches = topology.ranks().map(|rank| describe(&model, rank.holding(&model).unwrap(), block_tokens));
    let mut caches: Vec<_> = caches.collect();
    let members = caches.iter().map(|cache| cache.member("peer:1".into())).collect();
    let roster = Arc::new(Roster::new(InstanceId(1), members).unwrap());
    Greeting { roster, rank: RankId(0), cache: Arc::new(caches.remove(0)), checksums }
}

/// Each layer has a group and a region of its own. The window's blocks are opaque.
fn describe(model: &Model, holding: Holding, block_tokens: u32) -> Description {
    let groups = LIVES.map(|life| match life {
        LifeCycle::PerRequest => LayerGroup::per_request(BLOCKS),
        _ => LayerGroup::paged(life, block_tokens, BLOCKS),
    });
    let held = model.buffers().iter().filter(|buffer| !holding.heads(buffer).is_empty());
    let placements = held.map(|buffer| {
        let at = buffer.layer as usize;
        let strides = Strides::new(256, 128, 8);
        let place = |strides| Placement::new(buffer.layer, Role::KEY, at, strides).in_group(at);
        if at == 1 { place(strides.sub_blocks(4, 32)).opaque() } else { place(strides) }
    });
    let table = PageTable::new(groups, placements);
    Description::new(model.clone(), holding, table, vec![256 * u64::from(BLOCKS); 3]).unwrap()
}
