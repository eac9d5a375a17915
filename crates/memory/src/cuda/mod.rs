//! CUDA memory and the GPU's copy engine, over cudarc's raw driver bindings.
//!
//! We are a guest on the GPU: the primary context, non-blocking streams, no device-wide synchronisation,
//! and relaxed capture mode around every call, so that another thread may be capturing a graph.

mod context;
mod engine;
mod memory;
mod sharing;
mod stream;
mod table;
#[cfg(feature = "testing")]
pub(crate) mod testing;

pub(crate) use context::{device_count, free_bytes};
pub(crate) use engine::Engine;
pub(crate) use memory::{allocate, check_on_device, copy, fill, pin};
pub(crate) use sharing::{export, import};
pub use stream::{CudaEvent, CudaStream};
