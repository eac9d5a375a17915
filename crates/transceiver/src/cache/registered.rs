//! Memory together with the page table that describes it.

use std::ops::Range;
use std::sync::Arc;

use disagg_core::cache::{Blocks, Description, Occupancy, PageTable, Pages, Placement};
use disagg_core::model::{Buffer, Model, Role};
use disagg_core::topology::Holding;
use disagg_core::{Result, ensure, error};
use disagg_memory::{Device, Region};

/// One read gives at most this, or the size of its pool.
const MAX_READ_BYTES: u64 = 256 << 20;

/// One rank's cache, as a transceiver sees it. Clones share the memory, which is kept until the last of them,
/// and every transceiver on it, has been dropped.
#[derive(Clone, Debug)]
pub struct KvCache {
    pub(crate) description: Arc<Description>,
    pub(crate) regions: Arc<[Region]>,
    pub(crate) occupancy: Arc<Occupancy>,
}

impl KvCache {
    /// Registers memory that the engine allocated: `table` says where in `regions` each buffer lies.
    ///
    /// # Errors
    /// Names a buffer that this rank holds and the table lacks or misplaces, or two that share bytes; or if the
    /// regions are on different devices. Layer groups may draw on one pool.
    pub fn new(model: &Model, holding: Holding, table: PageTable, regions: Vec<Region>) -> Result<Self> {
        let one_device = regions.windows(2).all(|pair| pair[0].device() == pair[1].device());
        ensure!(one_device, Invalid, "all regions of a cache must be on one device");
        let description =
            Description::new(model.clone(), holding, table, regions.iter().map(Region::len).collect())?;
        Self::described(description, regions, false)
    }

    pub(super) fn described(
        description: Description,
        regions: Vec<Region>,
        is_managed: bool,
    ) -> Result<Self> {
        let description = Arc::new(description);
        let starts: Vec<_> = regions.iter().map(|region| region.as_ptr().addr() as u64).collect();
        let occupancy = Occupancy::new(description.clone(), &starts)?;
        let occupancy = if is_managed { occupancy.with_allocator() } else { occupancy };
        Ok(Self { description, regions: regions.into(), occupancy: Arc::new(occupancy) })
    }

    /// The model, this rank's holding and its page table.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The memory, as the page table numbers it.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.regions.first().map_or(Device::Host, Region::device)
    }

    /// Copies `tokens` of one buffer out of `pages`, by token and then by this rank's heads. A per-request
    /// buffer has the one token 0, and a compressed one counts its entries. It goes row by row, which suits tests and engines on the host. On a GPU it
    /// first waits for the work that is queued there.
    ///
    /// # Errors
    /// If this rank lacks the buffer, or `pages` one of the tokens; or if the bytes exceed both 256 MiB and their pool.
    pub fn read(&self, pages: &Pages, layer: u32, role: &Role, tokens: Range<u32>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.for_each_row(
            pages,
            layer,
            role,
            |_| Ok(tokens),
            |token, place, row| {
                let (region, offset) =
                    place.ok_or_else(|| error!(Invalid, "the pages lack token {token} of layer {layer}"))?;
                // Pages may name one block any number of times, so they do not bound the size.
                ensure!(
                    row.end as u64 <= region.len().max(MAX_READ_BYTES),
                    Exhausted,
                    "these tokens of layer {layer} are more than their pool holds; read fewer at a time"
                );
                bytes.resize(row.end, 0);
                region.read(offset, &mut bytes[row])
            },
        )?;
        Ok(bytes)
    }

    /// The reverse of [`read`](Self::read), from `first_token` on. Tokens whose block is a hole are passed over.
    ///
    /// # Errors
    /// If this rank lacks the buffer, or `bytes` are not whole tokens within the block list.
    pub fn write(
        &self,
        pages: &Pages,
        layer: u32,
        role: &Role,
        first_token: u32,
        bytes: &[u8],
    ) -> Result<()> {
        let tokens = |token_bytes: usize| {
            ensure!(
                bytes.len().is_multiple_of(token_bytes),
                Invalid,
                "{} bytes are not whole tokens of {token_bytes}",
                bytes.len()
            );
            Ok(first_token
                ..first_token.saturating_add((bytes.len() / token_bytes).try_into().unwrap_or(u32::MAX)))
        };
        self.for_each_row(pages, layer, role, tokens, |_, place, row| {
            let Some((region, offset)) = place else { return Ok(()) };
            region.write(offset, &bytes[row])
        })
    }

    /// One buffer, and where it lies.
    ///
    /// # Errors
    /// If this rank lacks it.
    pub fn find(&self, layer: u32, role: &Role) -> Result<(&Buffer, &Placement)> {
        let found = self.description.model().buffer(layer, role).zip(self.description.placement(layer, role));
        found.ok_or_else(|| error!(Invalid, "this rank does not hold layer {layer} {role}"))
    }

    /// Visits each row, which is one token of one head, or else each of its parts. `tokens` is given the bytes of one token, and says which to
    /// visit. `visit` is given the token, the row's region and offset (`None` in a hole), and the range that the row
    /// would have if all rows were packed together.
    fn for_each_row(
        &self,
        pages: &Pages,
        layer: u32,
        role: &Role,
        tokens: impl FnOnce(usize) -> Result<Range<u32>>,
        mut visit: impl FnMut(u32, Option<(&Region, u64)>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let rank = self.description();
        let (buffer, placement) = self.find(layer, role)?;
        Blocks::from(pages).check(rank.table())?;
        let heads = rank.holding().heads(buffer).len();
        let row_bytes = buffer.row_bytes() as usize;
        let parts = placement.strides.parts_of(buffer.row_bytes());
        let blocks = &pages.blocks()[placement.group];
        let block_tokens = rank.table().groups[placement.group].block_tokens;
        // One wait serves every row.
        self.device().wait_for_queued_work()?;
        let region = self.regions[placement.region].clone().ready();
        let mut at = 0;
        for token in tokens(heads * row_bytes)? {
            let block = blocks
                .get((token / block_tokens) as usize)
                .ok_or_else(|| error!(Invalid, "the pages end before token {token}"))?;
            for head in 0..heads as u32 {
                let row = block.map(|block| placement.address(block, head, token % block_tokens));
                for part in 0..row_bytes as u64 / parts.bytes {
                    visit(
                        token,
                        row.map(|row| (&region, row + part * parts.stride)),
                        at..at + parts.bytes as usize,
                    )?;
                    at += parts.bytes as usize;
                }
            }
        }
        Ok(())
    }
}

impl AsRef<Self> for KvCache {
    fn as_ref(&self) -> &Self {
        self
    }
}
