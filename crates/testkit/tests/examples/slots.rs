//! Page tables written out by hand, and the runs that the planner makes of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use disagg_core::cache::{Description, LayerGroup, PageTable, Pages, Placement, Strides};
use disagg_core::model::{LifeCycle, Model};
use disagg_core::planner::{Area, Run, Side, Wanted, walk};
use disagg_core::topology::{RankId, Topology};
use disagg_testkit::cases::{Case, Instance, Move, Transfer};
use disagg_testkit::oracle::{self, MARKER, Request};

/// Source offset, destination offset and length.
pub type Piece = (u64, u64, u64);

/// One side. Each life cycle has a region of slots, in which a rank's buffers lie end to end.
#[derive(Clone)]
pub struct Slots {
    pub topology: Topology,
    pub block_tokens: u32,
    pub token_major: bool,
    /// Where slot 0 starts.
    pub base: u64,
    /// The request's attention-DP group.
    pub dp_rank: u32,
    /// Its block list in every group. By default ordinal `n` is in slot `n`.
    pub pages: Option<Vec<Option<u32>>>,
}

impl From<Topology> for Slots {
    fn from(topology: Topology) -> Self {
        Self { topology, block_tokens: 8, token_major: false, base: 0, dp_rank: 0, pages: None }
    }
}

impl From<&str> for Slots {
    fn from(topology: &str) -> Self {
        topology.parse::<Topology>().unwrap().into()
    }
}

impl Slots {
    fn build(&self, model: &Model, wanted: Wanted) -> (Instance, BTreeMap<RankId, Request>) {
        let in_order = || (0..wanted.prompt_tokens.div_ceil(self.block_tokens)).map(Some).collect();
        let list = self.pages.clone().unwrap_or_else(in_order);
        let slots = list.iter().flatten().max().map_or(1, |last| last + 2);
        let mut ranks = Vec::new();
        let mut requests = BTreeMap::new();
        for (id, rank) in (0..).map(RankId).zip(self.topology.ranks()) {
            let holding = rank.holding(model).unwrap();
            let held: Vec<_> =
                model.buffers().iter().filter(|buffer| !holding.heads(buffer).is_empty()).collect();
            let mut table = PageTable::default();
            let mut region_bytes = Vec::new();
            for (group, life) in
                BTreeSet::from_iter(held.iter().map(|buffer| buffer.life)).into_iter().enumerate()
            {
                let tokens = if life == LifeCycle::PerRequest { 1 } else { self.block_tokens };
                let first = table.placements.len();
                let mut slot = 0;
                for buffer in held.iter().filter(|buffer| buffer.life == life) {
                    let row = buffer.row_bytes();
                    let heads = holding.heads(buffer).len() as u64;
                    let strides = if self.token_major {
                        Strides::new(0, row, heads * row)
                    } else {
                        Strides::new(0, u64::from(tokens) * row, row)
                    };
                    let placement = Placement::new(buffer.layer, buffer.role.clone(), group, strides);
                    table.placements.push(placement.in_group(group).at(self.base + slot));
                    slot += heads * u64::from(tokens) * row;
                }
                table.placements[first..].iter_mut().for_each(|placement| placement.strides.block = slot);
                table.groups.push(LayerGroup::paged(life, tokens, slots));
                region_bytes.push(self.base + slot * u64::from(slots));
            }
            if holding.dp_rank() == self.dp_rank {
                let pages = Pages::new(wanted.prompt_tokens, vec![list.clone(); table.groups.len()]);
                requests.insert(id, Request::new(1, pages).wanting(wanted));
            }
            ranks.push(Arc::new(Description::new(model.clone(), holding, table, region_bytes).unwrap()));
        }
        (Instance { ranks }, requests)
    }
}

/// One request between two such sides.
pub struct Example(pub Case);

impl Example {
    /// Also checks the bytes that end up at every receiver.
    pub fn new(model: &Model, from: impl Into<Slots>, to: impl Into<Slots>, wanted: Wanted) -> Self {
        let [(context, senders), (generation, receivers)] =
            [from.into(), to.into()].map(|side| side.build(model, wanted));
        let transfer = Transfer { wanted, slices: vec![Area::ALL], context: senders, generation: receivers };
        let case = Case { context, generation, transfers: vec![transfer] };
        let mut images: Vec<_> =
            case.generation.ranks.iter().map(|rank| oracle::blank(rank, MARKER)).collect();
        for step in case.moves() {
            let source = case.prefilled(step.sender);
            for Run { from, to, len } in runs(&step) {
                images[step.receiver.0 as usize][to.region][to.offset as usize..][..len as usize]
                    .copy_from_slice(&source[from.region][from.offset as usize..][..len as usize]);
            }
        }
        (0..).map(RankId).zip(&images).for_each(|(rank, images)| case.check(rank, images).unwrap());
        Self(case)
    }

    /// The context ranks that write to a generation rank.
    pub fn writers(&self, receiver: u32) -> Vec<u32> {
        let moves = self.0.moves().into_iter().filter(|step| step.receiver.0 == receiver);
        moves.filter(|step| !step.source.is_empty()).map(|step| step.sender.0).collect()
    }

    /// The bytes that a generation rank receives.
    pub fn bytes(&self, receiver: u32) -> u64 {
        self.0.moves().iter().filter(|step| step.receiver.0 == receiver).map(|step| step.source.len()).sum()
    }

    /// The runs of one pair.
    pub fn pieces(&self, sender: u32, receiver: u32) -> Vec<Piece> {
        let moves =
            self.0.moves().into_iter().filter(|step| (step.sender.0, step.receiver.0) == (sender, receiver));
        let mut pieces: Vec<_> =
            moves.flat_map(|step| runs(&step)).map(|run| (run.from.offset, run.to.offset, run.len)).collect();
        pieces.sort_unstable();
        pieces
    }

    /// The (source, destination) slots of one group between which `area` moves bytes, on one-rank sides.
    pub fn slots(&self, area: Area, group: usize) -> Vec<(u64, u64)> {
        let mut case = self.0.clone();
        case.transfers[0].slices = vec![area];
        let (_, placement, _) = case.context.ranks[0].held().find(|held| held.1.group == group).unwrap();
        let runs = case.moves().into_iter().flat_map(|step| runs(&step)).filter(|run| run.to.region == group);
        let slot = placement.strides.block;
        let slots = runs.flat_map(|run| {
            let [from, to] =
                [run.from, run.to].map(|start| start.offset / slot..=(start.offset + run.len - 1) / slot);
            from.zip(to)
        });
        BTreeSet::from_iter(slots).into_iter().collect()
    }
}

fn runs(step: &Move) -> Vec<Run> {
    let mut runs = Vec::new();
    let _ = walk(Side::Pages(&step.source), Side::Pages(&step.destination), 0..step.source.len(), |run| {
        runs.push(run);
        ControlFlow::Continue(())
    });
    runs
}
