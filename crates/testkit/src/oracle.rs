//! Says, row by row, what a sender's pages hold and what a receiver's must.
//!
//! It shares no code with the planner: it has its own address arithmetic, and its own statement of which
//! tokens are wanted. It works on images, one `Vec<u8>` per region, or on the regions themselves.

use std::ops::Range;

use disagg_core::cache::{Description, LayerGroup, Pages, Placement};
use disagg_core::model::{Buffer, LifeCycle};
use disagg_core::planner::{Area, Wanted};
use disagg_memory::Region;

/// What a receiver's memory starts as. No content has this byte.
pub const MARKER: u8 = 0xff;
/// What a sender's memory starts as, so that even copied padding shows. No content has this byte.
pub const STALE: u8 = 0xfe;
/// A buffer whose role starts with this holds bf16 values with close exponents, as a real cache does.
pub const COMPRESSIBLE: &str = "compressible_";

/// One request on one rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Requests with different ids have different content.
    pub id: u64,
    /// Its pages on this rank.
    pub pages: Pages,
    /// The prompt's length, and the prefix that the receiver has.
    pub wanted: Wanted,
    /// Whether it must have arrived. If not, its wanted blocks may hold anything.
    pub finished: bool,
}

impl Request {
    /// A request for all the tokens that `pages` are for.
    pub fn new(id: u64, pages: Pages) -> Self {
        Self { id, wanted: Wanted::all(pages.tokens()), pages, finished: true }
    }

    /// Sets the prompt's length and the cached prefix.
    #[must_use]
    pub fn wanting(self, wanted: Wanted) -> Self {
        Self { wanted, ..self }
    }

    /// Marks a request that failed, or is still on its way.
    #[must_use]
    pub fn unfinished(self) -> Self {
        Self { finished: false, ..self }
    }
}

/// One token of one head, or one part of it, in a block that has a wanted token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row<'a> {
    /// Its layer and role.
    pub buffer: &'a Buffer,
    /// Its head, numbered in the whole model.
    pub head: u32,
    /// Its position in the prompt; 0 for per-request state.
    pub token: u32,
    /// The region that it lies in.
    pub region: usize,
    /// Where it lies there.
    pub bytes: Range<usize>,
    /// Whether it must arrive. The rest of its block is unspecified.
    pub wanted: bool,
    /// The bytes of the row in its earlier parts.
    pub skipped: u64,
}

impl Row<'_> {
    /// What it holds in `request`.
    pub fn content(&self, request: u64) -> impl Iterator<Item = u8> + use<> {
        content_from(request, self.buffer, self.head, self.token, self.skipped).take(self.bytes.len())
    }
}

/// The bytes of one row, without end. `head` is numbered in the whole model.
pub fn content(request: u64, buffer: &Buffer, head: u32, token: u32) -> impl Iterator<Item = u8> + use<> {
    content_from(request, buffer, head, token, 0)
}

fn content_from(
    request: u64,
    buffer: &Buffer,
    head: u32,
    token: u32,
    first: u64,
) -> impl Iterator<Item = u8> + use<> {
    let role = buffer.role.as_str().bytes().fold(0, |hash: u64, byte| hash.rotate_left(7) ^ u64::from(byte));
    let row = [role, buffer.layer.into(), head.into(), token.into()]
        .into_iter()
        .fold(mix(request), |hash, part| mix(hash ^ part));
    let is_compressible = buffer.role.as_str().starts_with(COMPRESSIBLE);
    (first..).map(move |at| {
        let byte = (mix(row ^ at) % u64::from(STALE)) as u8;
        // A value's second byte has its sign and the seven high bits of its exponent.
        if is_compressible && at % 2 == 1 { byte & 0x83 } else { byte }
    })
}

/// Whether a receiver with blocks of `block_tokens` wants `token` of a buffer with this life cycle.
pub fn is_wanted(life: LifeCycle, wanted: Wanted, block_tokens: u32, token: u32) -> bool {
    let cached = token / block_tokens < wanted.cached_tokens / tokens_in_a_row(life) / block_tokens;
    life == LifeCycle::PerRequest || (is_alive(life, wanted.prompt_tokens, token) && !cached)
}

/// Images of a rank's regions that hold nothing but `byte`.
pub fn blank(rank: &Description, byte: u8) -> Vec<Vec<u8>> {
    rank.region_bytes().iter().map(|&len| vec![byte; len as usize]).collect()
}

/// Images of `regions`, as they are now: waiting for a GPU would hide a copy that was reported before its end.
pub fn read(regions: &[Region]) -> Vec<Vec<u8>> {
    let read = |region: &Region| {
        let mut image = vec![0; region.len() as usize];
        region.clone().ready().read(0, &mut image).expect("reading a region");
        image
    };
    regions.iter().map(read).collect()
}

