//! One rank's process. It uses the library as an engine would.

use std::ops::Range;
use std::time::Duration;

use clap::Args;
use disagg_transceiver::{
    Aux, Device, ErrorKind, Grant, KvCacheManager, KvCacheTransceiver, KvSlice, Path, Received, Region,
    Request, RequestParams, Result, RxSession, TcpGroup, Transceiver, wait,
};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use super::all_ranks::{AllRanks, Team};
use super::clock::{now, wait_until};
use super::content::{self, Allocation, MARKER};
use super::growth::Growth;
use super::job::{FaultTest, Job, PlannedFault, Timing, Wave, WaveKind, Workflow};
use super::limit;
use super::listen_address::{Endpoint, ListenAddress};
use super::model::BusyModel;
use super::prefill::Prefill;
use super::rank_placement::RankPlacement;
use crate::{failed, output};

#[derive(Args)]
pub struct RankArguments {
    parent: i32,
}

/// What a rank reads from its supervisor, on its input.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub job: Job,
    pub placement: RankPlacement,
    pub listen_address: ListenAddress,
    /// Where the group of all ranks meets.
    pub conductor: Endpoint,
}

pub fn run_rank(arguments: &RankArguments) -> u8 {
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    // The parent may have died before that.
    if Pid::as_raw(rustix::process::getppid()) != arguments.parent {
        return 1;
    }
    let orders = serde_json::from_reader(std::io::stdin().lock()).map_err(failed);
    let fail = |error| {
        let _ = output::print_json(&error);
        1
    };
    let mut rank = match orders.and_then(Rank::start) {
        Ok(rank) => rank,
        Err(error) => return fail(error),
    };
    // Print the error before the rank is dropped, which can take longer than the other ranks take to fail.
    if let Err(error) = rank.run() {
        return fail(error);
    }
    match rank.finish() {
        Ok(()) => 0,
        Err(error) => fail(error),
    }
}

/// The end of one receiving session.
struct Arrival {
    /// Which of the wave's sessions it is.
    index: usize,
    received: Result<Received>,
    end: Duration,
}

pub struct Rank {
    pub job: Job,
    pub all_ranks: AllRanks,
    pub placement: RankPlacement,
    pub is_context: bool,
    pub cache: KvCacheManager,
    scratch: Region,
    model: Option<BusyModel>,
    growth: Growth,
    pub blocking: KvCacheTransceiver,
    pub params: RequestParams,
}

impl Rank {
    fn start(Orders { job, placement, listen_address, conductor }: Orders) -> Result<Self> {
        let settings = job.links.settings()?;
        let group = TcpGroup::join(conductor, placement.rank + 1, job.ranks() + 1, &settings)?;
        let mut all_ranks = AllRanks::new(group, listen_address, settings.clone())?;
        let context_ranks = job.shape.context.topology.size();
        let is_context = placement.rank < context_ranks;
        let side = if is_context { &job.shape.context } else { &job.shape.generation };
        let rank = if is_context { placement.rank } else { placement.rank - context_ranks };
        let group = all_ranks.split(if is_context { Team::Context } else { Team::Generation })?;
        let cache = job.shape.cache(side, rank, job.pool_prompts()).device(placement.device()).build()?;
        content::wipe(&cache)?;
        content::reserve(&cache);
        let transceiver = Transceiver::builder(&cache).group(group).settings(settings).start_blocking()?;

        let mut params = all_ranks.share(is_context.then(|| transceiver.params()))?;
        match job.workflow {
            Workflow::GenerationFirst => params = params.generation_first(),
            _ => params.ctx_dp_rank = Some(0),
        }
        let scratch = Region::allocate(placement.device(), 1 << 20)?.ready();
        let model = match placement.device() {
            Device::Cuda(ordinal) if job.is_busy && is_context => Some(BusyModel::new(ordinal)?),
            _ => None,
        };
        Ok(Self {
            scratch,
            model,
            growth: Growth::from_now(),
            job,
            all_ranks,
            placement,
            is_context,
            cache,
            blocking: KvCacheTransceiver::new(transceiver),
            params,
        })
    }

