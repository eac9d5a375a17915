//! Plays the router: takes requests through a workflow, and checks all that came of them.

use std::sync::atomic::{AtomicU64, Ordering};

use disagg_core::planner::Wanted;
use disagg_testkit::oracle::{MARKER, STALE};
use disagg_transceiver::{RequestParams, RequestState};

use crate::{Command, Hosting, Instance, Job, Part, Spec, View, for_case};

/// Above the ids that tests choose themselves.
static NEXT_ID: AtomicU64 = AtomicU64::new(1000);

/// The order in which the two sides are called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workflow {
    /// Generation is called with the context side's answer.
    ContextFirst,
    /// Both at once, in either order, with the context side's attention-DP group left open.
    GenerationFirst,
    /// Context first, and generation blocks for each request.
    Synchronous,
}

impl Workflow {
    /// All three.
    pub const ALL: [Self; 3] = [Self::ContextFirst, Self::GenerationFirst, Self::Synchronous];
}

/// How prefill cuts a request up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slicing {
    /// The tokens in a chunk.
    pub chunk_tokens: Option<u32>,
    /// Whether each layer goes by itself.
    pub by_layer: bool,
}

impl Slicing {
    fn parts(self, prompt_tokens: u32, layers: u32) -> Vec<Part> {
        let step = self.chunk_tokens.unwrap_or(prompt_tokens);
        let layers: Vec<_> = if self.by_layer {
            (0..layers).map(|layer| layer..layer + 1).collect()
        } else {
            vec![Part::ALL.layers]
        };
        let chunk = |start| {
            layers.iter().map(move |layers| Part {
                tokens: start..start + step,
                layers: layers.clone(),
                last: false,
            })
        };
        let mut parts: Vec<_> = (0..prompt_tokens).step_by(step as usize).flat_map(chunk).collect();
        parts.last_mut().expect("a prompt has tokens").last = true;
        parts
    }
}

/// A batch of requests.
#[derive(Clone, Debug)]
#[must_use]
pub struct Traffic {
    requests: Vec<Wanted>,
    slicing: Slicing,
}

/// The prompts of TensorRT-LLM's tests.
impl Default for Traffic {
    fn default() -> Self {
        Self::prompts(&[30, 60, 80])
    }
}

impl Traffic {
    /// Whole prompts of these lengths.
    pub fn prompts(tokens: &[u32]) -> Self {
        Self { requests: tokens.iter().copied().map(Wanted::all).collect(), slicing: Slicing::default() }
    }

    /// Gives the generation side a prefix of each.
    pub fn cached(mut self, tokens: &[u32]) -> Self {
        for (request, &tokens) in self.requests.iter_mut().zip(tokens) {
            request.cached_tokens = tokens;
        }
        self
    }

    /// Streams them.
    pub fn sliced(self, slicing: Slicing) -> Self {
        Self { slicing, ..self }
    }

    /// Starts two instances, runs the batch in every workflow, and stops them. Returns each rank's last view.
    pub fn run_all_workflows(&self, specs: [Spec; 2], hosting: &Hosting) -> Vec<View> {
        let [mut context, mut generation] = Instance::start(specs, hosting);
        for workflow in Workflow::ALL {
            for_case(workflow, || self.run(workflow, &mut context, &mut generation));
        }
        let views = [context.run(&Command::Look), generation.run(&Command::Look)].concat();
        context.stop();
        generation.stop();
        views
    }