/// Writes each image to the start of its region.
pub fn write(images: &[Vec<u8>], regions: &[Region]) {
    assert!(images.len() <= regions.len(), "there are more images than regions");
    for (image, region) in images.iter().zip(regions) {
        region.write(0, image).expect("writing a region");
    }
}

/// Writes what prefill would for `area` of a request. Per-request state comes with the prompt's last token,
/// and holes are passed over.
pub fn fill(rank: &Description, request: &Request, area: &Area, images: &mut [Vec<u8>]) {
    for row in prefilled_rows(rank, request, area) {
        for (place, byte) in images[row.region][row.bytes.clone()].iter_mut().zip(row.content(request.id)) {
            *place = byte;
        }
    }
}

/// [`fill`] for regions on any device. It touches no other byte, so transfers may be running.
pub fn fill_regions(rank: &Description, request: &Request, area: &Area, regions: &[Region]) {
    let mut rows = prefilled_rows(rank, request, area);
    rows.sort_unstable_by_key(|row| (row.region, row.bytes.start));
    for run in rows.chunk_by(|a, b| (a.region, a.bytes.end) == (b.region, b.bytes.start)) {
        let bytes = run.iter().flat_map(|row| row.content(request.id));
        let region = &regions[run[0].region];
        let offset = run[0].bytes.start as u64;
        region.write(offset, &bytes.collect::<Vec<_>>()).expect("writing a region");
    }
}

/// Every row that a transfer may write on a receiver.
///
/// # Panics
/// If a wanted block has no page.
pub fn granted_rows<'a>(rank: &'a Description, request: &Request) -> Vec<Row<'a>> {
    let mut rows = Vec::new();
    for held in Held::all(rank).filter(|held| !held.buffer.one_sided) {
        let wants = |token| is_wanted(held.buffer.life, request.wanted, held.group.block_tokens, token);
        for (ordinal, page) in held.blocks(request).filter(|(ordinal, _)| held.tokens(*ordinal).any(wants)) {
            let page = page.unwrap_or_else(|| panic!("block {ordinal} of {} has no page", held.buffer));
            rows.extend(held.rows(ordinal, page, |token| held.piece(token).any(wants)));
        }
    }
    rows
}

/// Checks a receiver that started as [`MARKER`] and has received `requests`, and nothing else.
///
/// # Errors
/// Names the first wanted byte that is wrong, or else the first byte outside the wanted blocks that changed.
pub fn check(rank: &Description, requests: &[Request], images: &[Vec<u8>]) -> Result<(), String> {
    let mut outside = images.to_vec();
    for request in requests {
        for row in granted_rows(rank, request) {
            let expected = row.content(request.id);
            let Row { buffer, head, token, region, bytes, wanted, skipped } = row;
            let mut pairs = images[region][bytes.clone()].iter().zip(expected);
            if wanted
                && request.finished
                && let Some(byte) = pairs.position(|(found, expected)| *found != expected)
            {
                let id = request.id;
                let found = explain(images[region][bytes.start + byte]);
                let byte = skipped + byte as u64;
                return Err(format!(
                    "request {id}, {buffer}, head {head}, token {token}: byte {byte} {found}"
                ));
            }
            outside[region][bytes].fill(MARKER);
        }
    }
    for (region, image) in outside.iter().enumerate() {
        if let Some(offset) = image.iter().position(|byte| *byte != MARKER) {
            let place = name_place(rank, region, offset);
            return Err(format!("a stray write to byte {offset} of region {region}: {place}"));
        }
    }
    Ok(())
}

/// [`check`] for regions on any device.
///
/// # Errors
/// As for [`check`].
pub fn check_regions(rank: &Description, requests: &[Request], regions: &[Region]) -> Result<(), String> {
    check(rank, requests, &read(regions))
}

fn tokens_in_a_row(life: LifeCycle) -> u32 {
    if let LifeCycle::Compressed { tokens } = life { tokens } else { 1 }
}

/// Whether the token after the prompt attends to `token`.
fn is_alive(life: LifeCycle, prompt: u32, token: u32) -> bool {
    match life {
        LifeCycle::Full => token < prompt,
        LifeCycle::Window { tokens, sinks } => token < prompt && (token < sinks || prompt - token < tokens),
        LifeCycle::Chunked { tokens } => token < prompt && token / tokens == prompt / tokens,
        LifeCycle::PerRequest => true,
        LifeCycle::Compressed { tokens } => (token + 1) * tokens <= prompt,
        _ => panic!("the oracle does not know {life}"),
    }
}

