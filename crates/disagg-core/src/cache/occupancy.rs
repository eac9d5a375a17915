//! Which pages of a cache its open sessions read and write.
//!
//! Any number of sessions may read a page, as a source or as a cached prefix. While one session writes a page, no
//! other may use it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, iter};

use super::overlap::{Neighbour, neighbours};
use super::{Description, Pages};
use crate::request::RequestId;
use crate::{Result, ensure, error};

/// One page of one layer group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Page {
    pub group: u32,
    pub id: u32,
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "page {} of layer group {}", self.id, self.group)
    }
}

/// Where some [`Pages`] came from. An allocator attaches it to them as one of their pins.
#[derive(Debug)]
pub struct Provenance {
    /// The occupancy of the allocator's own cache.
    pub cache: Arc<Occupancy>,
    /// The tokens whose whole blocks they share with another request.
    pub shared_prefix: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Readers(u32),
    Writer(RequestId),
}

const FREE: Use = Use::Readers(0);

/// The pages in use, by all the nodes that share one cache.
pub struct Occupancy {
    cache: Arc<Description>,
    has_allocator: bool,
    neighbours: Vec<Vec<Neighbour>>,
    /// By layer group and page, up to the highest page that has been used.
    uses: Mutex<Vec<Vec<Use>>>,
    /// The pages of dropped holds. Whoever next looks at `uses` clears them, so a release costs the node one push.
    returned: Mutex<Vec<Vec<Page>>>,
}

impl Occupancy {
    /// The occupancy of a cache whose regions start at these addresses.
    ///
    /// # Errors
    /// Names two buffers that share bytes, unless their layer groups merely draw on one pool.
    pub fn new(cache: Arc<Description>, region_starts: &[u64]) -> Result<Self> {
        ensure!(region_starts.len() == cache.region_bytes().len(), Invalid, "each region needs one address");
        Ok(Self {
            has_allocator: false,
            neighbours: neighbours(&cache, region_starts)?,
            uses: Mutex::new(vec![Vec::new(); cache.table().groups.len()]),
            returned: Mutex::default(),
            cache,
        })
    }

    /// Says that the cache has an allocator of its own, so that pages from any other allocator are refused.
    #[must_use]
    pub fn with_allocator(self) -> Self {
        Self { has_allocator: true, ..self }
    }

    /// The occupancy of a cache that has no memory, as if its regions lay one after another.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn of_description(cache: Arc<Description>) -> Result<Arc<Self>> {
        let mut starts = Vec::new();
        let mut end = 0;
        for len in cache.region_bytes() {
            starts.push(end);
            end += len;
        }
        Self::new(cache, &starts).map(Arc::new)
    }

    pub(crate) fn cache(&self) -> &Description {
        &self.cache
    }

    /// Checks that `pages` exist in this cache, and are not from another cache's allocator.
    pub(crate) fn check(&self, pages: &Pages) -> Result<()> {
        if let Some(Provenance { cache: theirs, .. }) = pages.pin()
            && !std::ptr::eq(&**theirs, self)
        {
            // An engine with memory of its own may use a manager just to allocate page ids, if the block sizes match.
            let is_alike = theirs.block_sizes().eq(self.block_sizes());
            ensure!(
                is_alike && !self.has_allocator,
                Invalid,
                "the pages are from another KvCacheManager than this transceiver's cache"
            );
        }
        pages.lists.check(self.cache.table())
    }

    /// The pages of other layer groups that share bytes with `page`.
    pub(crate) fn aliases(&self, page: Page) -> impl Iterator<Item = Page> {
        let others =
            self.neighbours[page.group as usize].iter().filter(move |them| them.group != page.group as usize);
        others.flat_map(move |them| {
            them.pages(page.id).map(|id| Page { group: them.group as u32, id: id as u32 })
        })
    }

    fn block_sizes(&self) -> impl Iterator<Item = u32> {
        self.cache.table().groups.iter().map(|group| group.block_tokens)
    }

    /// Locks `uses`, and brings it up to date with the holds that have been dropped.
    fn lock(&self) -> MutexGuard<'_, Vec<Vec<Use>>> {
        let mut uses = self.uses.lock().unwrap_or_else(PoisonError::into_inner);
        let returned = std::mem::take(&mut *self.returned.lock().unwrap_or_else(PoisonError::into_inner));
        for page in returned.into_iter().flatten() {
            match entry(&mut uses, page) {
                Use::Readers(count) => *count = count.saturating_sub(1),
                writer => *writer = FREE,
            }
        }
        uses
    }

    /// Among `page` and the pages that share bytes with it, the first whose use `clashes`.
    fn find(&self, uses: &[Vec<Use>], page: Page, clashes: fn(Use) -> bool) -> Option<(Page, Use)> {
        let use_of = |page: Page| Some((page, *uses[page.group as usize].get(page.id as usize)?));
        iter::once(page).chain(self.aliases(page)).filter_map(use_of).find(|(_, used)| clashes(*used))
    }
}

impl fmt::Debug for Occupancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Occupancy").finish_non_exhaustive()
    }
}

/// The pages that one session uses, until this is dropped.
pub(crate) struct Hold {
    pub occupancy: Arc<Occupancy>,
    request: RequestId,
    pages: Vec<Page>,
}

impl Hold {
    pub fn new(occupancy: &Arc<Occupancy>, request: RequestId) -> Self {
        Self { occupancy: occupancy.clone(), request, pages: Vec::new() }
    }

    /// Takes all of `pages` to read, or none.
    pub fn read(&mut self, pages: &[Page]) -> Result<()> {
        let mut uses = self.occupancy.lock();
        for &page in pages {
            let is_written = |used| matches!(used, Use::Writer(_));
            if let Some((theirs, Use::Writer(writer))) = self.occupancy.find(&uses, page, is_written) {
                ensure!(
                    !self.pages.contains(&theirs),
                    Invalid,
                    "{page} is in the cached prefix, and was granted again"
                );
                return Err(error!(
                    Invalid,
                    "request {} cannot use {page}: it is granted to request {writer}, which has not released it",
                    self.request
                ));
            }
        }
        for &page in pages {
            if let Use::Readers(count) = entry(&mut uses, page) {
                *count += 1;
            }
        }
        self.pages.extend(pages);
        Ok(())
    }

    /// Takes `pages` to write. After an error it has some of them, and must be dropped.
    pub fn write(&mut self, pages: &[Page]) -> Result<()> {
        let mut uses = self.occupancy.lock();
        self.pages.reserve(pages.len());
        for &page in pages {
            if let Some((theirs, used)) = self.occupancy.find(&uses, page, |used| used != FREE) {
                ensure!(!self.pages.contains(&theirs), Invalid, "{page} was granted twice");
                let holder = match used {
                    Use::Writer(writer) => {
                        format!("it is granted to request {writer}, which has not released it")
                    }
                    Use::Readers(_) => "an open request is sending it, or has it as a cached prefix".into(),
                };
                return Err(error!(Invalid, "request {} cannot be granted {page}: {holder}", self.request));
            }
            *entry(&mut uses, page) = Use::Writer(self.request);
            self.pages.push(page);
        }
        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.pages.is_empty() {
            let pages = std::mem::take(&mut self.pages);
            self.occupancy.returned.lock().unwrap_or_else(PoisonError::into_inner).push(pages);
        }
    }
}

fn entry(uses: &mut [Vec<Use>], page: Page) -> &mut Use {
    let group = &mut uses[page.group as usize];
    if group.len() <= page.id as usize {
        group.resize(page.id as usize + 1, FREE);
    }
    &mut group[page.id as usize]
}
