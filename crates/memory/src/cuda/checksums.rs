//! Checksums of GPU pages, computed there. Only the sums cross the bus.

use std::ops::Range;

use disagg_core::planner::{Band, View};
use disagg_core::{Halt, Result};
use parking_lot::Mutex;

use super::CudaStream;
use super::driver::cu;
use crate::{Device, Region};

/// In one launch. A model has at most a quarter as many buffers.
const MAX_CELLS: usize = 128 << 10;
const MAX_SPANS: usize = MAX_CELLS / 4;
const TABLE_BYTES: u64 = 8 * MAX_CELLS as u64;
const THREADS: u32 = 128;

pub(crate) struct Checksummer(Mutex<Workspace>);

struct Workspace {
    stream: CudaStream,
    /// Pinned host memory: the kernel's table, and then its sums.
    scratch: Region,
}

impl Checksummer {
    pub fn new(ordinal: u32) -> Result<Self> {
        let scratch = Region::allocate_private(TABLE_BYTES + 4 * MAX_CELLS as u64)?;
        let stream = CudaStream::new(ordinal)?;
        Ok(Self(Mutex::new(Workspace { stream, scratch: scratch.reachable_from(Device::Cuda(ordinal))? })))
    }

    /// # Safety
    /// `view` must lie inside `regions`.
    pub unsafe fn run(&self, regions: &[Region], view: &View, halt: &Halt) -> Result<Vec<u32>> {
        let mut sums = Vec::new();
        for band in view.bands() {
            let batch = (MAX_CELLS / band.bases().len()).min(MAX_SPANS);
            for first in band.spans().step_by(batch).take_while(|_| !halt.is_set()) {
                let spans = first..band.spans().end.min(first + batch as u32);
                // SAFETY: the caller's promise.
                let bytes = unsafe { self.launch(regions, band, spans)? };
                sums.extend(bytes.as_chunks().0.iter().map(|sum| u32::from_ne_bytes(*sum)));
            }
        }
        Ok(sums)
    }

    unsafe fn launch(&self, regions: &[Region], band: &Band, spans: Range<u32>) -> Result<Vec<u8>> {
        let Workspace { stream, scratch } = &*self.0.lock();
        let device = Device::Cuda(stream.gpu.ordinal);
        let bases =
            band.bases().iter().map(|base| Ok(regions[base.region].address_from(device)? + base.offset));
        let mut table = bases.collect::<Result<Vec<u64>>>()?;
        table.extend(
            spans.clone().map(|number| band.span(number)).flat_map(|span| [span.offset, span.tokens.into()]),
        );
        scratch.write(0, &Vec::from_iter(table.into_iter().flat_map(u64::to_ne_bytes)))?;

        let _current = stream.gpu.enter()?;
        let at = scratch.address_from(device)?;
        let buffers = band.bases().len();
        let axes = band.axes(1);
        let arguments = [
            at,
            at + TABLE_BYTES,
            buffers as u64,
            band.unit_bytes,
            band.token_axis as u64,
            axes[0].count.into(),
            axes[1].count.into(),
            axes[2].count.into(),
            axes[0].stride,
            axes[1].stride,
            axes[2].stride,
        ];
        // SAFETY: the kernel reads the band, which the caller vouches for, and writes a sum for each cell to the
        // scratch memory, which has room. We wait for it.
        unsafe {
            stream.gpu.sum_cells.launch(stream.raw(), (buffers * spans.len()) as u32, THREADS, arguments)?;
            cu!(cuStreamSynchronize(stream.raw()))?;
        }
        let mut sums = vec![0; 4 * buffers * spans.len()];
        scratch.read(TABLE_BYTES, &mut sums)?;
        Ok(sums)
    }
}
