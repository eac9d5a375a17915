//! One rank's transceiver: where sessions begin.

use std::sync::{Arc, OnceLock};

use disagg_core::cache::Pages;
use disagg_core::planner::Wanted;
use disagg_core::request::{Grant, HistoryOutline, RequestParams};
use disagg_core::session::{AfterDelivery, Direction, HeldSource, Origin, SessionState};
use disagg_core::topology::RankId;
use disagg_core::{Census, Error, Result};
use disagg_memory::process::{self, Threads};
use parking_lot::Mutex;

use crate::driver::Driver;
use crate::settings::address::Hosts;
use crate::{KvCache, RankGroup, RxSession, Session, Settings, TransceiverBuilder, TxSession};

/// Sends and receives requests for one rank, both at once if need be.
///
/// It owns its threads, so transfers go on whether or not the engine calls in. Every call returns at once,
/// but for [`evict`](Self::evict) and [`shutdown`](Self::shutdown), which dropping it also does.
pub struct Transceiver {
    pub(crate) driver: Arc<Driver>,
    pub(crate) group: Mutex<Box<dyn RankGroup>>,
    /// Why a round of the group failed. The ranks are out of step from then on.
    pub(crate) group_failure: OnceLock<Error>,
    origin: Origin,
    hosts: Hosts,
    threads: Mutex<Option<Threads>>,
}

impl Transceiver {
    /// Starts describing a transceiver for a [`KvCache`] or a [`KvCacheManager`](crate::KvCacheManager).
    pub fn builder(cache: &impl AsRef<KvCache>) -> TransceiverBuilder {
        TransceiverBuilder::new(cache.as_ref().clone())
    }

    pub(crate) fn new(
        driver: Arc<Driver>,
        group: Box<dyn RankGroup>,
        hosts: Hosts,
        threads: Threads,
    ) -> Self {
        let origin = Origin::of(&driver.greeting);
        Self {
            driver,
            group_failure: OnceLock::new(),
            origin,
            hosts,
            group: Mutex::new(group),
            threads: Mutex::new(Some(threads)),
        }
    }

    /// Parameters that name this instance as the context side, and no request yet. They are the same on all
    /// its ranks; under attention DP they leave the group open.
    pub fn params(&self) -> RequestParams {
        let roster = &self.driver.greeting.roster;
        let mut params = RequestParams::default();
        let groups = roster.dp_ranks();
        params.ctx_info_endpoint = roster.member(RankId(0)).map(|member| member.endpoint.clone());
        params.ctx_host =
            params.ctx_info_endpoint.as_ref().and_then(|endpoint| self.hosts.of_endpoint(endpoint));
        if groups.len() == 1 {
            params.ctx_dp_rank = groups.first().copied();
        }
        params
    }

    /// Opens a request on the context side, for a prompt as long as `pages` are for. Nothing moves until a
    /// slice is [sent](TxSession::send) and the generation side has granted pages.
    ///
    /// # Errors
    /// If the request has no id, is open already, or has been offered under this attempt before; if the pages do not
    /// exist, are another cache's, or are being received into; if no aux slot is free; or if the rank is draining and
    /// nobody has claimed the request.
    ///
    /// An open request is unharmed by a second offer, unless that is generation-first and a receiver could take one
    /// for the other: they have no [nonce](RequestParams::with_nonce), and the same tag, prompt hash and length.
    pub fn send(&self, params: &RequestParams, pages: &Pages) -> Result<TxSession> {
        self.open_send(params, pages, AfterDelivery::Release)
    }

    /// [`send`](Self::send), for retries with several ranks, or for any number of receivers. A retry needs this rank's pages
    /// even if only another rank failed, so they stay on offer after a success too: until the session is
    /// cancelled or dropped, or for a transfer timeout and a lease. Let go once all ranks have
    /// [delivered](crate::Status::delivered).
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn send_and_keep(&self, params: &RequestParams, pages: &Pages) -> Result<TxSession> {
        self.open_send(params, pages, AfterDelivery::KeepForAll)
    }

    /// [`send`](Self::send), for a cache of which the receiver may take any prefix, as when a decoder hands a
    /// conversation to the next turn's prefill. `pages` hold the cache of exactly these `tokens`.
    ///
    /// The session's parameters say how long the history is. The receiver asks [`reusable_tokens`](Self::reusable_tokens)
    /// how many to take, and names them by [`with_prompt`](RequestParams::with_prompt). Any others are refused.
    ///
    /// # Errors
    /// As for [`send`](Self::send), or if the pages are for another number of tokens.
    pub fn send_history(&self, params: &RequestParams, pages: &Pages, tokens: &[u32]) -> Result<TxSession> {
        let mut source = self.driver.hold_source(params.id()?, pages)?;
        let history = source.offer_prefixes(tokens)?;
        self.open_source(params, source, Some(history), AfterDelivery::Release)
    }

