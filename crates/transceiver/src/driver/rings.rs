//! Shares a rank's staging memory among its links. A few links get a full ring, and any further one a small ring.
//!
//! A rank with many peers moves their requests side by side, and so needs less of each link.

use std::sync::{Arc, Weak};

use disagg_core::session::{Direction, RankIdentity};
use disagg_core::staging::RingShape;
use parking_lot::Mutex;

/// Enough for one instance of eight ranks.
const WIDE_LINKS: usize = 8;
/// 6 MiB in all.
const NARROW: RingShape = RingShape::new(3, 2, 1 << 20);

pub(super) struct Rings {
    wide: RingShape,
    holders: Mutex<Vec<Weak<Holder>>>,
}

/// Who has a full ring. A link that replaces another has the same holder, and so gets one too.
#[derive(PartialEq)]
struct Holder {
    peer: RankIdentity,
    direction: Direction,
}

/// One link's part, which returns when this is dropped.
pub(super) struct RingShare {
    pub shape: RingShape,
    wide: Option<Arc<Holder>>,
}

impl Rings {
    pub fn new(wide: RingShape) -> Self {
        Self { wide, holders: Mutex::default() }
    }

    pub fn take(&self, peer: RankIdentity, direction: Direction) -> RingShare {
        let wanted = Holder { peer, direction };
        let mut holders = self.holders.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        let mut wide = holders.iter().filter_map(Weak::upgrade).find(|holder| **holder == wanted);
        if wide.is_none() && holders.len() < WIDE_LINKS {
            let holder = Arc::new(wanted);
            holders.push(Arc::downgrade(&holder));
            wide = Some(holder);
        }
        let shape = if wide.is_some() { self.wide } else { self.wide.meet(NARROW).unwrap_or(NARROW) };
        RingShare { shape, wide }
    }
}

impl RingShare {
    pub fn is_narrow(&self) -> bool {
        self.wide.is_none()
    }

    /// Lets another link have the full ring, since this one has turned out not to use it.
    pub fn give_back(&mut self) {
        self.wide = None;
    }
}

#[cfg(test)]
mod tests {
    use disagg_transport::Ring;

    use disagg_core::topology::{InstanceId, RankId};

    use super::*;

    #[test]
    fn sixty_four_links_take_592_mib_and_a_full_ring_passes_on() {
        let full = RingShape::new(8, 2, 2 << 20);
        let rings = Rings::new(full);
        let take = |rank| {
            rings.take(RankIdentity { instance: InstanceId(1), rank: RankId(rank) }, Direction::Receive)
        };
        let mut shares = Vec::from_iter((0..64).map(take));
        assert_eq!(shares.iter().map(|share| Ring::bytes(share.shape)).sum::<u64>(), 592 << 20);
        assert_eq!([take(7).shape, take(8).shape], [full, NARROW], "for the links that would replace these");
        shares.remove(0);
        shares[0].give_back();
        let next = [100, 101, 102].map(take);
        assert_eq!(next.map(|share| share.shape), [full, full, NARROW]);
    }
}
