//! Streaming behind CUDA events and graphs, and beside a thread that is capturing one.

use std::time::Duration;

use disagg_core::planner::Area;
use disagg_testkit::gpu;
use disagg_testkit::oracle::{self, MARKER, STALE};
use disagg_tests::Command::{BeginCapture, EndCapture, Look};
use disagg_tests::{
    Engine, Hosting, Instance, Memory, Spec, Traffic, Workflow, aux, for_case, models, within,
};
use disagg_transceiver::{
    CudaStream, Grant, KvCache, KvSlice, Layout, Path, ProgressWord, Region, Result, Role, RxSession, Signal,
    TxSession,
};

pub const LAYERS: u32 = 4;
/// Far longer than a transfer, so that a slice that left early would carry stale bytes.
pub const LAYER_TIME: Duration = Duration::from_millis(10);

/// Prefill on the GPU is a copy from `answers`, which has the layout of the context side's cache.
pub struct Bench {
    pub context: Engine,
    pub generation: Engine,
    answers: KvCache,
    pub stream: CudaStream,
}

impl Bench {
    pub fn new(transport: &str) -> Self {
        let spec =
            Spec::new(&models::wide(), "tp1").memory(Memory::Gpu).over(transport).layout(Layout::Layers);
        let context = Engine::alone(&spec, None);
        let generation = Engine::alone(&spec.clone().layout(Layout::V2Nhd), None);
        let bench = Self {
            context,
            generation,
            answers: spec.cache(0).unwrap().1,
            stream: CudaStream::new(0).unwrap(),
        };
        bench.wipe();
        bench
    }

    fn wipe(&self) {
        self.answers.regions().iter().for_each(|region| region.fill(STALE).unwrap());
        self.context.wipe(STALE);
        self.generation.wipe(MARKER);
    }

    pub fn offer(&self, id: u64, tokens: u32) -> TxSession {
        let source = self.context.allocate(id, tokens);
        let transceiver = self.context.transceiver();
        oracle::fill_regions(self.answers.description(), &source, &Area::ALL, self.answers.regions());
        transceiver.send(&transceiver.params().with_id(id), &source.pages).unwrap()
    }

    /// Returns once the pages are granted, so that only its signal holds a slice back.
    pub fn open(&self, id: u64, tokens: u32) -> (TxSession, RxSession, oracle::Request) {
        let tx = self.offer(id, tokens);
        let destination = self.generation.allocate(id, tokens);
        let rx = self.generation.transceiver().receive(tx.params(), destination.pages.clone()).unwrap();
        within(tx.ready()).unwrap();
        (tx, rx, destination)
    }

    pub fn queue_layer(&self, layer: u32) -> Result<()> {
        self.stream.keep_busy(LAYER_TIME)?;
        [Role::KEY, Role::VALUE].iter().try_for_each(|role| {
            let region = self.answers.description().placement(layer, role).expect("a buffer").region;
            self.stream.copy(&self.answers.regions()[region], &self.context.cache.regions()[region])
        })
    }
}

#[test]
fn each_layer_leaves_when_its_event_on_the_gpu_fires() {
    let Some(_) = gpu() else { return };
    for transport in ["local", "tcp"] {
        let bench = Bench::new(transport);
        let (tx, rx, destination) = bench.open(1, 80);
        for layer in 0..LAYERS {
            bench.queue_layer(layer).unwrap();
            tx.send(KvSlice::layer(layer).after(bench.stream.record().unwrap())).unwrap();
        }
        within(tx.finish(aux(1))).unwrap();
        within(rx).unwrap();
        for_case(transport, || bench.generation.check(&[destination]).unwrap());
    }
}

#[test]
fn a_grant_waits_for_the_gpu_to_be_done_with_its_pages() {
    let Some(_) = gpu() else { return };
    let bench = Bench::new("local");
    bench.generation.fetch(bench.context.offer(1, 30).params(), 30);
    let tx = bench.context.offer(2, 80);
    let destination = bench.generation.allocate(2, 80);
    // The pages' last user overwrites them late, which would wipe out a transfer that had not waited.
    let pool = &bench.generation.cache.regions()[0];
    let markers = Region::allocate(pool.device(), pool.len()).unwrap();
    markers.fill(MARKER).unwrap();
    bench.stream.keep_busy(10 * LAYER_TIME).unwrap();
    bench.stream.copy(&markers, pool).unwrap();
    let overwritten = bench.stream.record().unwrap();
    let grant = Grant::new(destination.pages.clone()).after(overwritten.clone());
    within(bench.generation.transceiver().receive(tx.params(), grant).unwrap()).unwrap();
    assert_eq!(overwritten.fired(), Ok(true));
    bench.generation.check(&[destination]).unwrap();
}

#[test]
fn one_graph_on_the_gpu_streams_changing_batches() {
    let Some(device) = gpu() else { return };
    for transport in ["local", "tcp"] {
        let bench = Bench::new(transport);
        let word = ProgressWord::new(device).unwrap();
        let forward = || {
            (0..LAYERS).try_for_each(|layer| bench.queue_layer(layer).and_then(|()| bench.stream.bump(&word)))
        };
        let graph = bench.stream.capture(forward).unwrap();
        let mut ids = 1..;
        for (step, prompts) in (0..).zip([&[30, 60][..], &[80], &[9, 1, 33, 70]]) {
            let batch: Vec<_> =
                prompts.iter().zip(&mut ids).map(|(&tokens, id)| bench.open(id, tokens)).collect();
            for (tx, _, destination) in &batch {
                for layer in 0..LAYERS {
                    tx.send(KvSlice::layer(layer).after(word.reaches(u64::from(step * LAYERS + layer + 1))))
                        .unwrap();
                }
                tx.finish(aux(destination.id));
            }
            graph.replay().unwrap();
            let mut destinations = Vec::new();
            for (tx, rx, destination) in batch {
                assert_eq!(within(rx).unwrap().aux, aux(destination.id));
                within(&tx).unwrap();
                destinations.push(destination);
            }
            for_case((transport, prompts), || bench.generation.check(&destinations).unwrap());
            bench.wipe();
        }
    }
}

#[test]
fn first_contact_and_transfers_do_not_spoil_a_capture_on_the_gpu() {
    let Some(_) = gpu() else { return };
    for case @ (memory, transport, path) in [
        (Memory::VmmChunks, "local", Path::Mapped),
        (Memory::CudaMalloc, "local", Path::Mapped),
        (Memory::VmmPrivate, "local", Path::Staged),
        (Memory::Gpu, "tcp", Path::HostStaged),
    ] {
        for_case(case, || {
            let spec =
                Spec::new(&models::wide(), "tp1").memory(memory).over(transport).set("chunk_bytes", 300_000);
            let [mut context, mut generation] = Instance::start([spec.clone(), spec], &Hosting::Processes);
            context.run(&BeginCapture);
            generation.run(&BeginCapture);
            Traffic::default().run(Workflow::GenerationFirst, &mut context, &mut generation);
            crate::memory::assert_links(&generation.run(&Look), transport, path);
            context.run(&EndCapture);
            generation.run(&EndCapture);
            context.stop();
            generation.stop();
        });
    }
}
