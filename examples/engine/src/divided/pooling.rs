//! Pools the shards that several generation ranks received, so that one of them can decode.
//!
//! It stands in for parallel decode, in which each rank would attend over its own shard.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use disagg_transceiver::{
    Holding, KvCacheManager, Model, Pages, RankGroup, Role, Settings, TcpGroup, Topology,
};

use super::paged::to_floats;
use super::rank::GROUP_TIMEOUT;
use crate::{KvShape, KvStore, PlainStore};

pub(super) struct Pooling {
    group: TcpGroup,
    /// What each rank holds.
    holdings: Vec<Holding>,
}

impl Pooling {
    /// Forms a second group of the ranks in `first`, since the transceiver keeps that one for itself.
    pub fn new(first: &mut TcpGroup, topology: &Topology, model: &Model) -> Result<Self> {
        let group = if first.rank() == 0 {
            let listener = TcpGroup::listen("127.0.0.1:0")?;
            first.all_gather(listener.address().to_string().as_bytes(), GROUP_TIMEOUT)?;
            listener.accept(first.size(), &Settings::default())?
        } else {
            let address = String::from_utf8(first.all_gather(&[], GROUP_TIMEOUT)?.remove(0))?;
            TcpGroup::join(address, first.rank(), first.size(), &Settings::default())?
        };
        let holdings = topology.ranks().map(|rank| rank.holding(model)).collect::<Result<_, _>>()?;
        Ok(Self { group, holdings })
    }

    /// The prompt's whole cache, from every rank's `pages`. All ranks must call it.
    pub fn gather(&mut self, cache: &KvCacheManager, pages: Pages) -> Result<PlainStore> {
        let model = cache.description().model();
        let buffer = model.buffer(0, &Role::KEY).context("the model has no keys")?;
        let mut store = PlainStore::new(KvShape {
            layers: model.layers().len(),
            kv_heads: buffer.heads as usize,
            head_size: buffer.values as usize,
        });
        for layer in model.layers() {
            let keys = self.gather_buffer(cache, &pages, layer, &Role::KEY)?;
            let values = self.gather_buffer(cache, &pages, layer, &Role::VALUE)?;
            store.append(layer as usize, 0, &keys, &values)?;
        }
        Ok(store)
    }

    /// One layer's keys or values, as `[token][kv head][head size]`.
    fn gather_buffer(
        &mut self,
        cache: &KvCacheManager,
        pages: &Pages,
        layer: u32,
        role: &Role,
    ) -> Result<Vec<f32>> {
        let rank = cache.description();
        let tokens = 0..pages.tokens();
        let buffer = rank.model().buffer(layer, role).context("the model lacks a layer")?;
        let holds_layer = !rank.holding().heads(buffer).is_empty();
        let ours = if holds_layer { cache.read(pages, layer, role, tokens.clone())? } else { Vec::new() };
        let shards = self.group.all_gather(&ours, GROUP_TIMEOUT)?;

        let mut rows = BTreeMap::new();
        for (holding, shard) in self.holdings.iter().zip(&shards) {
            let places =
                tokens.clone().flat_map(|token| holding.heads(buffer).map(move |head| (token, head)));
            for ((token, head), row) in places.zip(shard.chunks_exact(buffer.row_bytes() as usize)) {
                // With more ranks than heads, several ranks receive the same head.
                let agree = rows.insert((token, head), row).is_none_or(|other| other == row);
                ensure!(agree, "two ranks received different bytes for head {head} of layer {layer} {role}");
            }
        }
        Ok(rows.into_values().flat_map(to_floats).collect())
    }
}