    fn run(&mut self) -> Result<()> {
        if !self.is_context && self.cache.description().holding().dp_rank() == 0 {
            wait(self.blocking.transceiver().connect(&self.params))?;
        }
        self.all_ranks.gather(&())?;
        self.growth = Growth::from_now();
        let prefill = match self.job.streaming {
            Some(streaming) if self.is_context => Some(Prefill::new(streaming, &self.cache)?),
            _ => None,
        };
        for wave in self.job.waves() {
            self.wave(&wave, prefill.as_ref())?;
        }
        match self.job.fault_test {
            Some(PlannedFault { test: FaultTest::Cancel, pair }) => self.cancel(pair),
            Some(PlannedFault { test: FaultTest::Kill, pair }) => self.kill(pair),
            None => Ok(()),
        }
    }

    /// Shuts down, and measures the limit with the pools gone.
    fn finish(mut self) -> Result<()> {
        self.blocking.shutdown();
        let Self { job, mut all_ranks, placement, cache, .. } = self;
        let held = cache.total_pages() - cache.free_pages();
        if held > 0 {
            return Err(failed(format!("{held} pages were never released")));
        }
        drop((cache, self.blocking));
        if job.requests > 0 {
            let part = job.first_ranks().part(placement.rank);
            limit::measure(&mut all_ranks, &job, part, placement.device(), None).map_err(|error| {
                // The link has just carried requests, so a sweep must not excuse it as unavailable.
                let error = error.context("measuring the limit");
                if error.kind() == ErrorKind::Unavailable { failed(error) } else { error }
            })?;
        }
        Ok(())
    }

    pub fn wave(&mut self, wave: &Wave, prefill: Option<&Prefill>) -> Result<()> {
        let requests = self.allocate(wave.requests.clone())?;
        let prefill = if wave.kind == WaveKind::Streamed { prefill } else { None };
        let sent_before = self.blocking.transceiver().snapshot().wire_bytes;
        let (timing, growth) = self
            .growth
            .during(|| if self.is_context { self.send(&requests, prefill) } else { self.receive(&requests) });
        let wire_bytes = self.blocking.transceiver().snapshot().wire_bytes - sent_before;
        let mut timing = Timing { growth, wire_bytes, ..timing? };
        let shared = |moment| self.all_ranks.clock.to_shared(moment);
        for span in &mut timing.requests {
            *span = shared(span.start)..shared(span.end);
        }
        timing.prefill_end = timing.prefill_end.map(shared);
        if wave.kind == WaveKind::WarmUp {
            let mut peers = self.blocking.transceiver().peers();
            peers.sort_by_key(|peer| Some(&peer.endpoint) != self.params.ctx_info_endpoint.as_ref());
            timing.links = peers.into_iter().filter_map(|peer| peer.link).collect();
        }
        // Checking takes cores, so it waits until every rank has finished its timing.
        self.all_ranks.gather(&timing)?;
        let wrong = if self.is_context {
            None
        } else {
            content::check_and_wipe(&self.cache, &requests, self.job.shape.cached_tokens)?
        };
        self.all_ranks.collect(wrong)?;
        Ok(())
    }

    /// Under attention DP every request goes to group 0.
    pub fn allocate(&self, requests: Range<u64>) -> Result<Vec<Allocation>> {
        self.cache.shuffle_free_pages(requests.start << 16 | u64::from(self.placement.rank + 1));
        if self.cache.description().holding().dp_rank() != 0 {
            return Ok(Vec::new());
        }
        requests
            .map(|id| {
                Ok(Allocation {
                    id,
                    content: self.job.content,
                    pages: self.cache.allocate(self.job.shape.tokens)?,
                })
            })
            .collect()
    }

