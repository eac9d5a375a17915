//! TensorRT-LLM's blocking calls, for an engine's loop, over the awaitable sessions.

mod entry;
mod face;
mod ledger;
mod news;
mod request;
mod rounds;

pub use face::KvCacheTransceiver;
pub use news::TransferStatus;
pub use request::{Request, RequestState};
