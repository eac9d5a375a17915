//! Host memory and the host's copy engine.

mod checksums;
pub(crate) mod compression;
mod copier;
mod mapping;
mod procfs;
mod racing;
pub mod stores;

pub(crate) use checksums::checksums;
pub(crate) use copier::{HostCopier, copy_here};
pub(crate) use mapping::{allocate_private, allocate_shared, map_file};
pub(crate) use procfs::{backing_file, free_bytes};
pub(crate) use racing::{copy_cached, fill};
