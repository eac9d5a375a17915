//! One pair's copies, worked out once per connection.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use super::shape::{DESTINATION, Paging, SOURCE, Shape};
use super::{Address, Area, Band, Pair, Side, Span, View, Wanted, walk};
use crate::cache::{BlockList, Description, Placement};
use crate::model::{Buffer, LifeCycle};
use crate::topology::Split;
use crate::{Error, Result, ensure, error};

/// Over all bands of one request: 128 bands of a million tokens in blocks of 16.
const MAX_SPANS: u64 = 8 << 20;

/// What one context rank copies to one generation rank, for any request.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    bands: Vec<Template>,
}

/// A band before any request has given it tokens.
#[derive(Clone, Debug)]
struct Template {
    shape: Shape,
    /// The layer of each buffer, ascending.
    layers: Vec<u32>,
    bases: [Vec<Address>; 2],
}

impl Plan {
    /// Plans `pair`. `names` are what a refusal calls the two ranks.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch), with the field and both values, for a difference that
    /// cannot be converted.
    pub fn new(pair: &Pair, sender: &Description, receiver: &Description, names: [&str; 2]) -> Result<Self> {
        sender.model().check_same(receiver.model(), names)?;
        let mut plan = Self::default();
        for share in &pair.shares {
            let buffer = sender.model().buffers().get(share.buffer);
            let buffer =
                buffer.ok_or_else(|| error!(Protocol, "{} routed a buffer that it lacks", names[SOURCE]))?;
            let [from, to] = [sender, receiver].map(|rank| locate(rank, buffer, &share.heads));
            let ((from, source, source_base), (to, destination, destination_base)) = (from?, to?);
            check_convertible(buffer, [from, to], [source, destination], names)?;
            let shape = Shape {
                life: buffer.life,
                heads: share.heads.len() as u32,
                row_bytes: buffer.row_bytes(),
                opaque: from.opaque,
                sides: [source, destination],
            };
            let band = plan.bands.iter().position(|band| band.shape == shape).unwrap_or_else(|| {
                plan.bands.push(Template { shape, layers: Vec::new(), bases: Default::default() });
                plan.bands.len() - 1
            });
            plan.bands[band].layers.push(buffer.layer);
            plan.bands[band].bases[SOURCE].push(source_base);
            plan.bands[band].bases[DESTINATION].push(destination_base);
        }
        Ok(plan)
    }

    /// Also moves the blocks that fall to the receiver's fellow context-parallel ranks, in these groups of its.
    ///
    /// # Errors
    /// If the sender has only some of those blocks itself, since the ranks that have the rest may not be asked.
    pub(crate) fn keep_whole(&mut self, groups: &[usize]) -> Result<()> {
        for Template { shape, layers, .. } in &mut self.bands {
            let [source, destination] = &mut shape.sides;
            if groups.contains(&destination.group) {
                ensure!(
                    source.held == Split::WHOLE,
                    Invalid,
                    "the grant has pages for the other context-parallel ranks' blocks of layer {}, which the context \
                     side deals out too; make them holes, or declare the layer with the holding's keep_whole",
                    layers[0]
                );
                destination.held = Split::WHOLE;
            }
        }
        Ok(())
    }

    /// Whether the pair never moves a byte.
    pub fn is_empty(&self) -> bool {
        self.bands.is_empty()
    }

    /// The bytes that `area` moves. Those of disjoint areas add up to those of their union.
    pub fn bytes(&self, wanted: Wanted, area: &Area) -> u64 {
        let bytes = self.bands.iter().map(|band| {
            let tokens = band.shape.tokens(wanted, area);
            (tokens * u64::from(band.shape.heads))
                .saturating_mul(band.buffers(area).len() as u64 * band.shape.row_bytes)
        });
        bytes.fold(0, u64::saturating_add)
    }

    /// Where the bytes of `area` are, in the sender's `blocks`.
    ///
    /// # Errors
    /// [`Missing`](crate::ErrorKind::Missing), with the layer and block, if a wanted block is a hole.
    pub fn source(&self, wanted: Wanted, area: &Area, blocks: &[BlockList]) -> Result<View> {
        self.view(SOURCE, wanted, area, blocks)
    }

