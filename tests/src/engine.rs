//! One rank of a make-believe server. The test kit's oracle fills its pages in place of a prefill, and checks them.

use std::sync::Arc;

use disagg_core::planner::Area;
use disagg_testkit::oracle::{self, MARKER};
use disagg_testkit::sim_transport::SimTransport;
use disagg_transceiver::transport::Transport;
use disagg_transceiver::{
    Census, KvCache, KvCacheManager, KvCacheTransceiver, KvSlice, RankGroup, RequestParams, Result,
    Transceiver, TxSession,
};

use crate::{ChannelGroup, Spec, aux, concurrently, eventually, within};

/// A cache and its transceiver.
pub struct Engine {
    /// The blocking calls.
    pub face: KvCacheTransceiver,
    /// Deals out the pages.
    pub manager: KvCacheManager,
    /// Holds the bytes. It starts as [`MARKER`].
    pub cache: KvCache,
}

/// All ranks of an instance, for a test that calls them itself. They agree over a [`ChannelGroup`].
pub fn engines(spec: &Spec, sim: Option<&SimTransport>) -> Vec<Engine> {
    let start = |group| Engine::start(spec, group, sim).expect("a rank starts");
    concurrently(ChannelGroup::mesh(spec.ranks as usize), start)
}

impl Engine {
    /// An instance of one rank.
    pub fn alone(spec: &Spec, sim: Option<&SimTransport>) -> Self {
        engines(spec, sim).remove(0)
    }

    /// An instance of one rank, with a transport of the test's own.
    pub fn with_transport(spec: &Spec, transport: Arc<dyn Transport>) -> Self {
        Self::with_transports(spec, vec![transport])
    }

    /// The same with several.
    pub fn with_transports(spec: &Spec, transports: Vec<Arc<dyn Transport>>) -> Self {
        Self::build(spec, ChannelGroup::mesh(1).remove(0), transports).expect("a rank starts")
    }

    pub(crate) fn start(spec: &Spec, group: impl RankGroup, sim: Option<&SimTransport>) -> Result<Self> {
        Self::build(spec, group, Vec::from_iter(sim.map(|sim| Arc::new(sim.clone()) as _)))
    }

    fn build(spec: &Spec, group: impl RankGroup, transports: Vec<Arc<dyn Transport>>) -> Result<Self> {
        let (manager, cache) = spec.cache(group.rank())?;
        let settings =
            if spec.variables.is_empty() { spec.settings()?.ignore_environment() } else { spec.settings()? };
        let mut builder = Transceiver::builder(&cache).group(group).settings(settings);
        for transport in transports {
            builder = builder.transport(transport);
        }
        let engine = Self { face: KvCacheTransceiver::new(builder.start_blocking()?), manager, cache };
        engine.wipe(MARKER);
        Ok(engine)
    }

    /// The awaitable calls.
    pub fn transceiver(&self) -> &Transceiver {
        self.face.transceiver()
    }

    /// Its attention-DP group.
    pub fn dp_rank(&self) -> u32 {
        self.cache.description().holding().dp_rank()
    }

    /// Pages for a prompt, with nothing in them yet.
    pub fn allocate(&self, id: u64, tokens: u32) -> oracle::Request {
        oracle::Request::new(id, self.manager.allocate(tokens).expect("room for a prompt"))
    }

    /// Computes part of a request.
    pub fn compute(&self, request: &oracle::Request, area: &Area) {
        oracle::fill_regions(self.cache.description(), request, area, self.cache.regions());
    }

    /// Pages with a whole prompt in them.
    pub fn prefill(&self, id: u64, tokens: u32) -> oracle::Request {
        let request = self.allocate(id, tokens);
        self.compute(&request, &Area::ALL);
        request
    }

    /// Prefills a prompt and offers all of it. Only the session holds its pages.
    pub fn offer(&self, id: u64, tokens: u32) -> TxSession {
        let transceiver = self.transceiver();
        let pages = self.prefill(id, tokens).pages;
        let session = transceiver.send(&transceiver.params().with_id(id), &pages).expect("a new request");
        session.send(KvSlice::all()).expect("a valid slice");
        session.finish(aux(id));
        session
    }

    /// Receives a request into a clean cache, and checks its bytes and its aux.
    #[track_caller]
    pub fn fetch(&self, params: &RequestParams, tokens: u32) {
        self.wipe(MARKER);
        let request = self.allocate(params.id().expect("an id").0, tokens);
        let session = self.transceiver().receive(params, request.pages.clone()).expect("a new request");
        assert_eq!(within(session).expect("the request arrives").aux, aux(request.id));
        self.check(&[request]).expect("the right bytes");
    }

    /// Checks that the cache holds these requests, and [`MARKER`] everywhere else.
    pub fn check(&self, requests: &[oracle::Request]) -> Result<(), String> {
        oracle::check_regions(self.cache.description(), requests, self.cache.regions())
    }

    /// Overwrites the whole cache.
    pub fn wipe(&self, byte: u8) {
        for region in self.cache.regions() {
            region.fill(byte).expect("filling a pool");
        }
    }

    /// The pages that are not free.
    pub fn used_pages(&self) -> usize {
        self.manager.total_pages() - self.manager.free_pages()
    }

    /// Waits until no page and no session is left.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        eventually(|| {
            let left = (self.used_pages(), self.transceiver().census());
            if left == (0, Census::default()) { Ok(()) } else { Err(left) }
        });
    }
}
