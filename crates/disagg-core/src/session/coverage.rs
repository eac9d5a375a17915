//! Which parts of a request, or of a slice, have been accounted for.

use std::ops::Range;

use crate::planner::Area;
use crate::wire::Resumed;
use crate::{Result, ensure};

/// Neighbours merge, so only a very irregular order comes near this.
const MAX_PIECES: usize = Resumed::MAX_AREAS;

/// Disjoint areas.
#[derive(Debug, Default)]
pub(super) struct Coverage(Vec<Area>);

impl Coverage {
    /// Whether some token of `area` is covered.
    pub fn touches(&self, area: &Area) -> bool {
        self.0.iter().any(|piece| intersect(piece, area))
    }

    pub fn areas(&self) -> &[Area] {
        &self.0
    }

    /// Where the piece that covers a token ends.
    pub fn covered_to(&self, layer: u32, token: u32) -> Option<u32> {
        let piece =
            self.0.iter().find(|piece| piece.layers.contains(&layer) && piece.tokens.contains(&token));
        piece.map(|piece| piece.tokens.end)
    }

    pub fn check_room(&self) -> Result<()> {
        ensure!(
            self.0.len() < MAX_PIECES,
            Exhausted,
            "a request's slices leave more than {MAX_PIECES} separate pieces"
        );
        Ok(())
    }

    /// Adds an area that it does not [touch](Self::touches).
    pub fn add(&mut self, mut area: Area) -> Result<()> {
        self.check_room()?;
        while let Some((index, joined)) =
            self.0.iter().enumerate().find_map(|(index, piece)| Some((index, join(piece, &area)?)))
        {
            self.0.swap_remove(index);
            area = joined;
        }
        self.0.push(area);
        Ok(())
    }
}

/// The union of two areas, if they share a whole edge.
pub(super) fn join(a: &Area, b: &Area) -> Option<Area> {
    let adjoin = |a: &Range<u32>, b: &Range<u32>| {
        (a.end == b.start || b.end == a.start).then(|| a.start.min(b.start)..a.end.max(b.end))
    };
    if a.tokens == b.tokens {
        Some(Area { tokens: a.tokens.clone(), layers: adjoin(&a.layers, &b.layers)? })
    } else if a.layers == b.layers {
        Some(Area { tokens: adjoin(&a.tokens, &b.tokens)?, layers: a.layers.clone() })
    } else {
        None
    }
}

/// Whether two areas share a token of a layer.
pub(super) fn intersect(a: &Area, b: &Area) -> bool {
    overlap(&a.layers, &b.layers) && overlap(&a.tokens, &b.tokens)
}

fn overlap(a: &Range<u32>, b: &Range<u32>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The bytes of one slice that have arrived, in any order and any number of times.
#[derive(Debug, Default)]
pub(super) struct ByteRanges(Vec<Range<u64>>);

impl ByteRanges {
    pub fn add(&mut self, mut range: Range<u64>) -> Result<()> {
        self.0.retain(|other| {
            let apart = other.end < range.start || range.end < other.start;
            if !apart {
                range = range.start.min(other.start)..range.end.max(other.end);
            }
            apart
        });
        ensure!(self.0.len() < MAX_PIECES, Protocol, "a slice's chunks leave more than {MAX_PIECES} gaps");
        self.0.push(range);
        Ok(())
    }

    /// How many of the first bytes have all arrived.
    pub fn prefix(&self) -> u64 {
        self.0.iter().find(|range| range.start == 0).map_or(0, |range| range.end)
    }

    /// How many different bytes have arrived.
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_of_chunks_merge_into_one_area() {
        let mut coverage = Coverage::default();
        for chunk in 0..100 {
            for layer in [1, 0, 3, 2] {
                let area = Area { tokens: chunk * 8..chunk * 8 + 8, layers: layer..layer + 1 };
                assert!(!coverage.touches(&area));
                coverage.add(area.clone()).unwrap();
                assert!(coverage.touches(&area));
            }
        }
        assert_eq!(coverage.0, [Area { tokens: 0..800, layers: 0..4 }]);
    }

    #[test]
    fn repeated_bytes_do_not_make_up_for_missing_ones() {
        let mut ranges = ByteRanges::default();
        for (range, bytes) in [(20..30, 10), (0..10, 20), (0..10, 20), (5..15, 25), (15..20, 30)] {
            ranges.add(range).unwrap();
            assert_eq!(ranges.bytes(), bytes);
        }
    }
}