    /// Where the bytes of `area` go, in the receiver's `blocks`.
    ///
    /// # Errors
    /// As for [`source`](Self::source).
    pub fn destination(&self, wanted: Wanted, area: &Area, blocks: &[BlockList]) -> Result<View> {
        self.view(DESTINATION, wanted, area, blocks)
    }

    /// The pair's share of the receiver's wanted blocks, counted whole: its bytes, and the contiguous runs
    /// that they make if no two blocks are adjacent.
    pub fn nominal_traffic(&self, wanted: Wanted) -> (u64, u64) {
        let (mut bytes, mut fragments) = (0_u64, 0_u64);
        for template in &self.bands {
            let Shape { life, sides, .. } = &template.shape;
            let block = sides[DESTINATION].block_tokens;
            // Spans of one length have equally many runs, so each length is walked once.
            let mut lengths = BTreeMap::<usize, u64>::new();
            for ordinal in wanted.ordinals(*life, block) {
                template
                    .shape
                    .cut(ordinal * block..(ordinal + 1) * block)
                    .for_each(|span| *lengths.entry(span.tokens.len()).or_default() += 1);
            }
            for (tokens, count) in lengths {
                let [from, to] = [SOURCE, DESTINATION].map(|side| {
                    let spans = vec![Span { offset: 0, tokens_before: 0, tokens: tokens as u32 }];
                    let mut view = View::default();
                    template
                        .push_band(&mut view, side, 0..template.layers.len(), spans)
                        .map(|()| view)
                        .unwrap_or_default()
                });
                bytes = bytes.saturating_add(from.len().saturating_mul(count));
                let _ = walk(Side::Pages(&from), Side::Pages(&to), 0..from.len(), |_| {
                    fragments = fragments.saturating_add(count);
                    ControlFlow::Continue(())
                });
            }
        }
        (bytes, fragments)
    }

    /// Bounds the time and the memory of a request's views, which a peer's block sizes and strides multiply.
    pub(crate) fn check_size(&self, wanted: Wanted) -> Result<()> {
        let spans: u64 = self.bands.iter().map(|band| band.shape.cuts(wanted)).sum();
        ensure!(
            spans <= MAX_SPANS,
            Invalid,
            "the request falls into {spans} runs of tokens, over the limit of {MAX_SPANS}; use larger blocks"
        );
        Ok(())
    }

    /// Names the first wanted block that is not covered. `covered_to(layer, token)` is the end of some covered
    /// tokens that include this one.
    pub(crate) fn first_gap(
        &self,
        wanted: Wanted,
        covered_to: impl Fn(u32, u32) -> Option<u32>,
    ) -> Option<Error> {
        self.bands.iter().find_map(|Template { shape, layers, .. }| {
            layers.iter().find_map(|&layer| {
                if shape.life == LifeCycle::PerRequest {
                    return covered_to(layer, wanted.prompt_tokens - 1).is_none().then(|| not_held(layer, 0));
                }
                let mut rest = Area::ALL;
                loop {
                    let token = shape.spans(wanted, &rest).next()?.tokens.start.max(rest.tokens.start);
                    match covered_to(layer, token) {
                        Some(end) => rest.tokens.start = end,
                        None => return Some(not_held(layer, token / shape.sides[SOURCE].block_tokens)),
                    }
                }
            })
        })
    }

    /// The layer and the receiver's block ordinal of one of the [cells](View::cells) of `area`.
    pub(crate) fn locate_cell(&self, wanted: Wanted, area: &Area, cell: usize) -> Option<(u32, u32)> {
        let mut cells = self.bands.iter().flat_map(|band| {
            let layers = &band.layers[band.buffers(area)];
            let spans = band.shape.spans(wanted, area);
            spans.flat_map(|span| layers.iter().map(move |&layer| (layer, span.places[DESTINATION].0)))
        });
        cells.nth(cell)
    }

