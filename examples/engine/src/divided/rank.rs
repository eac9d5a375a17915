//! A rank's life: it builds its cache, joins its group, starts its transceiver, serves and shuts down.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use disagg_transceiver::{
    Census, DType, KvCacheManager, KvCacheTransceiver, Layout, Request, Settings, TcpGroup, Topology,
    Transceiver, load_model,
};

use super::messages::{Deployment, RankReport, Setup, Side};
use super::pooling::Pooling;
use super::process::RouterPipe;
use super::{context, generation};
use crate::{Checkpoint, Llama};

/// How long the ranks of an instance wait for one another.
pub(super) const GROUP_TIMEOUT: Duration = Duration::from_secs(120);

/// What a rank of either side has.
pub(super) struct Worker {
    pub deployment: Deployment,
    pub router: RouterPipe,
    pub cache: KvCacheManager,
    /// The blocking calls. The awaitable sessions begin at its `transceiver()`.
    pub blocking: KvCacheTransceiver,
}

/// Runs this process as one rank, for the [`Router`](super::Router) that started it.
pub fn serve() -> Result<()> {
    let router = RouterPipe::open();
    let setup: Setup = router.receive()?;
    let name = format!("{:?} rank {} failed", setup.side, setup.rank).to_lowercase();
    run(router, setup).context(name)
}

fn run(router: RouterPipe, Setup { deployment, side, topology, rank, leader }: Setup) -> Result<()> {
    let topology: Topology = topology.parse()?;
    let checkpoint = Checkpoint::locate(&deployment.model)?;
    let model = load_model(&checkpoint.config, DType::Fp32)?;

    // The sides differ in memory order, and in block sizes that do not divide. The transceiver converts.
    let (layout, block_tokens) = match side {
        Side::Context => (Layout::V2, 32),
        Side::Generation => (Layout::V2Nhd, 12),
    };
    let cache = KvCacheManager::builder(&model)
        .rank(topology.rank(rank))
        .layout(layout)
        .block_tokens(block_tokens)
        .capacity_tokens(deployment.capacity_tokens)
        .build()?;
    // Scatters a request's pages, as they would be in a server that has been up for a while.
    cache.shuffle_free_pages(rank.into());

    let mut group = match leader {
        Some(address) => TcpGroup::join(address, rank, topology.size(), &Settings::default())?,
        None => {
            let listener = TcpGroup::listen("127.0.0.1:0")?;
            router.send(&listener.address())?;
            listener.accept(topology.size(), &Settings::default())?
        }
    };
    let pooling = match side {
        Side::Generation if topology.size() > 1 => Some(Pooling::new(&mut group, &topology, &model)?),
        _ => None,
    };

    let settings = Settings::default().transports(vec![deployment.transport.clone()]);
    let transceiver = Transceiver::builder(&cache).group(group).settings(settings).start_blocking()?;
    let mut worker = Worker { deployment, router, cache, blocking: KvCacheTransceiver::new(transceiver) };

    let load = || Llama::load(&checkpoint);
    match side {
        Side::Context => context::serve(&mut worker, &load()?)?,
        // Only rank 0 decodes, so only it needs weights.
        Side::Generation => {
            let llama = if rank == 0 { Some(load()?) } else { None };
            generation::serve(&mut worker, llama, pooling)?;
        }
    }

    let left = worker.blocking.shutdown();
    ensure!(left == Census::default(), "requests were still open at shutdown: {left:?}");
    Ok(())
}

/// Returns the request's error, if it has one.
pub(super) fn check_not_failed(request: &Request) -> Result<()> {
    match request.error() {
        Some(error) => Err(error.into()),
        None => Ok(()),
    }
}

impl Worker {
    /// Tells the router that this rank is ready, and how a generation side would reach its instance.
    pub fn announce(&self) -> Result<()> {
        self.router.send(&self.blocking.get_disaggregated_params())
    }

    /// Adds the state of the links and the cache to `report`, and sends it to the router.
    pub fn report(&self, mut report: RankReport) -> Result<()> {
        let links = self.blocking.transceiver().peers().into_iter().filter_map(|peer| peer.link);
        report.transports = links.map(|link| link.transport).collect();
        report.pages_in_use = self.cache.total_pages() - self.cache.free_pages();
        self.router.send(&report)
    }
}
