//! CUDA memory and the GPU's copy engine, over the driver's own calls.
//!
//! We are a guest on the GPU: the primary context, non-blocking streams, and relaxed capture mode around every call, so
//! that another thread may be capturing a graph. Only a blocking read or write makes the engine wait for the whole GPU.

mod armed;
mod barrier;
mod batch;
mod checksums;
mod compression;
mod context;
mod copier;
mod dma;
mod driver;
mod gate;
mod grid;
mod launcher;
mod memory;
mod queued;
mod rdma;
mod resident;
mod sharing;
mod stream;
mod table;
#[cfg(feature = "testing")]
pub(crate) mod testing;
mod traffic;
mod trial;

pub(crate) use checksums::Checksummer;
pub(crate) use context::{Current, device_count, enter, free_bytes};
pub(crate) use copier::GpuCopier;
pub(crate) use memory::{allocate, allocate_plain, check_on_device, copy, fill, pin};
pub(crate) use queued::{outliving_queued_work, queued_work, retry_after_frees, wait_for_queued_work};
pub(crate) use rdma::{dma_buf, flush_remote_writes, pci_address};
pub(crate) use sharing::{allocation_end, export, import, is_under_mps};
pub use stream::{CudaEvent, CudaStream};
