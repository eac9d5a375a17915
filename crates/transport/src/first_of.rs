//! Waiting on all the streams of a link at once.

use std::future::poll_fn;
use std::task::Poll;

/// The output of whichever of `futures` is ready first. With none, it waits for ever.
pub async fn first_of<F: Future>(futures: impl IntoIterator<Item = F>) -> F::Output {
    let mut futures = Vec::from_iter(futures.into_iter().map(Box::pin));
    poll_fn(|task| {
        let mut polls = futures.iter_mut().map(|future| future.as_mut().poll(task));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    })
    .await
}
