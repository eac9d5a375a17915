//! Finds the buffers of a rank that share bytes.
//!
//! Two buffers of one layer group must never share bytes, since a request writes both. But layer groups may draw on one
//! pool, as those of a hybrid model do. A page of one group then overlaps one or more pages of the other group, which
//! is called its [`Neighbour`].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use num_integer::gcd;

use super::Description;
use crate::model::Buffer;
use crate::{Result, ensure, error};

/// Bounds the search for shared bytes. The layouts that engines use take a few steps for each buffer.
const MAX_STEPS: u64 = 1 << 26;

/// Which pages of another layer group lie in a page of this one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Neighbour {
    pub group: usize,
    our_stride: i128,
    their_stride: i128,
    /// Their page `m` overlaps our page `n` if `m × their_stride - n × our_stride` lies in these bounds.
    reach: Bounds,
}

/// The numbers from `least` to `most`, both included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Bounds {
    least: i128,
    most: i128,
}

impl Bounds {
    const ZERO: Self = Self { least: 0, most: 0 };
}

impl Neighbour {
    fn same_page_of(group: usize) -> Self {
        Self { group, our_stride: 1, their_stride: 1, reach: Bounds::ZERO }
    }

    fn between(ours: &Lattice, theirs: &Lattice) -> Self {
        let ahead = ours.start - theirs.start;
        Self {
            group: theirs.group,
            our_stride: ours.blocks.stride,
            their_stride: theirs.blocks.stride,
            reach: Bounds { least: ahead - theirs.block_extent() + 1, most: ahead + ours.block_extent() - 1 },
        }
    }

    /// Its pages that lie in our `page`. They may reach past its last.
    pub fn pages(&self, page: u32) -> Range<usize> {
        // The usual case needs no 128-bit division.
        if *self == Self::same_page_of(self.group) {
            return page as usize..page as usize + 1;
        }
        let start = i128::from(page) * self.our_stride;
        let found = multiples(self.their_stride, start + self.reach.least, start + self.reach.most);
        let clamp = |page: i128| page.clamp(0, u32::MAX.into()) as usize;
        clamp(*found.start())..clamp(found.end() + 1)
    }
}

/// Each layer group's neighbours, itself included. `region_starts` are the regions' addresses.
pub(super) fn neighbours(cache: &Description, region_starts: &[u64]) -> Result<Vec<Vec<Neighbour>>> {
    let groups = 0..cache.table().groups.len();
    let mut found: Vec<_> = groups.map(|group| BTreeSet::from([Neighbour::same_page_of(group)])).collect();
    let mut lattices = Lattice::all(cache, region_starts);
    lattices.sort_by_key(|lattice| lattice.start);
    let mut search = Search { steps: 0 };
    for cluster in clusters(&lattices) {
        for_each_near_pair(cluster, |a, b| {
            if !search.overlap(a, b, None)? {
                return Ok(());
            }
            let [first, second] = search.relate(a, b)?;
            found[a.group].insert(first);
            found[b.group].insert(second);
            Ok(())
        })?;
    }
    Ok(found.into_iter().map(Vec::from_iter).collect())
}

#[derive(Clone, Copy)]
struct Axis {
    stride: i128,
    count: i128,
}

impl Axis {
    fn span(self) -> i128 {
        self.stride * (self.count - 1)
    }
}

/// The bytes of one buffer: a part of a row at each step along each axis.
struct Lattice<'a> {
    buffer: &'a Buffer,
    group: usize,
    start: i128,
    part_bytes: i128,
    blocks: Axis,
    within_block: [Axis; 4],
}

impl<'a> Lattice<'a> {
    fn all(cache: &'a Description, region_starts: &[u64]) -> Vec<Self> {
        let axis = |stride: u64, count: u32| Axis { stride: stride.max(1).into(), count: count.into() };
        let mut lattices = Vec::new();
        for (buffer, placement, group) in cache.held() {
            let strides = placement.strides;
            let (tokens, sub_block_stride) = strides.sub_block.unwrap_or((group.block_tokens, 0));
            let parts = strides.parts_of(buffer.row_bytes());
            lattices.push(Self {
                buffer,
                group: placement.group,
                start: i128::from(region_starts[placement.region]) + i128::from(placement.offset),
                part_bytes: parts.bytes.into(),
                blocks: axis(strides.block, group.blocks),
                within_block: [
                    axis(sub_block_stride, group.block_tokens / tokens),
                    axis(strides.head, cache.holding().heads(buffer).len() as u32),
                    axis(strides.token, tokens),
                    axis(parts.stride, (buffer.row_bytes() / parts.bytes) as u32),
                ],
            });
        }
        lattices
    }

    /// From the first byte of a block to the end of its last.
    fn block_extent(&self) -> i128 {
        self.part_bytes + self.within_block.iter().map(|axis| axis.span()).sum::<i128>()
    }

    fn end(&self) -> i128 {
        self.start + self.blocks.span() + self.block_extent()
    }

    fn has_blocks_outermost(&self) -> bool {
        self.blocks.count == 1 || self.block_extent() <= self.blocks.stride
    }
}

/// Cuts lattices that are sorted by their starts wherever a gap lies between them.
fn clusters<'a, 'b>(sorted: &'a [Lattice<'b>]) -> Vec<&'a [Lattice<'b>]> {
    let mut end = i128::MIN;
    let mut clusters = Vec::new();
    let mut first = 0;
    for (index, lattice) in sorted.iter().enumerate() {
        if lattice.start >= end && index > 0 {
            clusters.push(&sorted[first..index]);
            first = index;
        }
        end = end.max(lattice.end());
    }
    clusters.push(&sorted[first..]);
    clusters
}

