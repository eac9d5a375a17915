//! The bytes of one chunk: in a ring's slot or where they lie in the pages.

use std::io;
use std::ops::{ControlFlow, Range};

use disagg_core::planner::{Side, walk};
use disagg_core::{Result, ensure};
use disagg_memory::{End, Region, stores};
use parking_lot::Mutex;

use crate::Carriage;

/// The most that one `readv` or `writev` takes.
const MAX_EXTENTS: usize = 1024;

/// A range of host memory. It is laid out like `iovec`, and its address has exposed provenance.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Extent {
    address: usize,
    len: usize,
}

impl Extent {
    /// The addresses of its bytes.
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }
}

/// One chunk on its way.
pub struct Payload {
    slot: Region,
    cursor: Mutex<Cursor>,
}

struct Cursor {
    /// Those from `next` on have not moved yet.
    extents: Vec<Extent>,
    next: usize,
    moved: usize,
    /// Keeps the extents valid while they are not the slot's.
    pages: Option<End>,
}

impl Payload {
    /// A chunk that fills `slot`, for driving a link without the pipeline.
    pub fn in_slot(slot: Region) -> Self {
        Self { cursor: Mutex::new(Cursor::in_slot(&slot, 0)), slot }
    }

    /// A chunk that moves `range` of `pages` without a copy into the slot. Returns `None` unless the link works
    /// in place, and the pages are on the host, in runs that are long enough for it.
    pub(crate) fn in_place(
        carriage: Carriage,
        slot: &Region,
        pages: &End,
        range: Range<u64>,
    ) -> Option<Self> {
        let Carriage::InPlace { from: least } = carriage else { return None };
        let regions = pages.regions();
        if regions.iter().any(|region| region.device().is_gpu()) || pages.check(&range).is_err() {
            return None;
        }
        let mut extents = Vec::new();
        let most = (range.end - range.start).div_ceil(least.max(1)) as usize + 1;
        let listed = walk(pages.side(), Side::Packed, range, |run| {
            let address = regions[run.from.region].as_ptr().expose_provenance() + run.from.offset as usize;
            extents.push(Extent { address, len: run.len as usize });
            if extents.len() > most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if listed.is_break() {
            return None;
        }
        let cursor = Cursor { extents, next: 0, moved: 0, pages: Some(pages.clone()) };
        Some(Self { slot: slot.clone(), cursor: Mutex::new(cursor) })
    }

    /// The chunk's part of its slot. Unless the link works [in place](crate::Carriage::InPlace), its bytes are there.
    pub fn slot(&self) -> &Region {
        &self.slot
    }

    /// Calls `io` with memory that has yet to move, and notes how many bytes of it `io` did move. Returns
    /// whether the chunk is complete. The extents are valid only during the call, which must not block.
    ///
    /// # Errors
    /// If `io` fails, or moves no byte, which means that the stream has ended.
    pub fn advance(&self, io: impl FnOnce(&[Extent]) -> io::Result<usize>) -> io::Result<bool> {
        let cursor = &mut *self.cursor.lock();
        let rest = &mut cursor.extents[cursor.next..];
        let mut moved = io(&rest[..rest.len().min(MAX_EXTENTS)])?;
        if moved == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for extent in rest {
            let part = moved.min(extent.len);
            *extent = Extent { address: extent.address + part, len: extent.len - part };
            moved -= part;
            cursor.moved += part;
            if extent.len > 0 {
                break;
            }
            cursor.next += 1;
        }
        Ok(cursor.next == cursor.extents.len())
    }

    /// Fills `into` with the chunk's next bytes, and counts them as moved.
    ///
    /// # Errors
    /// If the chunk has fewer left.
    #[doc(hidden)]
    pub fn copy_out(&self, into: &mut [u8]) -> io::Result<()> {
        let to = into.as_mut_ptr().expose_provenance();
        // SAFETY: the payload keeps the extent readable, and `into` has room for it at that offset.
        self.for_each_extent(into.len(), |extent, offset| unsafe {
            stores::copy_cached(extent.address as u64, (to + offset) as u64, extent.len);
        })
    }

    /// Makes `from` the chunk's next bytes, and counts them as moved.
    ///
    /// # Errors
    /// If the chunk has room for fewer.
    #[doc(hidden)]
    pub fn copy_in(&self, from: &[u8]) -> io::Result<()> {
        let start = from.as_ptr().expose_provenance();
        // A slot is read again at once, and pages are not.
        let copy = if self.is_in_place() { stores::copy_streaming } else { stores::copy_cached };
        // SAFETY: the payload keeps the extent writable, and `from` has its bytes at that offset.
        self.for_each_extent(from.len(), |extent, offset| unsafe {
            copy((start + offset) as u64, extent.address as u64, extent.len);
        })
    }

    /// Shows `copy` the memory of the next `len` bytes piece by piece, each with its offset among those bytes.
    fn for_each_extent(&self, len: usize, copy: impl Fn(Extent, usize)) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            self.advance(|extents| {
                let before = done;
                for extent in extents {
                    let part = extent.len.min(len - done);
                    if part == 0 {
                        break;
                    }
                    copy(Extent { len: part, ..*extent }, done);
                    done += part;
                }
                // The pages may be withdrawn once this returns, and no streaming store may land after that.
                stores::fence();
                Ok(done - before)
            })?;
        }
        Ok(())
    }

    /// Checks that a chunk that lies in its pages was moved from or to there. A link that used the slot instead has
    /// moved the wrong bytes.
    pub(crate) fn check_moved(&self) -> Result<()> {
        let cursor = self.cursor.lock();
        let is_moved = cursor.pages.is_none() || cursor.next == cursor.extents.len();
        ensure!(is_moved, Invalid, "an in-place link must move each chunk through Payload::advance");
        Ok(())
    }

    pub(crate) fn moved_bytes(&self) -> usize {
        self.cursor.lock().moved
    }

    /// Whether the chunk's bytes are in its pages, and not in its slot.
    #[doc(hidden)]
    pub fn is_in_place(&self) -> bool {
        self.cursor.lock().pages.is_some()
    }

    /// Lets go of the pages: the rest of the chunk moves through the slot. So a cancel need not wait for a
    /// stalled stream, nor break it.
    pub(crate) fn withdraw(&self) {
        let mut cursor = self.cursor.lock();
        *cursor = Cursor::in_slot(&self.slot, cursor.moved);
    }
}

impl Cursor {
    fn in_slot(slot: &Region, moved: usize) -> Self {
        let rest =
            Extent { address: slot.as_ptr().expose_provenance() + moved, len: slot.len() as usize - moved };
        Self { extents: vec![rest], next: 0, moved, pages: None }
    }
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Payload").field("slot", &self.slot).finish_non_exhaustive()
    }
}
