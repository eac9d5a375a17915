//! The part of libfabric's ABI 1.3 that we call, under its C names. The data calls are inline functions in its
//! headers, so we go through the objects' tables as those do.
//!
//! A struct that only the library allocates ends at the last field that we use. One that we allocate has the
//! fields of [`NEWEST_API`], which is all that the library reads or writes for a caller of that version.
#![allow(non_camel_case_types)]

#[cfg(test)]
mod abi;
mod info;
mod objects;

use std::ffi::c_int;

pub use info::*;
pub use objects::*;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

pub const OLDEST_API: u32 = version(1, 17);
/// It brought dma-buf registration. We need nothing later.
pub const NEWEST_API: u32 = version(1, 20);

pub const FI_MSG: u64 = 1 << 1;
pub const FI_RMA: u64 = 1 << 2;
pub const FI_WRITE: u64 = 1 << 9;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_TRANSMIT: u64 = 1 << 11;
pub const FI_REMOTE_WRITE: u64 = 1 << 13;
pub const FI_REMOTE_CQ_DATA: u64 = 1 << 17;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
pub const FI_MR_DMABUF: u64 = 1 << 40;
pub const FI_HMEM: u64 = 1 << 47;
pub const FI_REMOTE_COMM: u64 = 1 << 52;
pub const FI_NUMERICHOST: u64 = 1 << 55;
pub const FI_SOURCE: u64 = 1 << 57;
pub const FI_CONTEXT: u64 = 1 << 59;

pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;
pub const FI_MR_HMEM: c_int = 1 << 10;

pub const FI_SOCKADDR_IN: u32 = 2;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_SAFE: c_int = 1;
pub const FI_BUS_PCI: c_int = 1;
pub const FI_HMEM_CUDA: c_int = 1;
pub const FI_CQ_FORMAT_DATA: c_int = 3;
pub const FI_WAIT_NONE: c_int = 0;
pub const FI_WAIT_FD: c_int = 3;
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;

pub const FI_EAGAIN: c_int = 11;
pub const FI_ENODATA: c_int = 61;
pub const FI_EOPNOTSUPP: c_int = 95;
pub const FI_EAVAIL: c_int = 259;
