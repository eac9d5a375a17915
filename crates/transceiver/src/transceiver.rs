//! One rank's transceiver: where sessions begin.

use std::sync::Arc;

use disagg_core::cache::Pages;
use disagg_core::request::{Grant, RequestParams};
use disagg_core::session::{LinkFacts, Pairing, Path};
use disagg_core::topology::RankId;
use disagg_core::{Census, Result, error};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::{KvCache, RankGroup, RxSession, Session, Settings, TransceiverBuilder, TxSession};

/// Sends and receives requests for one rank, both at once if need be.
///
/// It owns its threads, so transfers go on whether or not the engine calls in. Every call returns at once,
/// but for [`shutdown`](Self::shutdown), which dropping it also does.
pub struct Transceiver {
    pub(crate) driver: Arc<Driver>,
    pub(crate) group: Mutex<Box<dyn RankGroup>>,
    runtimes: Mutex<Option<[Runtime; 2]>>,
}

/// A connected peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its side, rank and address.
    pub name: String,
    /// `None` if the two share no data.
    pub link: Option<LinkInfo>,
}

/// What carries a pair's bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The transport that was chosen.
    pub transport: String,
    /// The lanes or the provider that its library really uses; empty if it has none.
    pub lanes: String,
    /// Its fastest path.
    pub path: Path,
    /// Why it is slower than it should be.
    pub fallback: Option<String>,
}

impl Transceiver {
    /// Starts describing a transceiver for a [`KvCache`] or a [`KvCacheManager`](crate::KvCacheManager).
    pub fn builder(cache: &impl AsRef<KvCache>) -> TransceiverBuilder {
        TransceiverBuilder::new(cache.as_ref().clone())
    }

    pub(crate) fn new(driver: Arc<Driver>, group: Box<dyn RankGroup>, runtimes: [Runtime; 2]) -> Self {
        Self { driver, group: Mutex::new(group), runtimes: Mutex::new(Some(runtimes)) }
    }

    /// Parameters that name this instance as the context side, and no request yet. They are the same on all
    /// its ranks; under attention DP they leave the group open.
    pub fn params(&self) -> RequestParams {
        let (roster, mut params) = (&self.driver.greeting.roster, RequestParams::default());
        let groups = roster.dp_ranks();
        params.ctx_info_endpoint = roster.member(RankId(0)).map(|member| member.endpoint.clone());
        params.ctx_dp_rank = groups.first().copied().filter(|_| groups.len() == 1);
        params
    }

    /// Opens a request on the context side, for a prompt as long as `pages` are for. Nothing moves until a
    /// slice is [sent](TxSession::send) and the generation side has granted pages.
    ///
    /// # Errors
    /// If the request is open already, which leaves that session unharmed; if it has no id, or pages that do
    /// not exist; or if no aux slot is free.
    pub fn send(&self, params: &RequestParams, pages: &Pages) -> Result<TxSession> {
        let mut answer = params.clone();
        answer.ctx_request_id = Some(params.id()?);
        answer.ctx_info_endpoint = self.params().ctx_info_endpoint;
        answer.ctx_dp_rank = Some(self.driver.greeting.cache.holding().dp_rank());
        Session::open(&self.driver, answer, |node| node.open_send(params, pages.clone())).map(TxSession)
    }

    /// Claims a request and grants it pages in one step.
    ///
    /// # Errors
    /// As for [`claim`](Self::claim) and [`RxSession::grant`]. The pages were not offered to anyone then.
    pub fn receive(&self, params: &RequestParams, grant: impl Into<Grant>) -> Result<RxSession> {
        self.open_receive(params, Some(grant.into()))
    }

    /// Claims a request without pages, which keeps its lease alive for as long as it queues here.
    ///
    /// # Errors
    /// If the request is being received already, which leaves that session unharmed; if `params` lack an id or
    /// an endpoint; or if no aux slot is free. An unreachable or mismatched peer fails the session instead.
    pub fn claim(&self, params: &RequestParams) -> Result<RxSession> {
        self.open_receive(params, None)
    }

    /// Tells the context side that this instance will not receive a request, so that it frees the pages now.
    ///
    /// # Errors
    /// As for [`claim`](Self::claim).
    pub fn decline(&self, params: &RequestParams) -> Result<()> {
        self.claim(params)
            .map(|session| session.abort(&error!(Cancelled, "request {} was declined", session.id())))
    }

    /// What this rank has open.
    pub fn census(&self) -> Census {
        self.driver.step(|node| node.census())
    }

    /// The ranks that this one is connected to.
    pub fn peers(&self) -> Vec<PeerInfo> {
        let describe = |pairing: &Arc<Pairing>| {
            let link = pairing.link.as_ref().ok().filter(|_| pairing.needs_link());
            PeerInfo {
                name: pairing.name.clone(),
                link: link.cloned().map(|LinkFacts { transport, direct, staged, lanes, fallback }| {
                    LinkInfo { transport, lanes, path: direct.unwrap_or(staged), fallback }
                }),
            }
        };
        self.driver.step(|node| node.pairings().map(describe).collect())
    }

    /// How many of the links that this rank has ever made were fallbacks.
    pub fn fallbacks(&self) -> u64 {
        self.driver.fallbacks.count()
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.driver.settings
    }

    /// Fails what is open, waits up to the shutdown timeout for peers to let go of pages, and stops.
    ///
    /// Returns what was left. Pages still in quarantine are leaked, with their memory, rather than reused.
    /// Calling it again does no harm.
    pub fn shutdown(&self) -> Census {
        let mut runtimes = self.runtimes.lock();
        let census = if runtimes.is_some() { self.driver.shut_down() } else { self.census() };
        *runtimes = None;
        census
    }

    fn open_receive(&self, params: &RequestParams, grant: Option<Grant>) -> Result<RxSession> {
        Session::open(&self.driver, params.clone(), |node| node.open_receive(params, grant)).map(RxSession)
    }
}

impl Drop for Transceiver {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl std::fmt::Debug for Transceiver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transceiver")
            .field("rank", &self.driver.greeting.rank.0)
            .field("census", &self.census())
            .finish()
    }
}

/// A tokio runtime that may be dropped anywhere, also inside the engine's own.
pub(crate) struct Runtime(tokio::runtime::Handle, Option<tokio::runtime::Runtime>);

impl Runtime {
    pub fn new(name: &str, threads: u32) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads as usize)
            .thread_name(name)
            .enable_all()
            .build()?;
        Ok(Self(runtime.handle().clone(), Some(runtime)))
    }

    pub fn handle(&self) -> tokio::runtime::Handle {
        self.0.clone()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}
