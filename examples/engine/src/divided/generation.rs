//! The generation side: receives this rank's shard of a prompt's cache, and decodes from it.

use anyhow::{Context, Result};
use disagg_transceiver::{Aux, Pages, Request, RequestParams};
use futures_lite::future::block_on;

use super::conversation;
use super::messages::{Decode, RankReport, Workflow};
use super::paged::PagedStore;
use super::pooling::Pooling;
use super::rank::{Worker, check_not_failed};
use crate::{KvStore, Llama, decode};

/// `llama` is for the rank that decodes, and `pooling` for an instance of several ranks.
pub(super) fn serve(worker: &mut Worker, llama: Option<Llama>, mut pooling: Option<Pooling>) -> Result<()> {
    worker.announce()?;
    while let Some(Decode { params, prompt_tokens, new_tokens, sample, hand_back }) =
        worker.router.receive()?
    {
        let id = params.id()?;
        let pages = worker.cache.allocate(prompt_tokens)?;
        let aux = receive(worker, params, pages.clone())?;
        let first_token = *aux.first_tokens.get(sample).context("no first token came with the cache")?;
        let sampler = worker.deployment.samplers[sample];
        let complete = |store: &mut dyn KvStore| {
            let run = |llama| decode(llama, store, prompt_tokens as usize, first_token, new_tokens, sampler);
            llama.as_ref().map(run).transpose()
        };

        // Pages return to the cache when their last holder is dropped.
        let mut history = None;
        let completion = if let Some(pooling) = &mut pooling {
            complete(&mut pooling.gather(&worker.cache, pages)?)?
        } else {
            let mut store = PagedStore { cache: &worker.cache, pages };
            let completion = complete(&mut store)?;
            if let (Some(mut tokens), Some(completion)) = (hand_back, &completion) {
                tokens.extend(&completion.tokens);
                // The last token has not been run, so it has no cache.
                tokens.pop();
                history = Some(conversation::offer_history(worker, id, &store.pages, &tokens)?);
            }
            completion
        };
        worker.report(RankReport {
            completion,
            tokens_run: llama.as_ref().map_or(0, Llama::tokens_run),
            history: history.as_ref().map(|tx| tx.params().clone()),
            ..RankReport::default()
        })?;
        // A real engine would serve others meanwhile. This one needs the room.
        if let Some(tx) = history {
            block_on(tx.outcome())?;
            block_on(tx.released())?;
        }
    }
    Ok(())
}

/// Fills `pages` with the prompt's cache, in each of the three ways that there are to wait for it.
///
/// An early return is safe: the transceiver keeps the pages pinned for as long as a sender can write to them.
fn receive(worker: &mut Worker, params: RequestParams, pages: Pages) -> Result<Aux> {
    let blocking = &mut worker.blocking;
    match worker.deployment.workflow {
        // A session is a future for any executor. Its outcome is this rank's alone.
        Workflow::ContextFirst => block_on(async {
            let received = blocking.transceiver().receive(&params, pages)?.await?;
            Ok(received.aux)
        }),
        // An engine's loop asks, and then polls between its steps. All ranks get the same answers.
        Workflow::GenerationFirst => {
            let request = Request::generation(params)?;
            blocking.request_and_receive_async(&request, pages)?;
            while !blocking.check_gen_transfer_status(Some(1))?.released.contains(&request.id()) {
                check_not_failed(&request)?;
            }
            check_not_failed(&request)?;
            Ok(request.aux())
        }
        // One call does both.
        Workflow::Sync => {
            let request = Request::generation(params)?;
            blocking.request_and_receive_sync(&request, pages)?;
            Ok(request.aux())
        }
    }
}
