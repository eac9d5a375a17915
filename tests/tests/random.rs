//! The test kit's random models, topologies, layouts and slices, through whole transceivers.

use std::sync::Arc;

use disagg_core::topology::RankId;
use disagg_testkit::cases::{self, Case, Instance};
use disagg_testkit::oracle::{self, MARKER, STALE};
use disagg_testkit::sim_transport::SimTransport;
use disagg_tests::{ChannelGroup, Spec, aux, concurrently, within};
use disagg_transceiver::{Description, Device, Grant, KvCache, KvSlice, Region, Transceiver};

fn start(
    side: &Instance,
    device: Device,
    blank: u8,
    transport: &str,
    sim: &SimTransport,
) -> Vec<(KvCache, Transceiver)> {
    let start = |(rank, group): (&Arc<Description>, ChannelGroup)| {
        let regions = rank.region_bytes().iter().map(|&len| Region::allocate(device, len).unwrap()).collect();
        let cache =
            KvCache::new(rank.model(), rank.holding().clone(), rank.table().clone(), regions).unwrap();
        cache.regions().iter().for_each(|region| region.fill(blank).unwrap());
        let settings =
            Spec::new(rank.model(), "tp1").over(transport).set("chunk_bytes", 1000).settings().unwrap();
        let builder = Transceiver::builder(&cache).group(group).settings(settings.ignore_environment());
        let transceiver = builder.transport(Arc::new(sim.clone())).start_blocking().unwrap();
        (cache, transceiver)
    };
    concurrently(side.ranks.iter().zip(ChannelGroup::mesh(side.ranks.len())), start)
}

fn verify(seed: u64, device: Device, transport: &str) {
    let case = Case::random(seed);
    let sim = SimTransport::one_sided(seed);
    let context = start(&case.context, device, STALE, transport, &sim);
    let generation = start(&case.generation, device, MARKER, transport, &sim);
    let mut sending = Vec::new();
    let mut receiving = Vec::new();
    for (id, transfer) in (1..).zip(&case.transfers) {
        let params = context[0].1.params().with_id(id).generation_first();
        for (rank, request) in &transfer.generation {
            let grant = Grant::new(request.pages.clone()).cached_tokens(transfer.wanted.cached_tokens);
            receiving.push(generation[rank.0 as usize].1.receive(&params, grant).unwrap());
        }
        for (rank, request) in &transfer.context {
            let (cache, transceiver) = &context[rank.0 as usize];
            let session = transceiver.send(&params, &request.pages).unwrap();
            for area in &transfer.slices {
                oracle::fill_regions(cache.description(), request, area, cache.regions());
                session.send(KvSlice::chunk(area.tokens.clone()).layers(area.layers.clone())).unwrap();
            }
            session.finish(aux(id));
            sending.push(session);
        }
    }
    for session in receiving {
        let id = session.id().0;
        assert_eq!(within(session).unwrap().aux, aux(id));
    }
    sending.iter().for_each(|session| within(session).unwrap());
    for (rank, (cache, _)) in (0..).map(RankId).zip(&generation) {
        case.check(rank, &oracle::read(cache.regions())).unwrap();
    }
}

#[test]
fn random_cases_verify_on_every_transport() {
    cases::for_each_seed(90, |seed| verify(seed, Device::Host, ["sim", "local", "tcp"][seed as usize % 3]));
}

#[test]
fn random_cases_verify_on_the_gpu() {
    let Some(device) = disagg_testkit::gpu() else { return };
    cases::for_each_seed(12, |seed| verify(seed, device, ["local", "tcp"][seed as usize % 2]));
}
