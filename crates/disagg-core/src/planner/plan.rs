//! One pair's copies, worked out once per connection.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use num_integer::gcd;

use super::shape::{DESTINATION, Paging, SOURCE, Shape};
use super::{Address, Area, Band, Pair, Pattern, Side, View, Wanted, walk};
use crate::cache::{Blocks, Description, Placement};
use crate::model::{Buffer, LifeCycle, MAX_BUFFERS};
use crate::topology::Split;
use crate::{Error, Result, Unique, ensure, error};

/// Over all bands of one request: 128 bands of a million tokens in blocks of 16.
const MAX_SPANS: u64 = 8 << 20;

/// What one context rank copies to one generation rank, for any request.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    templates: Vec<Arc<Template>>,
    /// For each side and region, where the last of its buffers ends.
    reach: [Arc<[u64]>; 2],
}

/// A band before any request has given it tokens and blocks.
#[derive(Clone, Debug)]
pub(super) struct Template {
    pub shape: Shape,
    pub pattern: Pattern,
    /// The layer of each buffer, ascending.
    layers: Vec<u32>,
    pub bases: [Vec<Address>; 2],
    pub bases_keys: [Unique; 2],
}

impl Plan {
    /// Plans `pair`. `names` are what a refusal calls the two ranks.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch), with the field and both values, for a difference that
    /// cannot be converted.
    pub fn new(pair: &Pair, sender: &Description, receiver: &Description, names: [&str; 2]) -> Result<Self> {
        sender.model().check_same(receiver.model(), names)?;
        let mut templates = Vec::<Template>::new();
        let mut effort = 0;
        let mut buffers = 0;
        for share in &pair.shares {
            let buffer = sender.model().buffers().get(share.buffer);
            let buffer =
                buffer.ok_or_else(|| error!(Protocol, "{} routed a buffer that it lacks", names[SOURCE]))?;
            let from = Located::find(sender, buffer, &share.heads)?;
            let to = Located::find(receiver, buffer, &share.heads)?;
            let sides = [from.paging, to.paging];
            check_convertible(buffer, [from.placement, to.placement], sides, names)?;
            let row_bytes = strip_bytes(buffer.row_bytes(), sides);
            buffers += buffer.row_bytes() / row_bytes;
            ensure!(
                buffers <= MAX_BUFFERS as u64,
                Mismatch,
                "{} and {} cut the rows of {buffer} into unlike parts, which are too many; use one layout for it",
                names[SOURCE],
                names[DESTINATION]
            );
            let shape = Shape {
                life: buffer.life,
                heads: share.heads.len() as u32,
                row_bytes,
                opaque: from.placement.opaque,
                sides: sides.map(|side| side.for_rows_of(row_bytes)),
            };
            let index = match templates.iter().position(|template| template.shape == shape) {
                Some(index) => index,
                None => {
                    let pattern = Pattern::new(&sides, &mut effort)?;
                    templates.push(Template {
                        shape,
                        pattern,
                        layers: Vec::new(),
                        bases: Default::default(),
                        bases_keys: Default::default(),
                    });
                    templates.len() - 1
                }
            };
            for first_byte in (0..buffer.row_bytes()).step_by(row_bytes as usize) {
                templates[index].layers.push(buffer.layer);
                templates[index].bases[SOURCE].push(from.base_of(first_byte));
                templates[index].bases[DESTINATION].push(to.base_of(first_byte));
            }
        }
        let reach = [SOURCE, DESTINATION].map(|side| reach(&templates, side));
        Ok(Self { templates: templates.into_iter().map(Arc::new).collect(), reach })
    }

    /// Makes the plan move every block of these layer groups of the receiver, even the blocks that context
    /// parallelism gives to its other ranks.
    ///
    /// # Errors
    /// If the sender has only some of those blocks itself, since the ranks that have the rest may not be asked.
    pub(crate) fn keep_whole(&mut self, groups: &[usize]) -> Result<()> {
        let mut effort = 0;
        for template in &mut self.templates {
            if !groups.contains(&template.shape.sides[DESTINATION].group) {
                continue;
            }
            ensure!(
                template.shape.sides[SOURCE].held == Split::WHOLE,
                Invalid,
                "the grant has pages for the other context-parallel ranks' blocks of layer {}, which the context \
                 side deals out too; make them holes, or declare the layer with the holding's keep_whole",
                template.layers[0]
            );
            let template = Arc::make_mut(template);
            template.shape.sides[DESTINATION].held = Split::WHOLE;
            template.pattern = Pattern::new(&template.shape.sides, &mut effort)?;
        }
        Ok(())
    }

    /// Whether the pair never moves a byte.
    pub fn is_empty(&self) -> bool {
        self.templates.is_empty()
    }

