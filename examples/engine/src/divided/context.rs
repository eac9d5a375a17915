//! The context side: runs the prompt, and sends this rank's shard of its cache.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use disagg_transceiver::{Aux, KvSlice, ReceiverState, Request, RequestParams, RequestState, ScheduleStyle};
use futures_lite::future::block_on;

use super::conversation;
use super::messages::{Deployment, Prefill, RankReport};
use super::paged::{PagedStore, PrefillStore};
use super::rank::{Worker, check_not_failed};
use crate::Llama;

pub(super) fn serve(worker: &mut Worker, llama: &Llama) -> Result<()> {
    worker.announce()?;
    while let Some(Prefill { params, prompt, history }) = worker.router.receive()? {
        let report = match params.schedule_style {
            ScheduleStyle::GenerationFirst => stream_layers(worker, llama, params, &prompt)?,
            _ => block_on(send_whole(worker, llama, params, &prompt, history))?,
        };
        worker.report(RankReport { tokens_run: llama.tokens_run(), ..report })?;
    }
    Ok(())
}

/// Context-first and sync, with an awaitable session.
async fn send_whole(
    worker: &Worker,
    llama: &Llama,
    params: RequestParams,
    prompt: &[u32],
    history: Option<RequestParams>,
) -> Result<RankReport> {
    let cache = &worker.cache;
    let pages = cache.allocate(prompt.len().try_into()?)?;
    let logits = match history {
        Some(history) => {
            let reused = conversation::take_history(worker, history, prompt, &pages).await?;
            llama.forward(&prompt[reused..], reused, &mut PagedStore { cache, pages: pages.clone() })?
        }
        None => {
            let withheld = worker.deployment.withheld_layer;
            llama.forward(
                prompt,
                0,
                &mut PrefillStore::new(llama.shape(), cache, &pages, withheld, |_| Ok(())),
            )?
        }
    };

    let tx = worker.blocking.transceiver().send(&params, &pages)?;
    tx.send(KvSlice::all())?;
    tx.finish(first_tokens(&worker.deployment, &logits, prompt));
    // Nothing moves until the router has passed these parameters on and the generation side has asked.
    worker.router.send(tx.params())?;
    tx.outcome().await?;
    // The session pins its pages, so this wait is not for safety: it makes room for the next request.
    tx.released().await?;
    let receivers = tx.status().receivers().iter().filter(|one| one.state == ReceiverState::Received).count();
    Ok(RankReport { slices: 1, receivers, ..RankReport::default() })
}

/// One for each sample. Every decoder is sent them all, and takes its own.
fn first_tokens(deployment: &Deployment, logits: &[f32], prompt: &[u32]) -> Aux {
    let tokens = deployment.samplers.iter().map(|sampler| sampler.choose(logits, prompt.len()));
    Aux::first_tokens(Vec::from_iter(tokens))
}

/// Generation-first, with the blocking calls.
fn stream_layers(
    worker: &mut Worker,
    llama: &Llama,
    params: RequestParams,
    prompt: &[u32],
) -> Result<RankReport> {
    let Worker { blocking, cache, deployment, .. } = worker;
    let prompt_tokens = prompt.len().try_into()?;
    let request = Request::context(params, prompt_tokens)?;

    // The request is held, and takes no pages, until every generation rank has granted its own.
    blocking.prepare_context_requests([&request])?;
    while request.state() == RequestState::ContextWaitScheduler {
        // A real engine runs a step of its other requests here.
        thread::sleep(Duration::from_millis(1));
        blocking.prepare_context_requests([&request])?;
    }
    check_not_failed(&request)?;

    // Each layer travels while the next is computed.
    let pages = cache.allocate(prompt_tokens)?;
    let mut slices = 0;
    let send_layer = |layer| {
        slices += 1;
        Ok(blocking.respond_and_send_async(&request, KvSlice::layer(layer).pages(pages.clone()))?)
    };
    let mut store = PrefillStore::new(llama.shape(), cache, &pages, deployment.withheld_layer, send_layer);
    let logits = llama.forward(prompt, 0, &mut store)?;

    // The first token exists only after the last layer has left, so it follows with an empty last slice.
    request.set_aux(first_tokens(deployment, &logits, prompt));
    blocking.respond_and_send_async(&request, KvSlice::end().pages(pages))?;

    // Only `released` says that the pages are free; `completed` and `failed` do not.
    while !blocking.check_context_transfer_status(Some(1))?.released.contains(&request.id()) {
        check_not_failed(&request)?;
    }
    check_not_failed(&request)?;
    Ok(RankReport { slices, ..RankReport::default() })
}
