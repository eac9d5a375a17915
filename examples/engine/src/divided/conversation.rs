//! The way back: a decoder offers its cache, and the next turn's prefill takes as much of it as it can use.

use anyhow::Result;
use disagg_transceiver::{Aux, Grant, KvSlice, Pages, RequestId, RequestParams, TxSession};

use super::rank::Worker;

/// `pages` hold the cache of exactly these `tokens`.
pub(super) fn offer_history(
    worker: &Worker,
    id: RequestId,
    pages: &Pages,
    tokens: &[u32],
) -> Result<TxSession> {
    let params = RequestParams::default().with_id(id);
    let tx = worker.blocking.transceiver().send_history(&params, pages, tokens)?;
    tx.send(KvSlice::all())?;
    tx.finish(Aux::default());
    Ok(tx)
}

/// Fills the start of `pages`, which are for `prompt`, and returns how many tokens need no prefill.
pub(super) async fn take_history(
    worker: &Worker,
    history: RequestParams,
    prompt: &[u32],
    pages: &Pages,
) -> Result<usize> {
    let transceiver = worker.blocking.transceiver();
    // The last token must be run, for its logits.
    let tokens = transceiver.reusable_tokens(&history, &prompt[..prompt.len() - 1]);
    let params = history.with_prompt(&prompt[..tokens as usize]);
    transceiver.receive(&params, Grant::new(pages.clone()).prompt_tokens(tokens))?.await?;
    Ok(tokens as usize)
}