    /// Runs the batch, dealt out to the attention-DP groups of each side, and leaves both sides idle.
    pub fn run(&self, workflow: Workflow, context: &mut Instance, generation: &mut Instance) {
        context.run(&Command::Wipe(STALE));
        generation.run(&Command::Wipe(MARKER));
        let first = NEXT_ID.fetch_add(self.requests.len() as u64, Ordering::Relaxed);
        let ids = Vec::from_iter(first..first + self.requests.len() as u64);
        let senders = context.dp_groups();
        let receivers = generation.dp_groups();
        // Over the workflows, each group sends to more than one other.
        let turns = |index: usize| [index as u32 % senders, (index as u32 + workflow as u32) % receivers];
        let job = |index: usize, params: RequestParams, side: usize| {
            let Wanted { prompt_tokens, cached_tokens } = self.requests[index];
            Job { params, prompt_tokens, cached_tokens, dp_rank: turns(index)[side] }
        };

        if workflow == Workflow::GenerationFirst {
            let advertised = context.params();
            assert_eq!(advertised.ctx_dp_rank.is_none(), senders > 1);
            for (index, &id) in ids.iter().enumerate() {
                let params = advertised.clone().with_id(id).generation_first();
                let jobs = [0, 1].map(|side| job(index, params.clone(), side));
                meet(id, jobs, index % 2 == 0, context, generation);
            }
            context.until(&Command::Prepare, |view| view.all_are(RequestState::ContextInit));
            for (&id, wanted) in ids.iter().zip(&self.requests) {
                self.prefill(id, wanted, context);
            }
        } else {
            for (index, &id) in ids.iter().enumerate() {
                context.run(&Command::Admit(job(index, RequestParams::default().with_id(id), 0)));
                let answer = self.prefill(id, &self.requests[index], context);
                assert_eq!(answer.ctx_dp_rank, Some(turns(index)[0]));
                generation.run(&Command::Expect(job(index, answer, 1)));
            }
            receive(&ids, workflow == Workflow::Synchronous, generation);
        }

        let listed = workflow != Workflow::Synchronous;
        settle(generation, &Command::GenerationStatus(None), RequestState::GenerationTransComplete, listed);
        settle(context, &Command::ContextStatus(None), RequestState::ContextComplete, true);
        generation.run(&Command::Verify);
        context.retire();
        generation.retire();
    }

    /// Returns the context side's answer to the router.
    fn prefill(&self, id: u64, wanted: &Wanted, context: &mut Instance) -> RequestParams {
        let parts = self.slicing.parts(wanted.prompt_tokens, context.spec.model.layers().end);
        let mut views = Vec::new();
        for part in parts {
            views = context.run(&Command::Prefill(id, part));
        }
        let holders: Vec<_> = views.iter().filter(|view| view.requests.contains_key(&id)).collect();
        let answer = &holders[0].requests[&id].params;
        for view in holders {
            assert!(
                view.is(id, RequestState::ContextTransInProgress) && view.requests[&id].params == *answer,
                "{view:?}"
            );
        }
        RequestParams::from_json(&answer.to_json()).expect("valid parameters")
    }
}

/// Gives a generation-first request to both sides.
fn meet(
    id: u64,
    [sent, received]: [Job; 2],
    context_leads: bool,
    context: &mut Instance,
    generation: &mut Instance,
) {
    if context_leads {
        context.run(&Command::Admit(sent.clone()));
        for view in context.run(&Command::Prepare).iter().filter(|view| view.requests.contains_key(&id)) {
            assert!(view.is(id, RequestState::ContextWaitScheduler), "{view:?}");
        }
    }
    generation.run(&Command::Expect(received));
    generation.run(&Command::Receive(id));
    if !context_leads {
        context.run(&Command::Admit(sent));
    }
}

fn receive(ids: &[u64], blocks: bool, generation: &mut Instance) {
    if !blocks {
        for &id in ids {
            generation.run(&Command::Receive(id));
        }
        return;
    }
    // One iteration of an engine's loop: each group blocks for its own requests, and then all poll.
    for &id in ids {
        generation.tell(&Command::ReceiveSync(id));
    }
    generation.tell(&Command::GenerationStatus(Some(0)));
    for &id in ids {
        for view in generation.views().iter().filter(|view| view.requests.contains_key(&id)) {
            assert!(
                view.is(id, RequestState::GenerationTransComplete) && !view.requests[&id].in_flight,
                "{view:?}"
            );
        }
    }
    generation.views();
}

/// One blocking call must complete every request. Each is then listed once under both headings, or not at all.
fn settle(instance: &mut Instance, status: &Command, state: RequestState, listed: bool) {
    for view in instance.run(status) {
        assert!(view.all_are(state), "{view:#?}");
    }
    for mut view in instance.until(status, View::all_are_released) {
        let ids = if listed { Vec::from_iter(view.requests.keys().copied()) } else { Vec::new() };
        view.completed.sort_unstable();
        view.released.sort_unstable();
        assert_eq!(view.listed(), [&ids[..], &[], &[], &ids]);
    }
}
