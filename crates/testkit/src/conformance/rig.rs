//! The runtime, the two caches and the workloads that all checks share.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::model::{Buffer, DType, Model, Role};
use disagg_core::planner::{Area, Wanted};
use disagg_core::staging::RingShape;
use disagg_core::topology::RankId;
use disagg_memory::testing::Allocator;
use disagg_memory::{CopyEngine, Device, EngineOptions, Region};
use disagg_transport::{Inlet, LinkSetup, Outlet, Relay, Transport};
use tokio::runtime::Runtime;

use super::link::Link;
use crate::cases::{Blueprint, Case, Layout, MAX_REGION_BYTES, MAX_REGIONS, Move};
use crate::oracle::{self, MARKER, STALE};

pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const SMALL_RING: RingShape = RingShape::new(2, 2, 4096);
/// Engines hand over tensors that start inside an allocation.
const OFFSET: u64 = 4096 + 256;
const ONLY_RANK: RankId = RankId(0);

pub(super) struct Rig {
    pub transport: Arc<dyn Transport>,
    pub device: Device,
    pub engine: Arc<CopyEngine>,
    pub source: Arc<[Region]>,
    pub destination: Arc<[Region]>,
    /// 8 MiB and then 128 KiB in runs of 32 KiB; 1 MiB and then 4 KiB in runs of 64 bytes.
    pub long_and_short: [Workload; 2],
    pub runtime: Runtime,
}

/// A link's two ends without their pipelines, and the set-ups that they were made from.
pub(super) struct Ends {
    pub from: LinkSetup,
    pub to: LinkSetup,
    pub outlet: Box<dyn Outlet>,
    pub inlet: Box<dyn Inlet>,
}

impl Rig {
    pub fn new(transport: Arc<dyn Transport>, allocator: Allocator) -> Self {
        // The checks write pages in the midst of a stalled copy, which they must not wait for.
        let region = |_| allocator.allocate(OFFSET, MAX_REGION_BYTES).expect("memory for a cache").ready();
        let [source, destination] = [(); 2].map(|()| (0..MAX_REGIONS).map(region).collect());
        let device = allocator.device();
        let engine = CopyEngine::new(device, EngineOptions::default()).expect("a copy engine").into();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build();
        let long_and_short = [Workload::long_runs(&[2048, 32]), Workload::short_runs(&[1024, 4])];
        Self {
            transport,
            device,
            engine,
            source,
            destination,
            long_and_short,
            runtime: runtime.expect("a runtime"),
        }
    }

    pub fn ends(&self, ring: RingShape, allow_direct: bool) -> Ends {
        let [from, to] = [&self.source, &self.destination].map(|pools| {
            let mut setup = LinkSetup::new(pools.clone(), self.device, ring);
            setup.allow_direct = allow_direct;
            setup
        });
        let (here, there) = Relay::pair();
        let ends =
            async { tokio::try_join!(self.transport.outlet(&from, here), self.transport.inlet(&to, there)) };
        let (outlet, inlet) = self.wait("a link", ends).expect("making a link");
        Ends { from, to, outlet, inlet }
    }

    pub fn connect(&self, ring: RingShape, allow_direct: bool) -> Link<'_> {
        Link::new(self, ring, allow_direct)
    }

    /// The link that the transport prefers and, if that one can write directly, another that is forced to stage.
    pub fn links(&self, ring: RingShape) -> Vec<Link<'_>> {
        let preferred = self.connect(ring, true);
        if preferred.facts.direct.is_some() {
            vec![preferred, self.connect(ring, false)]
        } else {
            vec![preferred]
        }
    }

    pub fn wait<T>(&self, what: &str, future: impl Future<Output = T>) -> T {
        self.within(TIMEOUT, future).unwrap_or_else(|| panic!("waited {TIMEOUT:?} for {what}"))
    }

    pub fn within<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
        self.runtime.block_on(async { tokio::time::timeout(limit, future).await.ok() })
    }

    /// Prefills the sender, and blanks the receiver.
    pub fn load(&self, workload: &Workload) {
        oracle::write(&workload.prefilled, &self.source);
        self.blank();
    }

    pub fn blank(&self) {
        for region in self.destination.iter() {
            region.fill(MARKER).expect("filling a region");
        }
    }

    /// Stands in for the next owner of the sender's pages.
    pub fn reuse_source(&self) {
        for region in self.source.iter() {
            region.fill(STALE).expect("filling a region");
        }
    }

    /// Checks that the receiver has these of the workload's requests, and no other byte.
    pub fn check(&self, workload: &Workload, arrived: impl IntoIterator<Item = usize>) {
        let rank = workload.case.generation.rank(ONLY_RANK);
        let request = |index: usize| workload.case.transfers[index].generation[&ONLY_RANK].clone();
        let requests: Vec<_> = arrived.into_iter().map(request).collect();
        oracle::check_regions(rank, &requests, &parts(&self.destination, rank.region_bytes())).unwrap();
    }

    /// Whether each byte of the receiver is either blank or what the workload's first request puts there.
    pub fn has_part_of(&self, workload: &Workload) -> bool {
        let rank = workload.case.generation.rank(ONLY_RANK);
        let mut whole = oracle::blank(rank, MARKER);
        oracle::fill(rank, &workload.case.transfers[0].generation[&ONLY_RANK], &Area::ALL, &mut whole);
        let images = oracle::read(&parts(&self.destination, rank.region_bytes()));
        let mut pairs = images.iter().zip(&whole).flat_map(|(image, whole)| image.iter().zip(whole));
        pairs.all(|(found, right)| found == right || *found == MARKER)
    }
}

/// The start of each pool, with a little to spare so that an overrun shows.
pub(super) fn parts(pools: &[Region], sizes: &[u64]) -> Vec<Region> {
    let part = |(pool, size): (&Region, &u64)| pool.slice(0..pool.len().min(size + 64)).expect("a part");
    pools.iter().zip(sizes).map(part).collect()
}

/// Requests between two single ranks, each in one move.
pub(super) struct Workload {
    case: Case,
    prefilled: Vec<Vec<u8>>,
    pub moves: Vec<Move>,
}

impl Workload {
    /// 4 KiB to a token.
    pub fn long_runs(prompts: &[u32]) -> Self {
        let layout = Layout { regions: 4, ..Layout::hnd(32) };
        Self::new(Model::attention(4, 1, 256, DType::Bf16), [layout.clone(), layout], prompts)
    }

    /// 1 KiB to a token. Neither side's order is the packed one.
    pub fn short_runs(prompts: &[u32]) -> Self {
        let padded = Layout { padding: [0, 0, 0, 0, 16], ..Layout::nhd(16) };
        Self::new(Model::attention(2, 4, 32, DType::Bf16), [Layout::hnd(16), padded], prompts)
    }

    /// `bytes` to a token, and one token to a block.
    pub fn rows(bytes: u32, prompts: &[u32]) -> Self {
        let model = Model::new(1, [Buffer::new(0, Role::LATENT, DType::Byte, bytes)]);
        Self::new(model, [Layout::hnd(1), Layout::hnd(1)], prompts)
    }

    fn new(model: disagg_core::Result<Model>, layouts: [Layout; 2], prompts: &[u32]) -> Self {
        let model = model.expect("a valid model");
        let [from, to] = layouts.map(|layout| Blueprint::new(&model, "tp1", layout));
        let case = Case::new(from, to, &Vec::from_iter(prompts.iter().copied().map(Wanted::all)));
        Self { prefilled: case.prefilled(ONLY_RANK), moves: case.moves(), case }
    }
}
