//! Says which registration holds a byte. A region may take many, and the two ends cut theirs differently.

use disagg_core::planner::{Address, Run};
use disagg_core::{Result, error};
use serde::{Deserialize, Serialize};

/// The ring counts as a region, after any pool.
pub const RING: usize = u32::MAX as usize;

/// Bytes that go to the same place in the peer's ring.
pub fn in_ring(offset: u64, len: u64) -> Run {
    let start = Address { region: RING, offset };
    Run { from: start, to: start, len }
}

/// Registered memory, or what stands for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment<T> {
    pub region: usize,
    pub offset: u64,
    pub len: u64,
    pub handle: T,
}

impl<T> Segment<T> {
    pub fn with<U>(&self, handle: U) -> Segment<U> {
        Segment { region: self.region, offset: self.offset, len: self.len, handle }
    }
}

/// The handle of the segment that holds `address`, the offset in it, and the bytes from there to its end.
///
/// The table should be sorted. If a peer's is not, this still answers only with a segment that has the byte.
pub fn find<T: Copy>(table: &[Segment<T>], Address { region, offset }: Address) -> Result<(T, u64, u64)> {
    let before =
        &table[..table.partition_point(|segment| (segment.region, segment.offset) <= (region, offset))];
    let found = before.last().filter(|segment| segment.region == region).and_then(|segment| {
        let inside = offset.checked_sub(segment.offset).filter(|&inside| inside < segment.len)?;
        Some((segment.handle, inside, segment.len - inside))
    });
    found.ok_or_else(|| error!(Protocol, "byte {offset} of region {region} is not registered"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_is_found_in_its_segment_or_not_at_all() {
        let table = [(0, 0, 10, 'a'), (0, 10, 5, 'b'), (0, 20, 0, 'c'), (2, 4, u64::MAX, 'd')]
            .map(|(region, offset, len, handle)| Segment { region, offset, len, handle });
        let find = |region, offset| find(&table, Address { region, offset }).ok();
        assert_eq!([find(0, 0), find(0, 9), find(0, 10)], [('a', 0, 10), ('a', 9, 1), ('b', 0, 5)].map(Some));
        assert_eq!(find(2, u64::MAX), Some(('d', u64::MAX - 4, 4)));
        assert_eq!([find(0, 15), find(0, 20), find(1, 0), find(2, 3), find(RING, 0)], [None; 5]);
    }
}
