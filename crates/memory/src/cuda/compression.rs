//! The chunks that one launch compresses or expands. The layout is that of the structs in `compression.cu`.

use disagg_core::Result;
use disagg_core::wire::compression::GROUP_BYTES;

use super::CudaStream;
use super::context::Kernel;
use super::grid::Grid;

const MAX_CHUNKS: usize = 32;

/// Where one chunk has its two forms, as the GPU addresses them. Both are aligned to 16 bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Forms {
    pub plain: u64,
    pub compressed: u64,
    /// A byte that the kernel sets to 1 if the chunk has no compressed form, or if what it is given is not one.
    pub is_refused: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Chunk {
    forms: Forms,
    len: u32,
    end_item: u32,
}

#[derive(Default)]
#[repr(C)]
struct Arguments {
    chunks: [Chunk; MAX_CHUNKS],
    items: u64,
}

#[derive(Default)]
pub(super) struct Conversions {
    arguments: Arguments,
    count: usize,
}

impl Conversions {
    pub fn is_full(&self) -> bool {
        self.count == MAX_CHUNKS
    }

    /// Adds a chunk whose plain form has `len` bytes. There must be room.
    pub fn push(&mut self, forms: Forms, len: u32) {
        self.arguments.items += u64::from(len.div_ceil(GROUP_BYTES as u32));
        self.arguments.chunks[self.count] = Chunk { forms, len, end_item: self.arguments.items as u32 };
        self.count += 1;
    }

    /// Queues one of the two kernels, unless there is no chunk.
    ///
    /// # Safety
    /// The GPU must be current, and each chunk's memory must stay valid until the stream has passed the launch.
    pub unsafe fn queue_on(
        &mut self,
        stream: &CudaStream,
        kernel: Kernel,
        max_sms: Option<u32>,
    ) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        let Grid { blocks, threads } = Grid::new(self.arguments.items, max_sms);
        // SAFETY: the caller's promise, and that is the one argument of either kernel.
        unsafe { kernel.launch_with(stream.raw(), blocks, threads, &mut [(&raw mut self.arguments).cast()]) }
    }
}
