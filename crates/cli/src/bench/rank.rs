//! One rank's process. It uses the library as an engine would.

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::Args;
use disagg_transceiver::{
    Aux, Grant, KvCacheManager, KvCacheTransceiver, KvSlice, Pages, Path, Region, Request, RequestParams,
    Result, RxSession, TcpGroup, Transceiver, block_on,
};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::process::{Pid, Signal};

use super::content::{self, MARKER};
use super::job::{Job, Timing, Wave, WaveKind, Workflow, World, now, patient, wait_until};
use super::limit::{self, Part};
use super::prefill::Prefill;
use crate::{failed, output};

#[derive(Args)]
pub struct RankArguments {
    world: SocketAddr,
    index: u32,
    size: u32,
    parent: i32,
}

pub fn run_rank(arguments: &RankArguments) -> ExitCode {
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    // The parent may have died before that.
    if Pid::as_raw(rustix::process::getppid()) != arguments.parent {
        return ExitCode::FAILURE;
    }
    let Err(error) = Rank::start(arguments).and_then(Rank::run) else { return ExitCode::SUCCESS };
    let _ = output::print_json(&error);
    ExitCode::FAILURE
}

struct Rank {
    job: Job,
    world: World,
    index: u32,
    is_context: bool,
    cache: KvCacheManager,
    scratch: Region,
    face: KvCacheTransceiver,
    params: RequestParams,
}

impl Rank {
    fn start(arguments: &RankArguments) -> Result<Self> {
        let mut world = World(TcpGroup::join(arguments.world, arguments.index, arguments.size, &patient())?);
        let job: Job = world.share(None)?;
        let (side, is_context, rank) =
            match (arguments.index - 1).checked_sub(job.shape.context.topology.size()) {
                None => (&job.shape.context, true, arguments.index - 1),
                Some(rank) => (&job.shape.generation, false, rank),
            };
        let listener = (rank == 0).then(|| TcpGroup::listen("127.0.0.1:0")).transpose()?;
        let leaders = world.collect(listener.as_ref().map(|listener| listener.address()))?;
        let group = match listener {
            Some(listener) => listener.accept(side.topology.size(), &patient())?,
            None => {
                TcpGroup::join(leaders[usize::from(!is_context)], rank, side.topology.size(), &patient())?
            }
        };
        let cache = job.shape.cache(side, rank, job.pool_prompts()).device(job.device()).build()?;
        cache.regions().iter().try_for_each(|region| region.fill(MARKER))?;
        let transceiver = Transceiver::builder(&cache)
            .group(group)
            .settings(job.links.settings()?)
            .ignore_environment()
            .start_blocking()?;

        let mut params = world.share(is_context.then(|| transceiver.params()))?;
        match job.workflow {
            Workflow::GenerationFirst => params = params.generation_first(),
            _ => params.ctx_dp_rank = Some(0),
        }
        let scratch = Region::allocate(job.device(), 1 << 20)?;
        Ok(Self {
            scratch,
            job,
            world,
            index: arguments.index,
            is_context,
            cache,
            face: KvCacheTransceiver::new(transceiver),
            params,
        })
    }

    fn run(mut self) -> Result<()> {
        let prefill = self
            .job
            .streaming
            .filter(|_| self.is_context)
            .map(|streaming| Prefill::new(streaming, &self.cache))
            .transpose()?;
        for wave in self.job.waves() {
            let requests = self.allocate(&wave)?;
            let mut timing = match self.is_context {
                true => self.send(&requests, prefill.as_ref().filter(|_| wave.kind == WaveKind::Streamed))?,
                false => self.receive(&requests)?,
            };
            if wave.kind == WaveKind::WarmUp {
                timing.links =
                    self.face.transceiver().peers().into_iter().filter_map(|peer| peer.link).collect();
            }
            // Nobody checks, which takes cores, until everybody's clock has stopped.
            self.world.gather(&timing)?;
            let wrong = if self.is_context {
                None
            } else {
                content::check_and_wipe(&self.cache, &requests, self.job.shape.cached_tokens)?
            };
            self.world.collect(wrong)?;
        }
        self.face.shutdown();
        let Self { job, mut world, index, cache, .. } = self;
        if let held @ 1.. = cache.total_pages() - cache.free_pages() {
            return Err(failed(format!("{held} pages were never released")));
        }
        drop((cache, self.face));
        if job.requests > 0 {
            let part = match index - 1 {
                0 => Part::Sender,
                rank if rank == job.shape.context.topology.size() => Part::Receiver,
                _ => Part::Onlooker,
            };
            limit::measure(&mut world, &job, part, None)?;
        }
        Ok(())
    }

    /// Under attention DP every request goes to group 0.
    fn allocate(&self, wave: &Wave) -> Result<Vec<(u64, Pages)>> {
        self.cache.shuffle_free_pages(wave.requests.start << 16 | u64::from(self.index));
        let ours = wave.requests.clone().filter(|_| self.cache.description().holding().dp_rank() == 0);
        ours.map(|id| Ok((id, self.cache.allocate(self.job.shape.tokens)?))).collect()
    }

    fn send(&mut self, requests: &[(u64, Pages)], prefill: Option<&Prefill>) -> Result<Timing> {
        content::fill(&self.cache, requests)?;
        // A context rank's last act is a kernel, as after a real prefill. Otherwise the clock would include the
        // GPU's switch away from the process that checked the last request, which ranks with GPUs of their own
        // never pay.
        self.scratch.fill(MARKER)?;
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
                block_on(session.ready())?;
            }
            let aux = aux_of(session.id().0);
            match prefill {
                Some(prefill) => timing.prefill_end = Some(prefill.run(session, aux)?),
                None => session.send(KvSlice::all()).map(|()| _ = session.finish(aux))?,
            }
        }
        if !waits_for_grants {
            self.world.agree_on_start()?;
        }
        sessions.iter().try_for_each(|session| {
            block_on(session.outcome()).and_then(|()| block_on(session.released()))
        })?;
        Ok(timing)
    }

    fn receive(&mut self, requests: &[(u64, Pages)]) -> Result<Timing> {
        let call = |(id, pages): &(u64, Pages)| {
            (
                *id,
                self.params.clone().with_id(*id),
                Grant::new(pages.clone()).cached_tokens(self.job.shape.cached_tokens),
            )
        };
        let calls: Vec<_> = requests.iter().map(call).collect();
        let (mut timing, mut sessions) = (Timing::default(), Vec::<RxSession>::new());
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
                block_on(arrivals.collect::<FuturesUnordered<_>>().collect())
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
