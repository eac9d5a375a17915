//! The pages of a grant, once they are checked and held.

use std::sync::Arc;

use crate::cache::{Hold, Occupancy, Provenance};
use crate::model::LifeCycle;
use crate::planner::Wanted;
use crate::request::{Grant, RequestId};
use crate::topology::Split;
use crate::{Result, ensure, error};

/// A grant whose pages have been looked at one by one. That is done before the node is locked.
pub struct HeldGrant {
    /// The node reports a fault of the pages only once it has found none with the request.
    pub(super) pages: Result<GrantedPages>,
    /// It is dropped after the hold, since its pins may hand the pages to the next request.
    pub(super) grant: Grant,
}

impl HeldGrant {
    /// Checks the grant's pages, and holds them for `request`.
    pub fn new(request: RequestId, grant: Grant, occupancy: &Arc<Occupancy>) -> Self {
        Self { pages: GrantedPages::hold(request, &grant, occupancy), grant }
    }
}

pub(super) struct GrantedPages {
    /// The layer groups that context parallelism deals out, but in which the grant has pages for the other ranks'
    /// blocks too. No granted block is left unwritten, so this rank gets all of them.
    pub whole_groups: Vec<usize>,
    _hold: Hold,
}

impl GrantedPages {
    /// Checks that each wanted block has a page of its own, which no other session uses.
    fn hold(request: RequestId, grant: &Grant, occupancy: &Arc<Occupancy>) -> Result<Self> {
        let Grant { pages, wanted, .. } = grant;
        wanted.check()?;
        occupancy.check(pages)?;
        let cache = occupancy.cache();
        let shared_prefix = pages.pin().map_or(0, |from: &Provenance| from.shared_prefix);
        let mut whole_groups = Vec::new();
        let mut written = Vec::new();
        let mut cached = Vec::new();
        for (group, paging) in cache.pagings() {
            let page = |ordinal| pages.page(group, ordinal);
            let ordinals = paging.ordinals(*wanted);
            let shared_blocks = match paging.lives[..] {
                [] | [LifeCycle::PerRequest] => 0,
                [life, ..] => life.rows_after(shared_prefix) / paging.block_tokens,
            };
            let mut split = paging.split;
            if ordinals.iter().any(|&ordinal| !split.takes(ordinal) && page(ordinal).is_some()) {
                whole_groups.push(group);
                split = Split::WHOLE;
            }
            written.reserve(ordinals.len());
            for &ordinal in ordinals.iter().filter(|&&ordinal| split.takes(ordinal)) {
                ensure!(
                    ordinal >= shared_blocks,
                    Invalid,
                    "the pages share their first {shared_prefix} tokens with another request; \
                     give the grant that many cached_tokens"
                );
                written.push(page(ordinal).ok_or_else(|| no_page(group, ordinal, paging.split))?);
            }
            if wanted.cached_tokens > 0 {
                let live = paging.ordinals(Wanted::all(wanted.prompt_tokens)).into_iter();
                let prefix = live.filter(|ordinal| ordinals.binary_search(ordinal).is_err());
                cached.extend(prefix.filter(|&ordinal| split.takes(ordinal)).filter_map(page));
            }
        }
        let mut hold = Hold::new(occupancy, request);
        hold.write(&written)?;
        hold.read(&cached)?;
        Ok(Self { whole_groups, _hold: hold })
    }
}

fn no_page(group: usize, ordinal: u32, split: Split) -> crate::Error {
    let missing = format!("block {ordinal} of layer group {group} is wanted, but no page was granted for it");
    if split.takes(ordinal) {
        return error!(Invalid, "{missing}");
    }
    error!(Invalid, "{missing}; under context parallelism, grant all of the other ranks' blocks or none")
}
