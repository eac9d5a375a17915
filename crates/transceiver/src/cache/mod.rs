//! A rank's cache: memory that an engine registers, or the pools of the manager-v2 cache.

mod allocator;
mod builder;
mod layout;
mod manager;
mod registered;
mod tensors;

pub use builder::CacheBuilder;
pub use layout::Layout;
pub use manager::KvCacheManager;
pub use registered::KvCache;
pub use tensors::{BufferTensor, Tensor};