/// Visits every pair that may share a byte, and few others. Thousands of buffers can take turns in one slot, so
/// they are compared by where in a slot they lie.
fn for_each_near_pair(
    cluster: &[Lattice],
    mut visit: impl FnMut(&Lattice, &Lattice) -> Result<()>,
) -> Result<()> {
    let slot = cluster.iter().map(|lattice| lattice.blocks.stride).fold(0, gcd);
    let mut places: Vec<_> = cluster.iter().map(|lattice| (lattice.start % slot, lattice)).collect();
    places.sort_by_key(|(start, _)| *start);
    for (index, &(start, lattice)) in places.iter().enumerate() {
        let later = places[index + 1..].iter().copied();
        let in_next_slot = places[..index].iter().map(|&(start, other)| (start + slot, other));
        let end = start + lattice.block_extent();
        for (_, other) in later.chain(in_next_slot).take_while(|(start, _)| *start < end) {
            visit(lattice, other)?;
        }
    }
    Ok(())
}

/// `stride` times any number from `least` to `most`.
struct Term {
    stride: i128,
    least: i128,
    most: i128,
}

struct Search {
    steps: u64,
}

impl Search {
    /// For two buffers that share bytes: `b`'s group as a neighbour of `a`'s, and the reverse. It fails if they must
    /// not share bytes.
    fn relate(&mut self, a: &Lattice, b: &Lattice) -> Result<[Neighbour; 2]> {
        let shared = |rule: &str| error!(Invalid, "{} and {} share bytes; {rule}", a.buffer, b.buffer);
        if a.group == b.group {
            return Err(shared("each buffer of a layer group needs its own"));
        }
        if a.blocks.stride == b.blocks.stride {
            let is_shifted = self.overlap(a, b, Some(1..=a.blocks.count - 1))?
                || self.overlap(b, a, Some(1..=b.blocks.count - 1))?;
            if is_shifted {
                return Err(shared("layer groups may share a pool only if they number its pages alike"));
            }
            return Ok([b.group, a.group].map(Neighbour::same_page_of));
        }
        if !a.has_blocks_outermost() || !b.has_blocks_outermost() {
            return Err(shared(
                "pages of unequal size may share a pool only if blocks are the outermost axis",
            ));
        }
        Ok([Neighbour::between(a, b), Neighbour::between(b, a)])
    }

    /// Whether some byte lies in both buffers.
    ///
    /// `pages_ahead` is for buffers with equal block strides. With it, a byte counts only if its page number in `a`
    /// minus its page number in `b` lies in that range.
    fn overlap(
        &mut self,
        a: &Lattice,
        b: &Lattice,
        pages_ahead: Option<RangeInclusive<i128>>,
    ) -> Result<bool> {
        // Two parts overlap if the steps to one, minus the steps to the other, nearly make up the distance between the
        // buffers' starts. Steps of one size, forward in `a` and backward in `b`, make one term of that sum.
        let mut ranges = BTreeMap::<i128, Bounds>::new();
        let mut add = |stride: i128, least: i128, most: i128| {
            let range = ranges.entry(stride).or_default();
            range.least += least;
            range.most += most;
        };
        match pages_ahead {
            Some(ahead) if ahead.is_empty() => return Ok(false),
            Some(ahead) => add(a.blocks.stride, *ahead.start(), *ahead.end()),
            None => {
                add(a.blocks.stride, 0, a.blocks.count - 1);
                add(b.blocks.stride, 1 - b.blocks.count, 0);
            }
        }
        for (ours, theirs) in a.within_block.iter().zip(&b.within_block) {
            add(ours.stride, 0, ours.count - 1);
            add(theirs.stride, 1 - theirs.count, 0);
        }
        let largest_first = ranges.into_iter().rev().filter(|(_, range)| *range != Bounds::ZERO);
        let terms: Vec<_> =
            largest_first.map(|(stride, Bounds { least, most })| Term { stride, least, most }).collect();
        let apart = b.start - a.start;
        self.has_sum(&terms, apart - a.part_bytes + 1, apart + b.part_bytes - 1)
    }

    /// Whether the terms can add up to a number from `low` to `high`.
    fn has_sum(&mut self, terms: &[Term], low: i128, high: i128) -> Result<bool> {
        self.steps += 1;
        ensure!(
            self.steps <= MAX_STEPS,
            Invalid,
            "the buffers are interleaved too finely to prove that they share no bytes"
        );
        let Some((first, rest)) = terms.split_first() else { return Ok(low <= 0 && 0 <= high) };
        let unit = terms.iter().map(|term| term.stride).fold(0, gcd);
        if multiples(unit, low, high).is_empty() {
            return Ok(false);
        }
        let rest_least: i128 = rest.iter().map(|term| term.stride * term.least).sum();
        let rest_most: i128 = rest.iter().map(|term| term.stride * term.most).sum();
        let fitting = multiples(first.stride, low - rest_most, high - rest_least);
        for times in first.least.max(*fitting.start())..=first.most.min(*fitting.end()) {
            let taken = times * first.stride;
            if self.has_sum(rest, low - taken, high - taken)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The numbers whose product with `unit` lies from `low` to `high`.
fn multiples(unit: i128, low: i128, high: i128) -> RangeInclusive<i128> {
    -(-low).div_euclid(unit)..=high.div_euclid(unit)
}
