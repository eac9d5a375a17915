//! Two instances and some requests between them: drawn from a seed, or built to order.

mod draw;
mod layout;
mod paging;

use std::collections::BTreeMap;
use std::sync::Arc;

use disagg_core::cache::Description;
use disagg_core::model::{LifeCycle, Model};
use disagg_core::planner::{Area, Plan, Routing, View, Wanted};
use disagg_core::topology::{Holding, InstanceId, RankId, Roster, Topology};
use fastrand::Rng;

pub use layout::{Axis, Layout};

use crate::oracle::{self, Request};
use paging::FreePages;

/// The most regions that a rank of a random case has.
pub const MAX_REGIONS: usize = 4;
/// None of them is larger than this.
pub const MAX_REGION_BYTES: u64 = 4 << 20;

/// Runs `test` on `count` random cases, and prints the seed of one that panics.
///
/// `DISAGG_TEST_SEED` replays one case, and `DISAGG_TEST_CASES` overrides `count`.
pub fn for_each(count: u64, mut test: impl FnMut(&Case)) {
    for_each_seed(count, |seed| test(&Case::random(seed)));
}

/// [`for_each`], for a test that draws more than a case from the seed.
pub fn for_each_seed(count: u64, mut test: impl FnMut(u64)) {
    let setting = |name| {
        let text = std::env::var(name).ok()?;
        Some(text.parse::<u64>().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
    };
    let mut run = |seed| {
        let _replay = Replay(seed);
        test(seed);
    };
    if let Some(seed) = setting("DISAGG_TEST_SEED") {
        return run(seed);
    }
    for seed in 0..setting("DISAGG_TEST_CASES").unwrap_or(count) {
        run(seed);
    }
}

/// Prints its seed if it is dropped by a panic.
struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay this case with DISAGG_TEST_SEED={}", self.0);
        }
    }
}

/// What an instance of a case is built from.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// What it caches.
    pub model: Model,
    /// What each rank holds.
    pub holdings: Vec<Holding>,
    /// How each rank lays that out. Under context parallelism all groups take the first block size.
    pub layout: Layout,
}

impl Blueprint {
    /// An instance with a topology such as `tp2pp2`.
    pub fn new(model: &Model, topology: &str, layout: Layout) -> Self {
        let topology: Topology = topology.parse().expect("a valid topology");
        let holdings = topology.ranks().map(|rank| rank.holding(model).expect("a valid rank")).collect();
        Self { model: model.clone(), holdings, layout }
    }

    fn instance(mut self, prompts: &[u32]) -> Instance {
        if self.holdings.iter().any(|holding| holding.blocks(LifeCycle::Full).of > 1) {
            let first = self.layout.block_tokens[0];
            self.layout.block_tokens.fill(first);
        }
        let describe = |holding| Arc::new(self.layout.describe(&self.model, holding, prompts));
        Instance { ranks: self.holdings.iter().map(describe).collect() }
    }
}

/// The ranks of one side.
#[derive(Clone, Debug)]
pub struct Instance {
    /// Each rank's cache, in order.
    pub ranks: Vec<Arc<Description>>,
}

impl Instance {
    /// One rank's cache.
    pub fn rank(&self, rank: RankId) -> &Arc<Description> {
        &self.ranks[rank.0 as usize]
    }

    /// Its roster, with made-up loopback endpoints from `first_port` up.
    pub fn roster(&self, instance: InstanceId, first_port: u16) -> Roster {
        let members =
            self.ranks.iter().zip(first_port..).map(|(rank, port)| rank.member(format!("127.0.0.1:{port}")));
        Roster::new(instance, members.collect()).expect("a valid roster")
    }
}

/// One request, on every rank of the attention-DP group that it lives in on each side.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// Its tokens.
    pub wanted: Wanted,
    /// The order in which prefill writes it. Each token of each layer is in one slice.
    pub slices: Vec<Area>,
    /// Its pages on the context ranks.
    pub context: BTreeMap<RankId, Request>,
    /// Its pages on the generation ranks.
    pub generation: BTreeMap<RankId, Request>,
}

/// One slice, from one context rank to one generation rank. It may be empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    /// Its index in [`Case::transfers`].
    pub transfer: usize,
    /// The context rank.
    pub sender: RankId,
    /// The generation rank.
    pub receiver: RankId,
    /// The slice.
    pub area: Area,
    /// Where its bytes are.
    pub source: Arc<View>,
    /// Where they go.
    pub destination: Arc<View>,
}

/// Two instances, and requests whose pages all fit their pools at once.
#[derive(Clone, Debug)]
pub struct Case {
    /// The side that sends.
    pub context: Instance,
    /// The side that receives.
    pub generation: Instance,
    /// The requests.
    pub transfers: Vec<Transfer>,
}

impl Case {
    /// A small case with any kind of cache, topology and layout. A seed always gives the same.
    pub fn random(seed: u64) -> Self {
        draw::case(&mut Rng::with_seed(seed))
    }

