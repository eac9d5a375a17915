//! One rank's process. It uses the library as an engine would.

use std::ops::Range;
use std::process::ExitCode;

use clap::Args;
use disagg_transceiver::{
    Aux, Device, ErrorKind, Grant, KvCacheManager, KvCacheTransceiver, KvSlice, Pages, Path, Region, Request,
    RequestParams, Result, RxSession, TcpGroup, Transceiver, wait,
};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use super::clock::{now, wait_until};
use super::content::{self, MARKER};
use super::growth::Growth;
use super::job::{Drill, Job, Timing, Wave, WaveKind, Workflow};
use super::limit;
use super::model::BusyModel;
use super::prefill::Prefill;
use super::seat::Seat;
use super::site::{Endpoint, Site};
use super::world::{Team, World};
use crate::{failed, output};

#[derive(Args)]
pub struct RankArguments {
    parent: i32,
}

/// What a rank reads from its supervisor, on its input.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub job: Job,
    pub seat: Seat,
    pub site: Site,
    pub world: Endpoint,
}

pub fn run_rank(arguments: &RankArguments) -> ExitCode {
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    // The parent may have died before that.
    if Pid::as_raw(rustix::process::getppid()) != arguments.parent {
        return ExitCode::FAILURE;
    }
    let orders = serde_json::from_reader(std::io::stdin().lock()).map_err(failed);
    // The error is out before the rank is dropped, which can take longer than the others take to fail.
    let say = |error| _ = output::print_json(&error);
    let result = orders.and_then(Rank::start).map_err(say).and_then(|mut rank| {
        rank.run().map_err(say)?;
        rank.finish().map_err(say)
    });
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub struct Rank {
    pub job: Job,
    pub world: World,
    pub seat: Seat,
    pub is_context: bool,
    pub cache: KvCacheManager,
    scratch: Region,
    model: Option<BusyModel>,
    growth: Growth,
    pub face: KvCacheTransceiver,
    pub params: RequestParams,
}

impl Rank {
    fn start(Orders { job, seat, site, world }: Orders) -> Result<Self> {
        let settings = job.links.settings()?;
        let group = TcpGroup::join(world, seat.rank + 1, job.ranks() + 1, &settings)?;
        let mut world = World::new(group, site, settings.clone())?;
        let (side, is_context, rank) = match seat.rank.checked_sub(job.shape.context.topology.size()) {
            None => (&job.shape.context, true, seat.rank),
            Some(rank) => (&job.shape.generation, false, rank),
        };
        let group = world.split(if is_context { Team::Context } else { Team::Generation })?;
        let cache = job.shape.cache(side, rank, job.pool_prompts()).device(seat.device()).build()?;
        content::wipe(&cache)?;
        content::reserve(&cache);
        let transceiver = Transceiver::builder(&cache).group(group).settings(settings).start_blocking()?;

        let mut params = world.share(is_context.then(|| transceiver.params()))?;
        match job.workflow {
            Workflow::GenerationFirst => params = params.generation_first(),
            _ => params.ctx_dp_rank = Some(0),
        }
        let scratch = Region::allocate(seat.device(), 1 << 20)?.ready();
        let model = match seat.device() {
            Device::Cuda(ordinal) if job.is_busy && is_context => Some(BusyModel::new(ordinal)?),
            _ => None,
        };
        Ok(Self {
            scratch,
            model,
            growth: Growth::from_now(),
            job,
            world,
            seat,
            is_context,
            cache,
            face: KvCacheTransceiver::new(transceiver),
            params,
        })
    }

    fn run(&mut self) -> Result<()> {
        if !self.is_context && self.cache.description().holding().dp_rank() == 0 {
            wait(self.face.transceiver().connect(&self.params))?;
        }
        self.world.gather(&())?;
        self.growth = Growth::from_now();
        let prefill = self
            .job
            .streaming
            .filter(|_| self.is_context)
            .map(|streaming| Prefill::new(streaming, &self.cache))
            .transpose()?;
        self.job.waves().try_for_each(|wave| self.wave(&wave, prefill.as_ref()))?;
        match self.job.drill {
            Some((Drill::Cancel, pair)) => self.cancel(pair),
            Some((Drill::Kill, pair)) => self.kill(pair),
            None => Ok(()),
        }
    }

    /// Shuts down, and measures the limit with the pools gone.
    fn finish(mut self) -> Result<()> {
        self.face.shutdown();
        let Self { job, mut world, seat, cache, .. } = self;
        if let held @ 1.. = cache.total_pages() - cache.free_pages() {
            return Err(failed(format!("{held} pages were never released")));
        }
        drop((cache, self.face));
        if job.requests > 0 {
            let part = job.first_ranks().part(seat.rank);
            limit::measure(&mut world, &job, part, seat.device(), None).map_err(|error| {
                // The link has just carried requests, so a sweep must not excuse it as unavailable.
                let error = error.context("measuring the limit");
                if error.kind() == ErrorKind::Unavailable { failed(error) } else { error }
            })?;
        }
        Ok(())
    }

    pub fn wave(&mut self, wave: &Wave, prefill: Option<&Prefill>) -> Result<()> {
        let requests = self.allocate(wave.requests.clone())?;
        let (timing, growth) = self.growth.during(|| match self.is_context {
            true => self.send(&requests, prefill.filter(|_| wave.kind == WaveKind::Streamed)),
            false => self.receive(&requests),
        });
        let mut timing = Timing { growth, ..timing? };
        let shared = |moment| self.world.clock.to_shared(moment);
        timing.requests.iter_mut().for_each(|span| *span = shared(span.start)..shared(span.end));
        timing.prefill_end = timing.prefill_end.map(shared);
        if wave.kind == WaveKind::WarmUp {
            let mut peers = self.face.transceiver().peers();
            peers.sort_by_key(|peer| Some(&peer.endpoint) != self.params.ctx_info_endpoint.as_ref());
            timing.links = peers.into_iter().filter_map(|peer| peer.link).collect();
        }
        // Nobody checks, which takes cores, until everybody's clock has stopped.
        self.world.gather(&timing)?;
        let wrong = if self.is_context {
            None
        } else {
            content::check_and_wipe(&self.cache, &requests, self.job.shape.cached_tokens)?
        };
        self.world.collect(wrong).map(drop)
    }

    /// Under attention DP every request goes to group 0.
    pub fn allocate(&self, requests: Range<u64>) -> Result<Vec<(u64, Pages)>> {
        self.cache.shuffle_free_pages(requests.start << 16 | u64::from(self.seat.rank + 1));
        let ours = requests.filter(|_| self.cache.description().holding().dp_rank() == 0);
        ours.map(|id| Ok((id, self.cache.allocate(self.job.shape.tokens)?))).collect()
    }

    fn send(&mut self, requests: &[(u64, Pages)], prefill: Option<&Prefill>) -> Result<Timing> {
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

    fn offer(&mut self, requests: &[(u64, Pages)], prefill: Option<&Prefill>) -> Result<Timing> {
        let open = |(id, pages): &(u64, Pages)| {
            self.face.transceiver().send(&self.params.clone().with_id(*id), pages)
        };
        let sessions = requests.iter().map(open).collect::<Result<Vec<_>>>()?;
        let waits_for_grants = prefill.is_some() || self.job.workflow == Workflow::GenerationFirst;
        let mut timing = Timing::default();
        if waits_for_grants {
            self.world.agree_on_start()?;
        }
        for session in &sessions {
            if waits_for_grants {
                wait(session.ready())?;
            }
            let aux = aux_of(session.id().0);
            match prefill {
                Some(prefill) => timing.prefill_end = Some(prefill.run(session, aux)?),
                None => session.send(KvSlice::all().ready()).map(|()| _ = session.finish(aux))?,
            }
        }
        if !waits_for_grants {
            self.world.agree_on_start()?;
        }
        sessions
            .iter()
            .try_for_each(|session| wait(session.outcome()).and_then(|()| session.wait_released()))?;
        Ok(timing)
    }

    fn receive(&mut self, requests: &[(u64, Pages)]) -> Result<Timing> {
        let call = |(id, pages): &(u64, Pages)| {
            (
                *id,
                self.params.clone().with_id(*id),
                Grant::new(pages.clone()).cached_tokens(self.job.shape.cached_tokens).ready(),
            )
        };
        let calls: Vec<_> = requests.iter().map(call).collect();
        let mut timing = Timing::default();
        let mut sessions = Vec::<RxSession>::new();
        let mut paths = Vec::new();
        wait_until(self.world.agree_on_start()?);
        for (id, params, grant) in calls {
            let start = now();
            if self.job.workflow == Workflow::Sync {
                let request = Request::generation(params)?;
                self.face.request_and_receive_sync(&request, grant)?;
                check_aux(id, &request.aux())?;
                paths.extend(request.path());
            } else {
                sessions.push(self.face.transceiver().receive(&params, grant)?);
            }
            timing.requests.push(start..now());
        }
        let arrivals = match &sessions[..] {
            [only] => vec![(0, only.wait(), now())],
            _ => {
                let arrivals = sessions
                    .iter()
                    .enumerate()
                    .map(async |(index, session)| (index, session.received().await, now()));
                wait(arrivals.collect::<FuturesUnordered<_>>().collect().map(Ok))?
            }
        };
        for (index, received, end) in arrivals {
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
