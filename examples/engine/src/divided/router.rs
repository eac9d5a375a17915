//! Starts the ranks and calls the two sides. It passes parameters between them, and never any cache.

use anyhow::{Context, Result, ensure};
use disagg_transceiver::{DType, LifeCycle, RequestParams, Split, Topology, load_model};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::messages::{Decode, Deployment, Prefill, RankReport, Setup, Side, Workflow};
use super::process::RankProcess;
use crate::{Checkpoint, Completion};

/// One context instance, and a generation instance for each sample. Dropping it ends their processes.
pub struct Router {
    context: Instance,
    generation: Vec<Instance>,
    workflow: Workflow,
    /// Names the context instance, and no request yet.
    context_params: RequestParams,
    requests: u64,
    /// What the last request's decoder has offered to the next.
    history: Option<RequestParams>,
}

/// One sample of one request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// What the prompt was continued with.
    pub completion: Completion,
    /// Each context rank's report.
    pub context: Vec<RankReport>,
    /// Each generation rank's report.
    pub generation: Vec<RankReport>,
}

impl Router {
    /// Starts this program once for each rank, with `--serve-rank`, on which it must call [`serve`](super::serve).
    pub fn start(deployment: &Deployment, context: &Topology, generation: &Topology) -> Result<Self> {
        let model = load_model(Checkpoint::locate(&deployment.model)?.config, DType::Fp32)?;
        for rank in context.ranks().chain(generation.ranks()) {
            let holding = rank.holding(&model)?;
            ensure!(
                holding.dp_rank() == 0 && holding.blocks(LifeCycle::Full) == Split::WHOLE,
                "this engine divides a model by tp and pp only"
            );
        }
        let mut context = Instance::spawn(deployment, Side::Context, context)?;
        let spawn = |_| Instance::spawn(deployment, Side::Generation, generation);
        let mut generation: Vec<_> = deployment.samplers.iter().map(spawn).collect::<Result<_>>()?;
        let context_params = context.receive()?.remove(0);
        for instance in &mut generation {
            instance.receive::<RequestParams>()?;
        }
        let workflow = deployment.workflow;
        Ok(Self { context, generation, workflow, context_params, requests: 0, history: None })
    }

    /// Continues `prompt` by at most `new_tokens` tokens, once for each sample.
    ///
    /// If the request `is_followed` by another turn, whose prompt begins with this text, its cache goes back for that.
    pub fn run(&mut self, prompt: &[u32], new_tokens: usize, is_followed: bool) -> Result<Vec<Answer>> {
        self.requests += 1;
        let is_generation_first = self.workflow == Workflow::GenerationFirst;
        let params = if is_generation_first {
            self.context_params.clone().generation_first()
        } else {
            RequestParams::default()
        };
        let mut params = params.with_id(self.requests).for_receivers(self.generation.len().try_into()?);

        let history = self.history.take();
        self.context.send(&Prefill { params: params.clone(), prompt: prompt.to_vec(), history })?;
        if !is_generation_first {
            // Every context rank answers with the same parameters.
            params = self.context.receive()?.remove(0);
        }
        let prompt_tokens = prompt.len().try_into()?;
        for (sample, instance) in self.generation.iter_mut().enumerate() {
            let hand_back = is_followed.then(|| prompt.to_vec());
            instance.send(&Decode {
                params: params.clone(),
                prompt_tokens,
                new_tokens,
                sample,
                hand_back,
            })?;
        }

        let context = self.context.receive::<RankReport>()?;
        let mut answers = Vec::new();
        for instance in &mut self.generation {
            let mut generation = instance.receive::<RankReport>()?;
            let completion = generation[0].completion.take().context("generation rank 0 did not decode")?;
            self.history = generation[0].history.take();
            answers.push(Answer { completion, context: context.clone(), generation });
        }
        Ok(answers)
    }

    /// Shuts every rank down. It fails if one of them had anything left open.
    pub fn stop(self) -> Result<()> {
        let instances = self.generation.into_iter().chain([self.context]);
        instances.flat_map(|instance| instance.0).try_for_each(RankProcess::stop)
    }
}

/// The ranks of one side, in order.
struct Instance(Vec<RankProcess>);

impl Instance {
    fn spawn(deployment: &Deployment, side: Side, topology: &Topology) -> Result<Self> {
        let mut ranks = Vec::new();
        let mut leader = None;
        for rank in 0..topology.size() {
            let deployment = deployment.clone();
            let topology = topology.to_string();
            let mut process = RankProcess::spawn(&Setup { deployment, side, topology, rank, leader })?;
            if rank == 0 {
                leader = Some(process.receive()?);
            }
            ranks.push(process);
        }
        Ok(Self(ranks))
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.0.iter_mut().try_for_each(|rank| rank.send(message))
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        self.0.iter_mut().map(RankProcess::receive).collect()
    }
}
