//! What one stream's kernels keep on the GPU between launches: each link's buffer addresses, and the longer block
//! lists. So a request's next layer uploads nothing.
//!
//! Uploads fill an arena from its start. When it is nearly full, all is forgotten and uploaded again on demand. That is
//! safe since the stream runs an upload only after the kernels that read what it replaces.

use std::collections::HashMap;
use std::ops::Range;

use disagg_core::Unique;
use disagg_core::planner::Band;

use super::table::{ALIGNMENT_WORDS, UPLOAD_WORDS, halves};

pub(super) const ARENA_WORDS: usize = 4 * UPLOAD_WORDS;

#[derive(Default)]
pub(super) struct Resident {
    bases: HashMap<Unique, Bases>,
    block_ids: HashMap<(Unique, Range<usize>), u32>,
    /// The arena's words that are in use, but for those of `upload`, which will follow them.
    used_words: usize,
    upload: Vec<u32>,
}

struct Bases {
    /// The regions' addresses, from which they were worked out.
    regions: Vec<u64>,
    place: BasesPlace,
}

#[derive(Clone, Copy)]
pub(super) struct BasesPlace {
    /// In words from the arena's start.
    pub at: u32,
    /// The union of all the addresses' bits.
    pub bits: u64,
}

impl Resident {
    /// Makes room for one launch's upload.
    pub fn begin_launch(&mut self) {
        if self.used_words + UPLOAD_WORDS > ARENA_WORDS {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        *self = Self::default();
    }

    /// The addresses of all the buffers of a band's plan, on one end.
    pub fn bases(&mut self, band: &Band, regions: &[u64]) -> BasesPlace {
        if let Some(bases) = self.bases.get(&band.bases_key()).filter(|bases| bases.regions == regions) {
            return bases.place;
        }
        let addresses = band.all_bases().iter().map(|base| regions[base.region] + base.offset);
        let bits = addresses.clone().fold(0, |bits, address| bits | address);
        let place = BasesPlace { at: self.append(addresses.flat_map(halves)), bits };
        self.bases.insert(band.bases_key(), Bases { regions: regions.to_vec(), place });
        place
    }

    /// Where these `ordinals` of a band's block list are.
    pub fn block_ids(&mut self, band: &Band, ordinals: Range<usize>) -> u32 {
        let key = band.block_ids_key().map(|list| (list, ordinals.clone()));
        if let Some(at) = key.as_ref().and_then(|key| self.block_ids.get(key)) {
            return *at;
        }
        let at = self.append(block_ids(band, ordinals));
        self.block_ids.extend(key.map(|key| (key, at)));
        at
    }

    /// Adds words to the next upload, and gives where they will be.
    pub fn append(&mut self, words: impl Iterator<Item = u32>) -> u32 {
        let at = self.used_words + self.upload.len();
        self.upload.extend(words);
        self.upload.resize(self.upload.len().next_multiple_of(ALIGNMENT_WORDS), 0);
        at as u32
    }

    pub fn upload_words(&self) -> usize {
        self.upload.len()
    }

    /// What must be uploaded before the launch, and to which word of the arena. If that fails, [forget](Self::forget).
    pub fn take_upload(&mut self) -> (Vec<u32>, usize) {
        let at = self.used_words;
        self.used_words += self.upload.len();
        (std::mem::take(&mut self.upload), at)
    }
}

/// The holes among them belong to other ranks, and are never read.
pub(super) fn block_ids(band: &Band, ordinals: Range<usize>) -> impl Iterator<Item = u32> {
    band.block_ids()[ordinals].iter().map(|id| id.unwrap_or(0))
}
