//! Shares a rank's staging memory among its links. A few links get a full ring, and any further one a small ring.
//!
//! A rank with many peers moves their requests side by side, and so needs less of each link.

use std::sync::Arc;

use disagg_core::staging::RingShape;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Enough for one instance of eight ranks.
const WIDE_LINKS: usize = 8;
/// 6 MiB in all.
const NARROW: RingShape = RingShape::new(3, 2, 1 << 20);

pub(super) struct Rings {
    wide: RingShape,
    free: Arc<Semaphore>,
}

/// One link's part, which returns when this is dropped.
pub(super) struct RingShare {
    pub shape: RingShape,
    wide: Option<OwnedSemaphorePermit>,
}

impl Rings {
    pub fn new(wide: RingShape) -> Self {
        Self { wide, free: Arc::new(Semaphore::new(WIDE_LINKS)) }
    }

    pub fn take(&self) -> RingShare {
        let wide = self.free.clone().try_acquire_owned().ok();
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

    use super::*;

    #[test]
    fn sixty_four_links_take_592_mib_and_a_full_ring_passes_on() {
        let full = RingShape::new(8, 2, 2 << 20);
        let rings = Rings::new(full);
        let mut shares = Vec::from_iter((0..64).map(|_| rings.take()));
        assert_eq!(shares.iter().map(|share| Ring::bytes(share.shape)).sum::<u64>(), 592 << 20);
        shares.remove(0);
        shares[0].give_back();
        let next = [(); 3].map(|()| rings.take());
        assert_eq!(next.map(|share| share.shape), [full, full, NARROW]);
    }
}
