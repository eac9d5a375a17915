//! The size of a launch in which each warp takes one item at a time.

const WARP: u32 = 32;
pub(super) const THREADS: u32 = 256;
/// Under a cap each block should fill its SM.
const CAPPED_THREADS: u32 = 1024;
const MAX_BLOCKS: u32 = 1 << 20;

pub(super) struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

impl Grid {
    pub fn new(items: u64, max_sms: Option<u32>) -> Self {
        let threads = if max_sms.is_some() { CAPPED_THREADS } else { THREADS };
        let most_blocks = max_sms.unwrap_or(MAX_BLOCKS).max(1);
        let blocks = items.div_ceil((threads / WARP).into()).clamp(1, most_blocks.into()) as u32;
        Self { blocks, threads }
    }
}
