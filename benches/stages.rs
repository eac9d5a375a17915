//! The stages of a request, each alone: planning, the host's copy engine, and compression.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use criterion::{Criterion, Throughput};
use disagg_core::Halt;
use disagg_core::cache::Blocks;
use disagg_core::planner::{Area, Plan, Routing, View, Wanted};
use disagg_core::topology::RankId;
use disagg_core::wire::compression::{COMPRESSED_GROUP_BYTES, compress, compressed_len, expand};
use disagg_memory::{CopyEngine, CopyJob, CudaStream, End, EngineOptions, Region};
use disagg_testkit::oracle::read;
use disagg_transceiver::{DType, Device, KvCacheManager, Layout, Model, Pages, Rank, Result};

const TOKENS: u32 = 2048;
/// From 4 MiB fragments down to 512 bytes.
const WORKLOADS: [Workload; 4] = [
    Workload { name: "block", tp: 1, layout: Layout::V2, block_tokens: 32 },
    Workload { name: "page", tp: 1, layout: Layout::Layers, block_tokens: 16 },
    Workload { name: "shard", tp: 4, layout: Layout::Layers, block_tokens: 16 },
    Workload { name: "token", tp: 4, layout: Layout::LayersNhd, block_tokens: 16 },
];

type Convert = fn(&CudaStream, &[[Region; 2]], &Region) -> Result<()>;

struct Workload {
    name: &'static str,
    /// The generation side's tensor parallelism.
    tp: u32,
    layout: Layout,
    block_tokens: u32,
}

/// A whole-model context rank and generation rank 0, with one request in shuffled pages.
struct Pair {
    plan: Plan,
    caches: [KvCacheManager; 2],
    pages: [Pages; 2],
}

impl Pair {
    fn new(tp: u32, layout: Layout, block_tokens: u32) -> Result<Self> {
        let model = Model::named("llama-3.1-8b", DType::Bf16)?;
        let builder = KvCacheManager::builder(&model)
            .layout(layout)
            .block_tokens(block_tokens)
            .capacity_prompts(2, TOKENS);
        let caches = [builder.clone().build()?, builder.rank(Rank::tp(tp, 0)).build()?];
        for (cache, seed) in caches.iter().zip(1..) {
            cache.shuffle_free_pages(seed);
        }
        let [sender, receiver] = caches.each_ref().map(|cache| cache.description());
        let members = [sender, receiver].map(|rank| rank.member(String::new()));
        let routing = Routing::new(&model, &[(RankId(0), &members[0])], &[(RankId(0), &members[1])])?;
        let pair = routing.pair(RankId(0), RankId(0)).cloned().unwrap_or_default();
        let plan = Plan::new(&pair, sender, receiver, ["the sender", "the receiver"])?;
        Ok(Self { plan, pages: [caches[0].allocate(TOKENS)?, caches[1].allocate(TOKENS)?], caches })
    }

    fn views(&self) -> Result<[View; 2]> {
        let wanted = Wanted::all(TOKENS);
        let [source, destination] = &self.pages.each_ref().map(Blocks::from);
        Ok([
            self.plan.source(wanted, &Area::ALL, source)?,
            self.plan.destination(wanted, &Area::ALL, destination)?,
        ])
    }
}

fn planning_and_copying(criterion: &mut Criterion) -> Result<()> {
    let engine = CopyEngine::new(Device::Host, EngineOptions::default())?;
    for Workload { name, tp, layout, block_tokens } in WORKLOADS {
        let pair = Pair::new(tp, layout, block_tokens)?;
        criterion.bench_function(&format!("plan/{name}"), |bencher| {
            bencher.iter(|| pair.views().expect("the pages are there"))
        });

        let views = pair.views()?.map(Arc::new);
        let [from, to] =
            [0, 1].map(|side| End::Pages(pair.caches[side].regions().into(), views[side].clone()));
        let job = CopyJob::new(from, to, 0..views[0].len(), Halt::default())?;
        criterion
            .benchmark_group("copy")
            .throughput(Throughput::BytesDecimal(views[0].len()))
            .bench_function(name, |bencher| {
                bencher.iter(|| {
                    let (done, ended) = mpsc::channel();
                    engine.submit(job.clone(), move |copied| _ = done.send(copied));
                    ended.recv().expect("the engine answers").expect("the copy succeeds")
                });
            });
    }
    Ok(())
}

/// One thread, on a chunk that is in the processor's cache, as it is between its gather and its socket.
fn compressing(criterion: &mut Criterion) {
    let mut chunk = cache_like(2 << 20);
    let mut group = criterion.benchmark_group("compression");
    group.throughput(Throughput::BytesDecimal(chunk.len() as u64));
    let groups = chunk.as_chunks_mut().0;
    let mut compressed = vec![[0; COMPRESSED_GROUP_BYTES]; groups.len()];
    let mut compress_all =
        || assert!(groups.iter().zip(&mut compressed).all(|(from, to)| compress(from, to)));
    group.bench_function("compress", |bencher| bencher.iter(&mut compress_all));
    group.bench_function("expand", |bencher| {
        bencher.iter(|| compressed.iter().zip(&mut *groups).try_for_each(|(from, to)| expand(from, to)));
    });
}

/// Back to back on one stream: a batch of chunks as a link has them, and so many bytes that no cache holds them.
fn compressing_on_the_gpu(criterion: &mut Criterion) -> Result<()> {
    let Some(device) = disagg_testkit::gpu() else { return Ok(()) };
    let stream = CudaStream::new(0)?;
    let refusal = Region::allocate(device, 1)?;
    refusal.fill(0)?;
    for (name, count, len) in [("9 chunks of 2 MiB", 9, 2 << 20), ("1 GiB", 32, 32 << 20)] {
        let values = cache_like(len);
        let mut chunks = Vec::new();
        for _ in 0..count {
            let plain = Region::allocate(device, len as u64)?;
            plain.write(0, &values)?;
            chunks.push([plain, Region::allocate(device, compressed_len(len as u64))?]);
        }
        let mut group = criterion.benchmark_group(format!("gpu compression/{name}"));
        group.throughput(Throughput::BytesDecimal(count * len as u64));
        for (name, convert) in [("compress", CudaStream::compress as Convert), ("expand", CudaStream::expand)]
        {
            let repeat = |times| {
                let start = Instant::now();
                (0..times).try_for_each(|_| convert(&stream, &chunks, &refusal))?;
                device.wait_for_queued_work().map(|()| start.elapsed())
            };
            group
                .bench_function(name, |bencher| bencher.iter_custom(|times| repeat(times).expect("it runs")));
        }
        let [is_refused, found] = read(&[refusal.clone(), chunks[0][0].clone()]).try_into().expect("two");
        assert!(is_refused == [0] && found == values, "the values do not come back");
    }
    Ok(())
}

/// Values of either sign. Their exponents lie close together, but for a zero in each 500.
fn cache_like(len: usize) -> Vec<u8> {
    let value = |at: usize| {
        if at.is_multiple_of(500) { 0 } else { (at.wrapping_mul(40_503) & 0x83FF | 0x3C00) as u16 }
    };
    (0..len / 2).flat_map(|at| value(at).to_le_bytes()).collect()
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    planning_and_copying(&mut criterion)?;
    compressing(&mut criterion);
    compressing_on_the_gpu(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}