    /// The bytes that `area` moves. Those of disjoint areas add up to those of their union.
    pub fn bytes(&self, wanted: Wanted, area: &Area) -> u64 {
        let bytes = self.templates.iter().map(|template| {
            let Template { shape, pattern, .. } = &**template;
            let tokens: u32 = shape.ranges(wanted, area).iter().map(|tokens| pattern.count(tokens)).sum();
            let rows = u64::from(tokens) * u64::from(shape.heads);
            rows.saturating_mul(template.buffers(area).len() as u64 * shape.row_bytes)
        });
        bytes.fold(0, u64::saturating_add)
    }

    /// Where the bytes of `area` are, in the sender's `blocks`.
    ///
    /// # Errors
    /// [`Missing`](crate::ErrorKind::Missing), with the layer and block, if a wanted block is a hole.
    pub fn source(&self, wanted: Wanted, area: &Area, blocks: &Blocks) -> Result<View> {
        self.view(SOURCE, wanted, area, blocks)
    }

    /// Where the bytes of `area` go, in the receiver's `blocks`.
    ///
    /// # Errors
    /// As for [`source`](Self::source).
    pub fn destination(&self, wanted: Wanted, area: &Area, blocks: &Blocks) -> Result<View> {
        self.view(DESTINATION, wanted, area, blocks)
    }

