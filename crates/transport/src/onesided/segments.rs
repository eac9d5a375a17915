//! Says which registration holds a byte. A region may take many, and the two ends cut theirs differently.

use disagg_core::planner::Address;
use disagg_core::{Result, error};
use serde::{Deserialize, Serialize};

/// Registered memory, or what stands for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment<T> {
    /// The region that it is a part of.
    pub region: usize,
    /// Where it starts in that region.
    pub offset: u64,
    /// Its size in bytes.
    pub len: u64,
    /// What the library knows it by.
    pub handle: T,
}

/// Where a byte lies.
#[derive(Debug, PartialEq, Eq)]
pub struct Found<'a, T> {
    /// The handle of its segment.
    pub handle: &'a T,
    /// Its distance from the segment's start.
    pub offset: u64,
    /// The bytes from it to the segment's end.
    pub room: u64,
}

impl<T> Segment<T> {
    /// The same memory, known by another handle.
    pub fn with<U>(&self, handle: U) -> Segment<U> {
        Segment { region: self.region, offset: self.offset, len: self.len, handle }
    }
}

/// Finds the segment that holds the byte at an address.
///
/// The table should be sorted. If a peer's is not, this still answers only with a segment that has the byte.
///
/// # Errors
/// If no segment has the byte.
pub fn find_segment<T>(table: &[Segment<T>], Address { region, offset }: Address) -> Result<Found<'_, T>> {
    let starting_before =
        table.partition_point(|segment| (segment.region, segment.offset) <= (region, offset));
    if let Some(segment) = table[..starting_before].last()
        && segment.region == region
        && let Some(inside) = offset.checked_sub(segment.offset)
        && inside < segment.len
    {
        return Ok(Found { handle: &segment.handle, offset: inside, room: segment.len - inside });
    }
    Err(error!(Protocol, "byte {offset} of region {region} is not registered"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_is_found_in_its_segment_or_not_at_all() {
        let table = [(0, 0, 10, 'a'), (0, 10, 5, 'b'), (0, 20, 0, 'c'), (2, 4, u64::MAX, 'd')]
            .map(|(region, offset, len, handle)| Segment { region, offset, len, handle });
        let find = |region, offset| {
            let found = find_segment(&table, Address { region, offset }).ok()?;
            Some((*found.handle, found.offset, found.room))
        };
        assert_eq!([find(0, 0), find(0, 9), find(0, 10)], [('a', 0, 10), ('a', 9, 1), ('b', 0, 5)].map(Some));
        assert_eq!(find(2, u64::MAX), Some(('d', u64::MAX - 4, 4)));
        assert_eq!([find(0, 15), find(0, 20), find(1, 0), find(2, 3), find(usize::MAX, 0)], [None; 5]);
    }
}
