//! Drives a link. A slice goes straight to the receiver's pages where the link allows it. Otherwise it is
//! cut into chunks, which are gathered, carried and scattered, several at a time.
//!
//! Chunk notices and credits travel on the control connection, so every back end shares this one mechanism.

mod cap;
mod compression;
mod direct;
mod operations;
mod paths;
mod receiver;
mod sender;
mod slice;
mod staged;

use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_core::Error;
use disagg_core::session::Placing;
use disagg_core::wire::{Chunk, Message};
use disagg_memory::{CopyEngine, Region};
use tokio::runtime::Handle;

pub use cap::Cap;
pub use compression::{Compression, Judge};
pub use operations::Position;
pub use receiver::Receiver;
pub use sender::Sender;

/// The pipeline's way to the peer and to the sessions. Its calls must not block.
pub trait Control: Send + Sync + 'static {
    /// Sends a message to the peer, after those before it.
    fn send(&self, message: Message);

    /// The link is broken.
    fn fail(&self, error: Error);

    /// Tells the sender whether to compress, if it is able to.
    fn ask_for_compression(&self, _is_wanted: bool) {}

    /// A chunk, or a slice that goes directly, has spent this long in one stage.
    fn spent(&self, _stage: Stage, _time: Duration) {}

    /// Asks where a chunk goes; `None` to discard it.
    fn place(&self, chunk: &Chunk) -> Option<Placing>;

    /// Ends what [`place`](Self::place) began: the chunk is in its pages, or it was given up.
    fn placed(&self, chunk: &Chunk, placed: bool);
}

/// Where a pipeline's time goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The sender has chunks, but no free slot.
    Credit,
    /// From pages to a slot.
    Gather,
    /// Over the link.
    Wire,
    /// From a slot to pages.
    Scatter,
}

async fn timed<T>(control: &dyn Control, stage: Stage, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let output = work.await;
    control.spent(stage, start.elapsed());
    output
}

/// What all pipelines of a rank share.
#[derive(Clone)]
pub struct Resources {
    /// The rank's cache.
    pub pools: Arc<[Region]>,
    /// Its copy engine.
    pub engine: Arc<CopyEngine>,
    /// Where chunks are moved. Host copies and socket calls keep its threads busy for a while each.
    pub runtime: Handle,
    /// Whether chunks are worth compressing.
    pub judge: Arc<Judge>,
    /// The most that the rank may send.
    pub cap: Arc<Cap>,
}
