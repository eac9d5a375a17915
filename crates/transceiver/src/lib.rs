//! Moves a request's paged KV cache from the ranks that ran prefill (*context*) to the ranks that will decode
//! (*generation*), whatever the topology, block size and memory order of either side.
//!
//! **An outcome and the release of pages are two events.** A failure or a cancel is reported at once, but a
//! peer may still be writing. [`Pages`] from a [`KvCacheManager`] return to it by themselves when that is
//! over. An engine with its own allocator must wait for [`Session::released`].
//!
//! ```
//! use disagg_transceiver::*;
//!
//! # wait(async {
//! let model = Model::named("smollm2-135m", DType::Bf16)?;
//! let prefill = KvCacheManager::builder(&model).capacity_tokens(1024).build()?;
//! let decode = KvCacheManager::builder(&model).capacity_tokens(1024).block_tokens(16).build()?;
//! let context = Transceiver::builder(&prefill).start().await?;
//! let generation = Transceiver::builder(&decode).start().await?;
//!
//! let tx = context.send(&context.params().with_id(1), &prefill.allocate(100)?)?;
//! tx.send(KvSlice::all())?;
//! tx.finish(Aux::first_token(42));
//!
//! let received = generation.receive(tx.params(), decode.allocate(100)?)?.await?;
//! assert_eq!(received.aux.first_tokens, [42]);
//! tx.outcome().await
//! # }).unwrap();
//! ```
//!
//! [`Transceiver`] has awaitable sessions; [`KvCacheTransceiver`] wraps it in TensorRT-LLM's blocking calls.
#![forbid(unsafe_code)]

mod blocking;
mod builder;
mod cache;
mod driver;
mod files;
mod group;
mod interrupt;
#[doc(hidden)]
pub mod quantity;
mod session;
mod settings;
mod snapshot;
mod threads;
mod traffic;
mod transceiver;
pub mod transport;

pub use blocking::{KvCacheTransceiver, Request, RequestState, TransferStatus};
pub use builder::TransceiverBuilder;
pub use cache::{BufferTensor, CacheBuilder, KvCache, KvCacheManager, Layout, Tensor};
pub use disagg_core::cache::{
    BlockList, Description, LayerGroup, PageTable, Pages, Placement, RowParts, Strides,
};
pub use disagg_core::model::{Buffer, DType, LifeCycle, Model, Role};
pub use disagg_core::request::{
    Aux, Grant, HistoryOutline, KvSlice, Nonce, RequestId, RequestParams, ScheduleStyle, Signal, Usage,
};
pub use disagg_core::session::{
    Awaited, Direction, OpenRequest, Path, Receiver, ReceiverState, SessionState, Status,
};
pub use disagg_core::topology::{Holding, Rank, Split, Topology};
pub use disagg_core::wire::channel::Secrets;
pub use disagg_core::{Census, Error, ErrorKind, Remedy, Result};
#[doc(hidden)]
pub use disagg_memory::process::OwningProcess;
#[cfg(feature = "cuda")]
pub use disagg_memory::{CudaEvent, CudaStream};
pub use disagg_memory::{Device, ProgressWord, Region};
pub use disagg_transport::pipeline::Compression;
pub use files::load_model;
pub use group::{GroupListener, RankGroup, TcpGroup};
pub use interrupt::{interruptible, wait};
pub use session::{Received, RxSession, Session, TxSession};
pub use settings::{AllowList, Encryption, Settings};
pub use snapshot::{LinkInfo, PeerInfo, Snapshot};
pub use traffic::{PairTraffic, traffic};
pub use transceiver::Transceiver;
