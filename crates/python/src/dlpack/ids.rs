//! Reads block ids straight from another library's array.

use disagg_transceiver::BlockList;
use pyo3::prelude::*;

use super::import::{Access, import_for};
use crate::convert::{Result, invalid};

/// DLPack's type codes.
const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const HOLE: i128 = -1;
/// A sparser view is left to be iterated, since reading all that it spans would cost more.
const MAX_STRIDE: u64 = 64;

/// `None` unless `array` gives DLPack a row of integers, of which there may be `most`.
pub fn block_ids(array: &Bound<'_, PyAny>, most: usize) -> Result<Option<BlockList>> {
    if !array.hasattr("__dlpack__")? {
        return Ok(None);
    }
    let Ok((tensor, code @ (SIGNED | UNSIGNED))) = import_for(array, Access::Read) else { return Ok(None) };
    let width = tensor.element_bytes as usize;
    let [(len, stride @ 1..=MAX_STRIDE)] = tensor.dimensions[..] else { return Ok(None) };
    if len > most as u64 || width > size_of::<u64>() {
        return Ok(None);
    }
    let mut bytes = vec![0; tensor.memory.len() as usize];
    array.py().detach(|| tensor.memory.read(0, &mut bytes))?;
    let id = |element: &[u8]| {
        let is_negative = code == SIGNED && element[width - 1] >= 0x80;
        let mut wide = [if is_negative { 0xff } else { 0 }; size_of::<i128>()];
        wide[..width].copy_from_slice(&element[..width]);
        block_id(i128::from_le_bytes(wide))
    };
    bytes.chunks(width * stride as usize).map(id).collect::<Result<_>>().map(Some)
}

/// `None` for a hole.
pub fn block_id(number: i128) -> Result<Option<u32>> {
    if number == HOLE {
        return Ok(None);
    }
    u32::try_from(number)
        .map(Some)
        .map_err(|_| invalid(format_args!("{number} is no block id, nor -1 for a hole")))
}
