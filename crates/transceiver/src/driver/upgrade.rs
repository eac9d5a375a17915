//! Tries again for the better link that a pair has had to do without.
//!
//! The try has a connection of its own, so it costs the open requests nothing. If it works, new requests take that one.

use std::sync::Arc;
use std::time::Duration;

use disagg_core::Node;
use disagg_core::session::{Pairing, PeerId};
use disagg_core::wire::LinkFailure;

use super::negotiation::Wish;
use super::{Driver, handshake, peer};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Returns once `current` has been replaced, or need not be. `better` lists the transports to try.
pub(super) async fn seek(
    driver: &Arc<Driver>,
    current: PeerId,
    pairing: &Pairing,
    mut better: Vec<LinkFailure>,
) {
    let Ok(link) = &pairing.link else { return };
    // A link that has flapped before is given longer to settle.
    let mut doublings = driver.failures.repeats(&pairing.endpoint);
    while !better.is_empty() {
        tokio::time::sleep(FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(doublings)).min(LONGEST_PAUSE))
            .await;
        if driver.step(|node| node.is_draining() || !node.is_preferred(current)) {
            return;
        }
        let wish = Wish::Upgrade(better.clone());
        if let Ok(established) = handshake::dial(driver, &pairing.endpoint, pairing.identity(), wish).await
            && let Ok(upgraded) = &established.pairing.link
            && let Ok(id) = driver.step(Node::accept)
        {
            tracing::info!(
                "the link to {} is over {} {} again",
                pairing.name,
                upgraded.transport,
                upgraded.lanes
            );
            peer::spawn_serve(driver, id, established);
            return;
        }
        doublings = doublings.saturating_add(1);
        // For the transport that is in use, only its best cards would be better.
        for failure in better.iter_mut().filter(|failure| failure.transport != link.transport) {
            failure.card_turn = failure.card_turn.wrapping_add(1);
        }
    }
}