    /// One request for each of `wanted`, on shuffled pages and in one slice.
    pub fn new(context: Blueprint, generation: Blueprint, wanted: &[Wanted]) -> Self {
        Self::build(&mut Rng::with_seed(0), [context, generation], wanted)
    }

    /// The plan of each (context, generation) pair of a transfer.
    pub fn plans(&self, transfer: &Transfer) -> BTreeMap<(RankId, RankId), Plan> {
        let rosters = [&self.context, &self.generation].map(|side| side.roster(InstanceId(0), 1));
        let [senders, receivers] = [(&rosters[0], &transfer.context), (&rosters[1], &transfer.generation)]
            .map(|(roster, ranks)| {
                Vec::from_iter(ranks.keys().filter_map(|&rank| Some((rank, roster.member(rank)?))))
            });
        let routing = Routing::new(self.context.ranks[0].model(), &senders, &receivers).expect("a routing");
        let mut plans = BTreeMap::new();
        for &(sender, _) in &senders {
            for &(receiver, _) in &receivers {
                let Some(pair) = routing.pair(sender, receiver) else { continue };
                let from = self.context.rank(sender);
                let to = self.generation.rank(receiver);
                let plan = Plan::new(pair, from, to, ["context", "generation"]).expect("a plan");
                plans.insert((sender, receiver), plan);
            }
        }
        plans
    }

    /// All that the planner would move: by transfer, then by slice, then by pair.
    pub fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::new();
        for (index, transfer) in self.transfers.iter().enumerate() {
            let plans = self.plans(transfer);
            for area in &transfer.slices {
                for (&(sender, receiver), plan) in &plans {
                    let from = &transfer.context[&sender].pages;
                    let to = &transfer.generation[&receiver].pages;
                    let source = plan.source(transfer.wanted, area, &from.into()).expect("a source");
                    let destination =
                        plan.destination(transfer.wanted, area, &to.into()).expect("a destination");
                    let source = source.into();
                    let destination = destination.into();
                    moves.push(Move {
                        transfer: index,
                        sender,
                        receiver,
                        area: area.clone(),
                        source,
                        destination,
                    });
                }
            }
        }
        moves
    }

    /// Images of a context rank after the prefill of every request.
    pub fn prefilled(&self, sender: RankId) -> Vec<Vec<u8>> {
        let rank = self.context.rank(sender);
        let mut images = oracle::blank(rank, oracle::STALE);
        for request in self.transfers.iter().filter_map(|transfer| transfer.context.get(&sender)) {
            oracle::fill(rank, request, &Area::ALL, &mut images);
        }
        images
    }

    /// Checks images of a generation rank after every request has arrived.
    ///
    /// # Errors
    /// As for [`oracle::check`].
    pub fn check(&self, receiver: RankId, images: &[Vec<u8>]) -> Result<(), String> {
        let requests =
            self.transfers.iter().filter_map(|transfer| transfer.generation.get(&receiver).cloned());
        oracle::check(self.generation.rank(receiver), &requests.collect::<Vec<_>>(), images)
            .map_err(|wrong| format!("generation rank {receiver}: {wrong}"))
    }

    fn build(rng: &mut Rng, blueprints: [Blueprint; 2], wanted: &[Wanted]) -> Self {
        let prompts: Vec<_> = wanted.iter().map(|wanted| wanted.prompt_tokens).collect();
        let receiving_sizes = blueprints[1].layout.block_tokens.clone();
        let [context, generation] = blueprints.map(|blueprint| blueprint.instance(&prompts));
        let sent = |life, wanted, _, token| {
            receiving_sizes.iter().any(|&size| oracle::is_wanted(life, wanted, size, token))
        };
        let senders = requests(rng, &context, wanted, sent);
        let receivers = requests(rng, &generation, wanted, oracle::is_wanted);
        let transfer = |(&wanted, (context, generation))| Transfer {
            wanted,
            slices: vec![Area::ALL],
            context,
            generation,
        };
        let transfers = wanted.iter().zip(senders.into_iter().zip(receivers)).map(transfer).collect();
        Self { context, generation, transfers }
    }
}

/// Puts each request in one attention-DP group of `side`. Their ids count from 1.
fn requests(
    rng: &mut Rng,
    side: &Instance,
    wanted: &[Wanted],
    needs: impl Fn(LifeCycle, Wanted, u32, u32) -> bool,
) -> Vec<BTreeMap<RankId, Request>> {
    let mut free: Vec<_> = side.ranks.iter().map(|rank| FreePages::new(rng, rank)).collect();
    let groups: Vec<_> = side.ranks.iter().map(|rank| rank.holding().dp_rank()).collect();
    let place = |(id, &wanted): (u64, &Wanted)| {
        let group = draw::pick(rng, &groups);
        let mut requests = BTreeMap::new();
        for (index, rank) in side.ranks.iter().enumerate().filter(|(index, _)| groups[*index] == group) {
            let needs = |life, size, token| needs(life, wanted, size, token);
            let pages = free[index].take(rng, rank, wanted.prompt_tokens, needs);
            requests.insert(RankId(index as u32), Request::new(id, pages).wanting(wanted));
        }
        requests
    };
    (1..).zip(wanted).map(place).collect()
}
