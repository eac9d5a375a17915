//! TensorRT-LLM's blocking calls, for an engine's loop, over the awaitable sessions.

mod entry;
mod kv_cache_transceiver;
mod ledger;
mod news;
mod request;
mod rounds;

pub use kv_cache_transceiver::KvCacheTransceiver;
pub use news::TransferStatus;
pub use request::{Request, RequestState};
