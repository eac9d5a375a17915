//! TensorRT-LLM's blocking calls, for an engine's loop, over the awaitable sessions.

mod face;
mod ledger;
mod request;
mod rounds;

pub use face::KvCacheTransceiver;
pub use ledger::TransferStatus;
pub use request::{Request, RequestState};
