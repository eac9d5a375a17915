//! An engine's bookkeeping: carries out commands through the blocking calls.

use std::collections::BTreeMap;
use std::path::PathBuf;

use disagg_core::planner::{Area, Wanted};
use disagg_core::{ensure, error};
use disagg_testkit::oracle;
use disagg_transceiver::{
    Aux, Grant, KvSlice, Pages, Request, RequestState, Result, Signal, Snapshot, TransferStatus,
};

use crate::burst::Sessions;
use crate::{Command, Engine, Job, Part, RequestView, Spec, View, aux};

pub(crate) struct Scheduler {
    pub engine: Engine,
    /// Whether the transceiver gets block ids that nothing pins.
    plain_ids: bool,
    open: BTreeMap<u64, Open>,
    burst: Sessions,
    history: View,
    #[cfg(feature = "cuda")]
    capture: Option<crate::capture::Capture>,
}

struct Open {
    request: Request,
    wanted: Wanted,
    pages: Pages,
}

impl Open {
    fn for_oracle(&self) -> oracle::Request {
        oracle::Request::new(self.request.id().0, self.pages.clone()).wanting(self.wanted)
    }
}

impl Scheduler {
    pub fn new(spec: &Spec, engine: Engine) -> Self {
        Self {
            engine,
            plain_ids: spec.memory.allocator().is_some(),
            open: BTreeMap::new(),
            burst: Sessions::default(),
            history: View::default(),
            #[cfg(feature = "cuda")]
            capture: None,
        }
    }

    pub fn obey(&mut self, command: Command) -> Result<View> {
        let face = &mut self.engine.face;
        match command {
            Command::Look => {}
            Command::Wipe(byte) => self.engine.wipe(byte),
            Command::Admit(job) => self.admit(Request::context(job.params.clone(), job.prompt_tokens)?, &job),
            Command::Expect(job) => self.admit(Request::generation(job.params.clone())?, &job),
            Command::Prepare => {
                face.prepare_context_requests(self.open.values().map(|open| &open.request))?
            }
            Command::Prefill(id, part) => self.prefill(id, part, |slice| slice)?,
            Command::PrefillAfter(id, part, file) => {
                self.prefill(id, part, |slice| slice.after(Exists(file)))?
            }
            Command::Receive(id) => {
                if let Some((request, grant)) = self.grant(id)? {
                    self.engine.face.request_and_receive_async(&request, grant)?;
                }
            }
            Command::ReceiveSync(id) => {
                if let Some((request, grant)) = self.grant(id)? {
                    self.engine.face.request_and_receive_sync(&request, grant)?;
                }
            }
            Command::ContextStatus(count) => {
                note(&mut self.history, face.check_context_transfer_status(count)?)
            }
            Command::GenerationStatus(count) => {
                note(&mut self.history, face.check_gen_transfer_status(count)?)
            }
            Command::Cancel(id) => {
                self.history.cancel_freed =
                    self.open.get(&id).is_some_and(|open| face.cancel_request(&open.request));
                if self.history.cancel_freed {
                    self.history.released.push(id);
                }
            }
            Command::Evict(endpoint) => {
                ensure!(face.transceiver().evict(&endpoint), Other, "nothing to evict")
            }
            Command::Burst(step) => self.history.endings = self.burst.obey(&self.engine, step)?,
            Command::Shutdown => _ = face.shutdown(),
            Command::Verify => self.verify()?,
            Command::Retire => {
                self.open.clear();
                self.history = View::default();
            }
            #[cfg(feature = "cuda")]
            Command::BeginCapture => self.capture = Some(crate::capture::Capture::begin()),
            #[cfg(feature = "cuda")]
            Command::EndCapture => self.capture.take().expect("a capture").end()?,
            #[cfg(not(feature = "cuda"))]
            Command::BeginCapture | Command::EndCapture => {
                return Err(error!(Unavailable, "no `cuda` feature"));
            }
        }
        self.drop_failed_pages();
        Ok(self.view())
    }

    fn admit(&mut self, request: Request, job: &Job) {
        if job.dp_rank != self.engine.dp_rank() {
            return;
        }
        let id = request.id().0;
        let rank = self.engine.cache.description();
        // As in an engine, only the last pipeline stage knows the first token.
        let samples =
            rank.model().buffers().last().is_some_and(|last| !rank.holding().heads(last).is_empty());
        if request.state() == RequestState::ContextInit {
            request.set_aux(if samples { aux(id) } else { Aux::first_token(u32::MAX) });
        }
        let wanted = Wanted { prompt_tokens: job.prompt_tokens, cached_tokens: job.cached_tokens };
        self.open.insert(id, Open { request, wanted, pages: Pages::unallocated(job.prompt_tokens) });
    }