    /// How many of the first tokens of `prompt` can be had from the [history](Self::send_history) that `params` offer.
    ///
    /// It is 0 if they offer none. A recurrent state, or a window that has slid on, gives all of a history or nothing.
    pub fn reusable_tokens(&self, params: &RequestParams, prompt: &[u32]) -> u32 {
        let Some(history) = &params.history else { return 0 };
        let shared = Wanted::all(history.shared_prefix(prompt));
        let mut buffers = self.driver.greeting.cache.model().buffers().iter();
        let is_kept =
            buffers.all(|buffer| buffer.one_sided || shared.is_kept_until(history.tokens(), buffer.life, 1));
        if is_kept { shared.prompt_tokens } else { 0 }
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
    /// an allowed endpoint; if no aux slot is free; or if the rank is draining. An unreachable or mismatched peer
    /// fails the session instead.
    pub fn claim(&self, params: &RequestParams) -> Result<RxSession> {
        self.open_receive(params, None)
    }

    /// Tells the context side that this instance will not receive a request, so that it frees the pages now.
    ///
    /// # Errors
    /// As for [`claim`](Self::claim), except that a draining rank may decline.
    pub fn decline(&self, params: &RequestParams) -> Result<()> {
        let _session = self.open_decline(params)?;
        Ok(())
    }

    /// Connects to the ranks that would send a request with these parameters, so that the first one does not
    /// wait for that. They need no id. The work starts at once, and goes on if the future is dropped.
    ///
    /// # Errors
    /// As a request would have failed: `params` lack an allowed endpoint, no aux slot is free, the rank is draining,
    /// or the instance is unreachable, untrusted or mismatched.
    pub fn connect(&self, params: &RequestParams) -> impl Future<Output = Result<()>> + Send + use<> {
        let opened =
            self.check_endpoint(params).and_then(|()| self.driver.open(None, |node| node.connect(params)));
        async move {
            let (_, status) = opened?;
            status.reached(SessionState::FullyTransferred).await
        }
    }

    /// The caches of the context instance at `endpoint`, one for each rank of its first attention-DP group. It makes no link.
    ///
    /// # Errors
    /// If the instance is unreachable or untrusted.
    #[doc(hidden)]
    pub async fn caches_at(&self, endpoint: &str) -> Result<Vec<Arc<crate::Description>>> {
        let first = self.driver.greeting_at(endpoint).await?;
        let mut caches = vec![first.cache.clone()];
        for (rank, member) in first.roster.group(first.cache.holding().dp_rank()) {
            if rank != first.rank {
                caches.push(self.driver.greeting_at(&member.endpoint).await?.cache);
            }
        }
        Ok(caches)
    }

    /// Closes the connections to the rank that advertises `endpoint`, fails its requests, and takes back the
    /// pages that it was granted. It blocks for up to a second, in case the link can still be fenced.
    ///
    /// After that it goes **without proof**: the caller vouches that the rank's process or host is gone. One that
    /// is merely frozen could later write to pages that have been reused. The rank is not banned.
    ///
    /// Returns whether there was anything to evict.
    pub fn evict(&self, endpoint: &str) -> bool {
        self.driver.evict(endpoint)
    }

    /// Refuses new requests from now on. Those that are open here, or that a generation rank has claimed, go on.
    pub fn drain(&self) {
        self.driver.drain();
    }

    /// Starts to [`drain`](Self::drain), and resolves once no request is left. Pages in quarantine can make that
    /// wait for ever, so give it a deadline and then [`shutdown`](Self::shutdown).
    pub async fn drained(&self) {
        self.drain();
        self.driver.idle().await;
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.driver.settings
    }

    /// Fails what is open, waits up to the shutdown timeout for peers to let go of pages, and stops.
    ///
    /// Returns what was left. Pages still in quarantine are leaked, with their memory, rather than reused.
    /// Calling it again does no harm. Its threads have ended when it returns, unless one is stuck in a library. In
    /// a forked child it does nothing.
    pub fn shutdown(&self) -> Census {
        if self.driver.process.is_inherited() || process::is_exiting() {
            // Its links are the parent's, or their libraries may be gone, so they must never be closed here.
            std::mem::forget(self.driver.clone());
            return self.census();
        }
        let mut threads = self.threads.lock();
        let census = if threads.is_some() { self.driver.shut_down() } else { self.census() };
        *threads = None;
        census
    }

    pub(crate) fn open_send(
        &self,
        params: &RequestParams,
        pages: &Pages,
        after_delivery: AfterDelivery,
    ) -> Result<TxSession> {
        self.open_source(params, self.driver.hold_source(params.id()?, pages)?, None, after_delivery)
    }

    fn open_source(
        &self,
        params: &RequestParams,
        source: HeldSource,
        history: Option<HistoryOutline>,
        after_delivery: AfterDelivery,
    ) -> Result<TxSession> {
        let mut answer = params.clone();
        answer.history = history;
        answer.ctx_request_id = Some(params.id()?);
        let own = self.params();
        answer.ctx_info_endpoint = own.ctx_info_endpoint;
        answer.ctx_host = own.ctx_host;
        answer.ctx_dp_rank = Some(self.driver.greeting.cache.holding().dp_rank());
        answer.nonce = Some(self.origin.nonce(params.id()?, params));
        self.driver.expect_a_copy();
        Session::open(&self.driver, Direction::Send, answer, |node| {
            node.open_send(params, source, after_delivery)
        })
        .map(TxSession)
    }

    fn open_receive(&self, params: &RequestParams, grant: Option<Grant>) -> Result<RxSession> {
        self.check_endpoint(params)?;
        let grant = grant.map(|grant| self.driver.hold_grant(params.id()?, grant)).transpose()?;
        Session::open(&self.driver, Direction::Receive, params.clone(), |node| {
            node.open_receive(params, grant)
        })
        .map(RxSession)
    }

    pub(crate) fn open_decline(&self, params: &RequestParams) -> Result<RxSession> {
        self.check_endpoint(params)?;
        Session::open(&self.driver, Direction::Receive, params.clone(), |node| node.decline(params))
            .map(RxSession)
    }

    pub(crate) fn check_group(&self) -> Result<()> {
        self.driver.process.check()?;
        match self.group_failure.get() {
            Some(error) => Err(error.clone().context("the rank group is broken; restart the instance")),
            None => Ok(()),
        }
    }

    fn check_endpoint(&self, params: &RequestParams) -> Result<()> {
        self.hosts.check(params)?;
        if let Some(endpoint) = &params.ctx_info_endpoint {
            self.settings().allowed_endpoints.check(endpoint)?;
        }
        Ok(())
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