fn prefilled_rows<'a>(rank: &'a Description, request: &Request, area: &Area) -> Vec<Row<'a>> {
    let mut rows = Vec::new();
    let prompt = request.wanted.prompt_tokens;
    for held in Held::all(rank).filter(|held| area.layers.contains(&held.buffer.layer)) {
        let last_token = |row| (row + 1) * tokens_in_a_row(held.buffer.life) - 1;
        let written_with = |token| match held.buffer.life {
            LifeCycle::PerRequest => prompt - 1,
            life if is_alive(life, prompt, token) => last_token(token),
            // An opaque piece is checked whole, so its dead rows must be there before it can leave.
            _ => last_token(held.piece(token).start),
        };
        let is_due = |token| written_with(token) < prompt && area.tokens.contains(&written_with(token));
        for (ordinal, page) in held.blocks(request) {
            if let Some(page) = page {
                rows.extend(held.rows(ordinal, page, is_due).filter(|row| row.wanted));
            }
        }
    }
    rows
}

fn name_place(rank: &Description, region: usize, offset: usize) -> String {
    for held in Held::all(rank).filter(|held| held.placement.region == region) {
        for page in 0..held.group.blocks {
            if let Some(row) = held.rows(0, page, |_| false).find(|row| row.bytes.contains(&offset)) {
                return format!("{}, head {}, token {} of page {page}", row.buffer, row.head, row.token);
            }
        }
    }
    "between the buffers".into()
}

fn explain(byte: u8) -> String {
    match byte {
        MARKER => "never arrived".into(),
        STALE => "came from memory that prefill had not written".into(),
        _ => format!("is wrong ({byte:#04x})"),
    }
}

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 8
}

/// One buffer as one rank holds it.
#[derive(Clone, Copy)]
struct Held<'a> {
    rank: &'a Description,
    buffer: &'a Buffer,
    placement: &'a Placement,
    group: &'a LayerGroup,
}

impl<'a> Held<'a> {
    fn all(rank: &'a Description) -> impl Iterator<Item = Self> {
        rank.held().map(move |(buffer, placement, group)| Self { rank, buffer, placement, group })
    }

    /// The ordinals of the prompt that fall to this rank or have a page there, each with its page.
    fn blocks(self, request: &Request) -> impl Iterator<Item = (u32, Option<u32>)> {
        let tokens = if self.buffer.life == LifeCycle::PerRequest {
            1
        } else {
            request.wanted.prompt_tokens / tokens_in_a_row(self.buffer.life)
        };
        let split = self.rank.holding().blocks_of(self.buffer);
        let list = request.pages.blocks().get(self.placement.group);
        (0..tokens.div_ceil(self.group.block_tokens))
            .map(move |ordinal| (ordinal, list.and_then(|list| *list.get(ordinal as usize)?)))
            .filter(move |(ordinal, page)| ordinal % split.of == split.index || page.is_some())
    }

    fn tokens(self, ordinal: u32) -> Range<u32> {
        ordinal * self.group.block_tokens..(ordinal + 1) * self.group.block_tokens
    }

    fn sub_block(self) -> (u32, u64) {
        self.placement.strides.sub_block.unwrap_or((self.group.block_tokens, 0))
    }

    /// The tokens that cannot move without `token`.
    fn piece(self, token: u32) -> Range<u32> {
        let len = if self.placement.opaque { self.sub_block().0 } else { 1 };
        token - token % len..token - token % len + len
    }

    fn rows(self, ordinal: u32, page: u32, wanted: impl Fn(u32) -> bool) -> impl Iterator<Item = Row<'a>> {
        let Self { buffer, placement: &Placement { region, offset, strides, .. }, .. } = self;
        let heads = self.rank.holding().heads(buffer);
        let (sub_tokens, sub_stride) = self.sub_block();
        let row_bytes = buffer.row_bytes();
        let (len, part_stride) = strides.parts.map_or((row_bytes, 0), |parts| (parts.bytes, parts.stride));
        self.tokens(ordinal).zip(0..).flat_map(move |(token, position): (u32, u32)| {
            let wanted = wanted(token);
            heads.clone().zip(0..).flat_map(move |(head, local_head): (u32, u64)| {
                let start = offset
                    + u64::from(page) * strides.block
                    + local_head * strides.head
                    + u64::from(position / sub_tokens) * sub_stride
                    + u64::from(position % sub_tokens) * strides.token;
                (0..row_bytes / len).map(move |part| {
                    let start = (start + part * part_stride) as usize;
                    Row {
                        buffer,
                        head,
                        token,
                        region,
                        bytes: start..start + len as usize,
                        wanted,
                        skipped: part * len,
                    }
                })
            })
        })
    }
}