    fn prefill(&mut self, id: u64, part: Part, hold: impl FnOnce(KvSlice) -> KvSlice) -> Result<()> {
        let Some(open) = self.open.get_mut(&id) else { return Ok(()) };
        let start = part.tokens.start;
        let end = part.tokens.end.min(open.wanted.prompt_tokens);
        // A prompt in one piece keeps only its windows, which leaves holes in the block lists.
        let history = if start == 0 && end == open.wanted.prompt_tokens { end } else { start };
        open.pages = self.engine.manager.advance(&open.pages, history, end)?;
        self.engine.compute(&open.for_oracle(), &Area { tokens: start..end, layers: part.layers.clone() });
        let slice = hold(
            KvSlice::chunk(start..end)
                .layers(part.layers)
                .pages(for_transceiver(&open.pages, self.plain_ids)),
        );
        self.engine.face.respond_and_send_async(&open.request, if part.last { slice.last() } else { slice })
    }

    fn grant(&mut self, id: u64) -> Result<Option<(Request, Grant)>> {
        let Some(open) = self.open.get_mut(&id) else { return Ok(None) };
        open.pages = self.engine.manager.allocate(open.wanted.prompt_tokens)?;
        let grant =
            Grant::new(for_transceiver(&open.pages, self.plain_ids)).cached_tokens(open.wanted.cached_tokens);
        Ok(Some((open.request.clone(), grant)))
    }

    /// Pinned pages go as soon as their request fails, which leaves it to the transceiver to keep them safe.
    fn drop_failed_pages(&mut self) {
        for open in self.open.values_mut().filter(|open| open.request.error().is_some()) {
            if !self.plain_ids || !self.engine.face.has_inflight_transfer(&open.request) {
                open.pages = Pages::unallocated(open.wanted.prompt_tokens);
            }
        }
    }

    fn verify(&self) -> Result<()> {
        let mut complete = Vec::new();
        for (&id, open) in &self.open {
            if open.request.state() == RequestState::GenerationTransComplete {
                let found = open.request.aux();
                ensure!(found == aux(id), Other, "request {id} has the wrong aux: {found:?}");
                complete.push(open.for_oracle());
            }
        }
        self.engine.check(&complete).map_err(|wrong| error!(Other, "{wrong}"))
    }

    fn view(&self) -> View {
        let face = &self.engine.face;
        let transceiver = self.engine.transceiver();
        let describe = |Open { request, .. }: &Open| RequestView {
            state: format!("{:?}", request.state()),
            params: request.params(),
            error: request.error(),
            in_flight: face.has_inflight_transfer(request),
        };
        let Snapshot { census, peers, fallbacks, unfenced, .. } = transceiver.snapshot();
        let settings = transceiver.settings();
        View {
            params: face.get_disaggregated_params(),
            requests: self.open.iter().map(|(&id, open)| (id, describe(open))).collect(),
            receives_are_over: face.check_gen_transfer_complete(),
            used_pages: self.engine.used_pages(),
            quarantined_pages: census.quarantined_pages,
            sessions: census.sending + census.receiving + census.unoffered,
            links: peers.into_iter().filter_map(|peer| peer.link).collect(),
            fallbacks,
            unfenced,
            sickness: transceiver.health().err(),
            lease_ms_and_chunk_bytes: (settings.lease.as_millis() as u64, settings.chunk_bytes),
            ..self.history.clone()
        }
    }
}

/// The pages as the transceiver gets them: pinned, or as plain block ids.
fn for_transceiver(pages: &Pages, plain_ids: bool) -> Pages {
    if plain_ids { Pages::new(pages.tokens(), pages.blocks().to_vec()) } else { pages.clone() }
}

fn note(history: &mut View, status: TransferStatus) {
    for (list, news) in [
        (&mut history.completed, status.completed),
        (&mut history.failed, status.failed),
        (&mut history.cancelled, status.cancelled),
        (&mut history.released, status.released),
    ] {
        list.extend(news.iter().map(|id| id.0));
    }
}

struct Exists(PathBuf);

impl Signal for Exists {
    fn fired(&self) -> Result<bool> {
        Ok(self.0.exists())
    }
}
