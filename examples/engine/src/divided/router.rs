//! Starts the ranks and calls the two sides. It passes parameters between them, and never any cache.

use anyhow::{Context, Result, ensure};
use disagg_transceiver::{DType, LifeCycle, RequestParams, Split, Topology, load_model};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::messages::{Decode, Deployment, Prefill, RankReport, Setup, Side, Workflow};
use super::process::RankProcess;
use crate::{Checkpoint, Completion};

/// One context instance and one generation instance. Dropping it ends their processes.
pub struct Router {
    context: Instance,
    generation: Instance,
    workflow: Workflow,
    /// Names the context instance, and no request yet.
    context_params: RequestParams,
    requests: u64,
}

/// The result of one request.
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
        let mut generation = Instance::spawn(deployment, Side::Generation, generation)?;
        let context_params = context.receive()?.remove(0);
        generation.receive::<RequestParams>()?;
        Ok(Self { context, generation, workflow: deployment.workflow, context_params, requests: 0 })
    }

    /// Continues `prompt` by at most `new_tokens` tokens.
    pub fn run(&mut self, prompt: &[u32], new_tokens: usize) -> Result<Answer> {
        self.requests += 1;
        let prompt_tokens = prompt.len().try_into()?;
        let prefill = |params| Prefill { params, prompt: prompt.to_vec() };
        let decode = |params| Decode { params, prompt_tokens, new_tokens };

        if self.workflow == Workflow::GenerationFirst {
            let params = self.context_params.clone().with_id(self.requests).generation_first();
            self.generation.send(&decode(params.clone()))?;
            self.context.send(&prefill(params))?;
        } else {
            self.context.send(&prefill(RequestParams::default().with_id(self.requests)))?;
            // Every context rank answers with the same parameters.
            let params = self.context.receive()?.remove(0);
            self.generation.send(&decode(params))?;
        }

        let mut generation = self.generation.receive::<RankReport>()?;
        let completion = generation[0].completion.take().context("generation rank 0 did not decode")?;
        Ok(Answer { completion, context: self.context.receive()?, generation })
    }

    /// Shuts every rank down. It fails if one of them had anything left open.
    pub fn stop(self) -> Result<()> {
        self.generation.0.into_iter().chain(self.context.0).try_for_each(RankProcess::stop)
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
