//! Tensors in and out through DLPack 1, and the unversioned form before it. Neither way copies.
//!
//! This file has DLPack's C types and constants.

mod export;
mod ids;
mod import;

use std::ffi::{CStr, c_void};

use disagg_transceiver::DType;

pub use export::Tensor;
pub use ids::{block_id, block_ids};
pub use import::import;

const UNVERSIONED: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
/// As a stream, it asks the producer not to synchronise.
const NO_STREAM: i32 = -1;
const MAX_DIMENSIONS: usize = 64;
/// Each with DLPack's type code.
const DTYPES: [(DType, u8); 6] = [
    (DType::Byte, 1),
    (DType::Fp16, 2),
    (DType::Fp32, 2),
    (DType::Bf16, 4),
    (DType::Fp8, 10),
    (DType::Fp8E5m2, 12),
];

#[repr(C)]
#[derive(Clone, Copy)]
struct DlTensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut c_void),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut c_void),
    flags: u64,
    tensor: DlTensor,
}