    /// The pair's share of the receiver's wanted blocks, counted whole: its bytes, and the contiguous runs
    /// that they make if no two blocks are adjacent.
    pub fn nominal_traffic(&self, wanted: Wanted) -> (u64, u64) {
        let mut bytes = 0_u64;
        let mut fragments = 0_u64;
        for template in &self.templates {
            for EqualSpans { example, count } in template.spans_by_length(wanted) {
                let [from, to] = [SOURCE, DESTINATION].map(|side| {
                    let buffers = 0..template.layers.len();
                    let band = Band::new(template, side, buffers, example.clone(), &Blocks::default(), 0);
                    View { bands: band.into_iter().collect(), ..View::default() }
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

    /// Bounds the time that a request's copies take, which a peer's block sizes and strides multiply.
    pub(crate) fn check_size(&self, wanted: Wanted) -> Result<()> {
        let spans_of = |Template { shape, pattern, .. }: &Template| {
            shape.ranges(wanted, &Area::ALL).map(|tokens| pattern.spans(&tokens).len() as u64)
        };
        let spans: u64 = self.templates.iter().flat_map(|template| spans_of(template)).sum();
        ensure!(
            spans <= MAX_SPANS,
            Invalid,
            "the request falls into {spans} runs of tokens, over the limit of {MAX_SPANS}; use larger blocks"
        );
        Ok(())
    }

    /// Refuses a prefix of a longer prompt, if the cache of that no longer has what the prefix needs.
    pub(crate) fn check_prefix(&self, wanted: Wanted, prompt_tokens: u32) -> Result<()> {
        for Template { shape, layers, .. } in self.templates.iter().map(|template| &**template) {
            ensure!(
                wanted.is_kept_until(prompt_tokens, shape.life, shape.sides[DESTINATION].block_tokens),
                Missing,
                "layer {} has {}, which has moved on from token {}; take all {prompt_tokens} tokens or none",
                layers[0],
                shape.life,
                wanted.prompt_tokens
            );
        }
        Ok(())
    }

    /// Names the first wanted block that is not covered. `covered_to(layer, token)` gives the end of a run of covered
    /// tokens that includes `token`, or `None` if `token` is not covered.
    pub(crate) fn first_gap(
        &self,
        wanted: Wanted,
        covered_to: impl Fn(u32, u32) -> Option<u32>,
    ) -> Option<Error> {
        self.templates.iter().find_map(|template| {
            let Template { shape, layers, .. } = &**template;
            layers.iter().find_map(|&layer| {
                if shape.life == LifeCycle::PerRequest {
                    // Per-request state goes with the prompt's last token.
                    return match covered_to(layer, wanted.prompt_tokens - 1) {
                        Some(_) => None,
                        None => Some(not_held(layer, 0)),
                    };
                }
                let mut rest = Area::ALL;
                loop {
                    let row = template
                        .spans(wanted, &rest)
                        .next()?
                        .start
                        .max(shape.life.rows_after(rest.tokens.start));
                    match covered_to(layer, shape.life.last_token_of(row)) {
                        Some(end) => rest.tokens.start = end,
                        None => return Some(not_held(layer, row / shape.sides[SOURCE].block_tokens)),
                    }
                }
            })
        })
    }

    /// The layer and the receiver's block ordinal of one of the [cells](View::cells) of `area`.
    pub(crate) fn locate_cell(&self, wanted: Wanted, area: &Area, cell: usize) -> Option<(u32, u32)> {
        let mut cells = self.templates.iter().flat_map(|template| {
            let layers = &template.layers[template.buffers(area)];
            let block_tokens = template.shape.sides[DESTINATION].block_tokens;
            let spans = template.spans(wanted, area);
            spans.flat_map(move |span| layers.iter().map(move |&layer| (layer, span.start / block_tokens)))
        });
        cells.nth(cell)
    }

    fn view(&self, side: usize, wanted: Wanted, area: &Area, blocks: &Blocks) -> Result<View> {
        wanted.check()?;
        let mut view = View { bands: Vec::new(), reach: self.reach[side].clone() };
        for template in &self.templates {
            let buffers = template.buffers(area);
            let Some(&layer) = template.layers[buffers.clone()].first() else { continue };
            // The view's reach holds only for ids that exist.
            let Paging { group, blocks: count, .. } = template.shape.sides[side];
            blocks.check_ids(group, count)?;
            for tokens in template.shape.ranges(wanted, area) {
                if template.pattern.count(&tokens) == 0 {
                    continue;
                }
                let band = Band::new(template, side, buffers.clone(), tokens, blocks, view.len())?;
                if let Some(ordinal) = band.first_hole() {
                    return Err(not_held(layer, ordinal));
                }
                view.bands.push(band);
            }
        }
        Ok(view)
    }
}

/// Spans of one length, which have equally many runs.
struct EqualSpans {
    example: Range<u32>,
    count: u64,
}

impl Template {
    fn buffers(&self, area: &Area) -> Range<usize> {
        let first = self.layers.partition_point(|&layer| layer < area.layers.start);
        first..first.max(self.layers.partition_point(|&layer| layer < area.layers.end))
    }

    /// The tokens of `area` that this pair moves, a span at a time.
    fn spans(&self, wanted: Wanted, area: &Area) -> impl Iterator<Item = Range<u32>> {
        self.shape.ranges(wanted, area).into_iter().flat_map(|tokens| self.pattern.split(tokens))
    }

    /// The spans of the receiver's wanted blocks, taken whole.
    fn spans_by_length(&self, wanted: Wanted) -> impl Iterator<Item = EqualSpans> {
        let block = self.shape.sides[DESTINATION].block_tokens;
        let mut lengths = BTreeMap::new();
        for ordinal in wanted.ordinals(self.shape.life, block) {
            for span in self.pattern.split(ordinal * block..(ordinal + 1) * block) {
                lengths.entry(span.len()).or_insert(EqualSpans { example: span, count: 0 }).count += 1;
            }
        }
        lengths.into_values()
    }
}

/// For each region of one side, where the last of the templates' buffers ends.
fn reach(templates: &[Template], side: usize) -> Arc<[u64]> {
    let mut reach = Vec::new();
    for Template { shape, bases, .. } in templates {
        for base in &bases[side] {
            reach.resize(reach.len().max(base.region + 1), 0);
            reach[base.region] = reach[base.region].max(base.offset + shape.reach(side));
        }
    }
    reach.into()
}

fn not_held(layer: u32, ordinal: u32) -> Error {
    error!(Missing, "block {ordinal} of layer {layer} is wanted, but was not offered")
}

/// Where one rank keeps the heads of a buffer that move.
struct Located<'a> {
    placement: &'a Placement,
    paging: Paging,
    base: Address,
}

impl<'a> Located<'a> {
    fn find(rank: &'a Description, buffer: &Buffer, heads: &Range<u32>) -> Result<Self> {
        let held = rank.holding().heads(buffer);
        let is_held = held.start <= heads.start && heads.end <= held.end;
        let placement = match rank.placement(buffer.layer, &buffer.role) {
            Some(placement) if is_held => placement,
            _ => {
                return Err(error!(
                    Protocol,
                    "a rank does not hold the heads of {buffer} that its roster lists"
                ));
            }
        };
        let group = rank.table().groups[placement.group];
        let paging = Paging {
            group: placement.group,
            block_tokens: group.block_tokens,
            blocks: group.blocks,
            held: rank.holding().blocks_of(buffer),
            strides: placement.strides,
        };
        let base =
            Address { region: placement.region, offset: placement.address(0, heads.start - held.start, 0) };
        Ok(Self { placement, paging, base })
    }

    /// The base of a strip that starts at this byte of each row.
    fn base_of(&self, first_byte: u64) -> Address {
        Address { offset: self.base.offset + self.paging.strides.byte_offset(first_byte), ..self.base }
    }
}

/// A band steps through a row in parts of one size. So if the two sides have parts of unlike sizes, the buffer is
/// planned as several *strips*, each of so many bytes of every row that it is contiguous on at least one side.
fn strip_bytes(row_bytes: u64, sides: [Paging; 2]) -> u64 {
    let [Some(from), Some(to)] = sides.map(|side| side.strides.parts) else { return row_bytes };
    let smaller = from.bytes.min(to.bytes);
    let larger = from.bytes.max(to.bytes);
    if smaller == larger {
        row_bytes
    } else if larger.is_multiple_of(smaller) {
        larger
    } else {
        gcd(smaller, larger)
    }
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