    fn send(&mut self, requests: &[Allocation], prefill: Option<&Prefill>) -> Result<Timing> {
        content::fill(&self.cache, requests)?;
        // A context rank's last act is a kernel, as after a real prefill. Otherwise the clock would include the
        // GPU's switch away from the process that checked the last request, which ranks with GPUs of their own
        // never pay.
        self.scratch.fill(MARKER)?;
        let Some(model) = self.model.take() else { return self.offer(requests, prefill) };
        let timing = model.beside(|| self.offer(requests, prefill));
        self.model = Some(model);
        timing
    }

    fn offer(&mut self, requests: &[Allocation], prefill: Option<&Prefill>) -> Result<Timing> {
        let open = |Allocation { id, pages, .. }: &Allocation| {
            self.blocking.transceiver().send(&self.params.clone().with_id(*id), pages)
        };
        let sessions = requests.iter().map(open).collect::<Result<Vec<_>>>()?;
        let waits_for_grants = prefill.is_some() || self.job.workflow == Workflow::GenerationFirst;
        let mut timing = Timing::default();
        if waits_for_grants {
            self.all_ranks.agree_on_start()?;
        }
        for session in &sessions {
            if waits_for_grants {
                wait(session.ready())?;
            }
            let aux = aux_of(session.id().0);
            match prefill {
                Some(prefill) => timing.prefill_end = Some(prefill.run(session, aux)?),
                None => {
                    session.send(KvSlice::all().ready())?;
                    session.finish(aux);
                }
            }
        }
        if !waits_for_grants {
            self.all_ranks.agree_on_start()?;
        }
        for session in &sessions {
            wait(session.outcome())?;
            session.wait_released()?;
        }
        Ok(timing)
    }

    fn receive(&mut self, requests: &[Allocation]) -> Result<Timing> {
        // The arguments are made before the clock starts.
        let mut calls = Vec::new();
        for Allocation { id, pages, .. } in requests {
            let params = self.params.clone().with_id(*id);
            let grant = Grant::new(pages.clone()).cached_tokens(self.job.shape.cached_tokens).ready();
            calls.push((params, grant));
        }
        let mut timing = Timing::default();
        let mut sessions = Vec::<RxSession>::new();
        let mut paths = Vec::new();
        wait_until(self.all_ranks.agree_on_start()?);
        for (&Allocation { id, .. }, (params, grant)) in requests.iter().zip(calls) {
            let start = now();
            if self.job.workflow == Workflow::Sync {
                let request = Request::generation(params)?;
                self.blocking.request_and_receive_sync(&request, grant)?;
                check_aux(id, &request.aux())?;
                paths.extend(request.path());
            } else {
                sessions.push(self.blocking.transceiver().receive(&params, grant)?);
            }
            timing.requests.push(start..now());
        }
        let arrivals = match &sessions[..] {
            [only] => vec![Arrival { index: 0, received: only.wait(), end: now() }],
            _ => {
                let arrivals = sessions.iter().enumerate().map(async |(index, session)| Arrival {
                    index,
                    received: session.received().await,
                    end: now(),
                });
                wait(arrivals.collect::<FuturesUnordered<_>>().collect().map(Ok))?
            }
        };
        for Arrival { index, received, end } in arrivals {
            check_aux(sessions[index].id().0, &received?.aux)?;
            timing.requests[index].end = end;
        }
        timing.path =
            sessions.iter().filter_map(|session| session.status().path).chain(paths).reduce(Path::and);
        Ok(timing)
    }
}

fn aux_of(request: u64) -> Aux {
    Aux::first_token(request as u32).with_draft_tokens([1, 2, 3])
}

fn check_aux(request: u64, aux: &Aux) -> Result<()> {
    if *aux == aux_of(request) {
        Ok(())
    } else {
        Err(failed(format!("request {request} came with the wrong aux")))
    }
}