    fn view(&self, side: usize, wanted: Wanted, area: &Area, blocks: &[BlockList]) -> Result<View> {
        let mut view = View::default();
        for template @ Template { shape, layers, .. } in &self.bands {
            let buffers = template.buffers(area);
            let Some(&layer) = layers[buffers.clone()].first() else { continue };
            let list = blocks.get(shape.sides[side].group).map_or(&[][..], Vec::as_slice);
            let spans = shape.locate(side, wanted, area, list).map_err(|ordinal| not_held(layer, ordinal))?;
            template.push_band(&mut view, side, buffers, spans)?;
        }
        Ok(view)
    }
}

impl Template {
    fn buffers(&self, area: &Area) -> Range<usize> {
        let first = self.layers.partition_point(|&layer| layer < area.layers.start);
        first..first.max(self.layers.partition_point(|&layer| layer < area.layers.end))
    }

    /// Appends one side of these buffers and spans to `view`, unless they are empty.
    fn push_band(&self, view: &mut View, side: usize, buffers: Range<usize>, spans: Vec<Span>) -> Result<()> {
        let Some(tokens) = spans.last().map(|last| last.tokens_before + last.tokens) else { return Ok(()) };
        let (strides, written) = (self.shape.sides[side].strides, self.shape.sides[DESTINATION].strides);
        let mut band = Band {
            packed: view.len()..view.len(),
            heads: self.shape.heads,
            row_bytes: self.shape.row_bytes,
            // The receiver's order, since scattered writes cost more than scattered reads.
            token_major: written.token > written.head,
            head_stride: strides.head,
            token_stride: strides.token,
            bases: self.bases[side][buffers].to_vec(),
            spans,
        };
        let end =
            band.token_bytes().checked_mul(tokens.into()).and_then(|bytes| bytes.checked_add(view.len()));
        band.packed.end = end.ok_or_else(|| error!(Invalid, "a slice has more than 2^64 bytes"))?;
        view.push(band);
        Ok(())
    }
}

fn not_held(layer: u32, ordinal: u32) -> Error {
    error!(Missing, "block {ordinal} of layer {layer} is wanted, but was not offered")
}

fn locate<'a>(
    rank: &'a Description,
    buffer: &Buffer,
    heads: &Range<u32>,
) -> Result<(&'a Placement, Paging, Address)> {
    let held = rank.holding().heads(buffer);
    let placement = rank
        .placement(buffer.layer, &buffer.role)
        .filter(|_| held.start <= heads.start && heads.end <= held.end);
    let placement = placement.ok_or_else(|| {
        error!(Protocol, "a rank does not hold the heads of {buffer} that its roster lists")
    })?;
    let group = rank.table().groups[placement.group];
    let paging = Paging {
        group: placement.group,
        block_tokens: group.block_tokens,
        blocks: group.blocks,
        held: rank.holding().blocks_of(buffer),
        strides: placement.strides,
    };
    Ok((
        placement,
        paging,
        Address { region: placement.region, offset: placement.address(0, heads.start - held.start, 0) },
    ))
}

fn check_convertible(
    buffer: &Buffer,
    [from, to]: [&Placement; 2],
    paging: [Paging; 2],
    names: [&str; 2],
) -> Result<()> {
    let [sender, receiver] = names;
    // Values without a scale are read as they are, which is a scale of 1.
    if from.scale.unwrap_or(1.0) != to.scale.unwrap_or(1.0) {
        let [a, b] =
            [from, to].map(|side| side.scale.map_or("not given".to_owned(), |scale| scale.to_string()));
        return Err(error!(
            Mismatch,
            "the scale of {buffer} is {a} on {sender} and {b} on {receiver}; load and register the same scales"
        ));
    }
    let [a, b] = [from, to].map(|placement| if placement.opaque { "opaque" } else { "strided" });
    ensure!(
        a == b,
        Mismatch,
        "the layout of {buffer} is {a} on {sender} and {b} on {receiver}; use the same attention kernel"
    );
    let [a, b] = paging.map(|side| side.unit());
    ensure!(
        !from.opaque || a == b,
        Mismatch,
        "the block size of {buffer} is {a} on {sender} and {b} on {receiver}; opaque blocks must be equal"
    );
    Ok(())
}
