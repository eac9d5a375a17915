//! How the CPU time of a request grows with its blocks, its layers and its receivers. It times a context rank's node,
//! and the holding of its pages, which a real rank does outside its lock. No byte moves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion};
use disagg_core::cache::{Description, Occupancy, Pages};
use disagg_core::model::{DType, Model};
use disagg_core::planner::Wanted;
use disagg_core::request::{Aux, KvSlice, RequestParams};
use disagg_core::session::{
    Action, AfterDelivery, Delivery, Direction, HeldSource, Limits, LinkFacts, Pairing, Path, PeerId, Serial,
};
use disagg_core::topology::{InstanceId, RankId};
use disagg_core::wire::{Claim, Granted, Greeting, Message, ToSender, TransferId};
use disagg_core::{Node, Result};
use disagg_testkit::cases::{Blueprint, Case, Instance, Layout};

#[derive(Clone, Copy)]
struct Size {
    /// Each has one token.
    blocks: u32,
    layers: u32,
    receivers: u32,
    at_once: u64,
}

const USUAL: Size = Size { blocks: 512, layers: 32, receivers: 1, at_once: 1 };

struct Sender {
    size: Size,
    node: Node,
    occupancy: Arc<Occupancy>,
    pages: Pages,
    receivers: Vec<Receiver>,
    last_id: u64,
}

struct Receiver {
    peer: PeerId,
    /// What it grants.
    pages: Pages,
}

/// Where some requests' time went.
#[derive(Default)]
struct Times {
    /// In offering the layers.
    slices: Duration,
    whole: Duration,
}

fn greetings(instance: &Instance, id: u64) -> Vec<Greeting> {
    let roster = Arc::new(instance.roster(InstanceId(id), 1));
    let greeting = |(rank, cache): (u32, &Arc<Description>)| Greeting {
        roster: roster.clone(),
        rank: RankId(rank),
        cache: cache.clone(),
        checksums: false,
    };
    (0..).zip(&instance.ranks).map(greeting).collect()
}

impl Sender {
    fn new(size: Size) -> Result<Self> {
        let model = Model::attention(size.layers, size.receivers, 8, DType::Bf16)?;
        let side = |ranks: u32| Blueprint::new(&model, &format!("tp{ranks}"), Layout::hnd(1));
        let case = Case::new(side(1), side(size.receivers), &[Wanted::all(size.blocks)]);
        let transfer = &case.transfers[0];
        let ours = greetings(&case.context, 1).remove(0);
        let day = Duration::from_secs(86_400);
        let limits = Limits {
            lease: day,
            transfer_timeout: day,
            peer_timeout: day,
            idle_timeout: day,
            aux_slots: 8192,
        };
        let mut node = Node::new(ours.clone(), limits);
        let occupancy = Occupancy::of_description(ours.cache.clone())?;
        let mut receivers = Vec::new();
        for theirs in greetings(&case.generation, 2) {
            let mut pairing = Pairing::new(Direction::Send, &ours, &theirs)?;
            pairing.link = Ok(LinkFacts::new("none", Some(Path::Mapped), Path::Staged));
            let peer = node.accept()?;
            node.on_connected(peer, pairing);
            receivers.push(Receiver { peer, pages: transfer.generation[&theirs.rank].pages.clone() });
        }
        Ok(Self {
            size,
            node,
            occupancy,
            pages: transfer.context[&RankId(0)].pages.clone(),
            receivers,
            last_id: 0,
        })
    }

    /// Streams a wave of requests, from the offers to the last confirmation.
    fn run(&mut self, times: &mut Times) -> Result<()> {
        let start = Instant::now();
        let ids = self.last_id + 1..=self.last_id + self.size.at_once;
        self.last_id = *ids.end();
        let mut sessions = Vec::new();
        for id in ids.clone() {
            let params = RequestParams::default().with_id(id);
            let source = HeldSource::new(params.id()?, self.pages.clone(), &self.occupancy);
            sessions.push(self.node.open_send(&params, source, AfterDelivery::Release)?);
            self.hear_from_all(id, claim);
        }
        for layer in 0..self.size.layers {
            let start = Instant::now();
            for &session in &sessions {
                self.node.push_slice(session, KvSlice::layer(layer))?;
            }
            times.slices += start.elapsed();
            self.end_writes();
        }
        for (id, session) in ids.zip(sessions) {
            self.node.finish(session, Aux::first_token(1));
            self.hear_from_all(id, |_| ToSender::Received);
        }
        self.end_writes();
        times.whole += start.elapsed();
        assert!(self.node.is_idle(), "every request has ended");
        Ok(())
    }

    fn hear_from_all(&mut self, id: u64, message: fn(&Pages) -> ToSender) {
        let transfer =
            TransferId { request: id.into(), attempt: 0, serial: Serial(id), nonce: None, is_shared: false };
        for Receiver { peer, pages } in &self.receivers {
            self.node.on_message(*peer, Message::ToSender(transfer, message(pages)));
        }
    }

    fn end_writes(&mut self) {
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Write(peer, write) => self.node.on_written(peer, &write, Ok(Delivery::Direct)),
                Action::Report(_, status) => assert_eq!(status.error, None),
                _ => {}
            }
        }
    }
}

fn claim(pages: &Pages) -> ToSender {
    let grant =
        Granted { wanted: Wanted::all(pages.tokens()), blocks: pages.into(), whole_groups: Vec::new() };
    ToSender::Claim(Claim {
        resumed: None,
        tag: None,
        prompt_hash: None,
        generation_first: true,
        probe: false,
        priority: 0,
        timeout_ms: u64::MAX,
        grant: Some(grant),
    })
}

fn measure(criterion: &mut Criterion, name: &str, count: u32, size: Size, time: fn(Times, Size) -> Duration) {
    let mut sender = None;
    criterion.bench_with_input(BenchmarkId::new(name, count), &size, |bencher, &size| {
        let sender = sender.get_or_insert_with(|| Sender::new(size).expect("a sender"));
        bencher.iter_custom(|waves| {
            let mut times = Times::default();
            for _ in 0..waves {
                sender.run(&mut times).expect("the requests are served");
            }
            time(times, size)
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let whole = |times: Times, _| times.whole;
    for blocks in [512, 131_072] {
        measure(&mut criterion, "layer/blocks", blocks, Size { blocks, ..USUAL }, |times, size| {
            times.slices / size.layers
        });
    }
    for count in [12_800, 128_000] {
        measure(&mut criterion, "request/blocks", count, Size { blocks: count, ..USUAL }, whole);
    }
    for count in [8, 80] {
        measure(&mut criterion, "request/layers", count, Size { layers: count, ..USUAL }, whole);
        measure(&mut criterion, "request/receivers", count, Size { receivers: count, ..USUAL }, whole);
        measure(&mut criterion, "request/at-once", count, Size { at_once: count.into(), ..USUAL }, whole);
    }
    criterion.final_summary();
}
