//! What a receiving session is waiting for.

use super::{RxLeg, RxMachine};
use crate::session::{Awaited, Direction, OpenRequest, Time};

impl RxMachine {
    pub fn describe(&self, now: Time) -> OpenRequest {
        let (awaits, leg) = self.awaits();
        let peer = if awaits == Awaited::Connection {
            self.params.ctx_info_endpoint.clone()
        } else {
            leg.and_then(|leg| Some(leg.pairing.as_ref()?.name.clone()))
        };
        let queued = match awaits {
            Awaited::Grant | Awaited::Offer => true,
            // The sender's deadline ends a first slice that does not arrive.
            Awaited::Sender => self.status.bytes == 0,
            _ => false,
        };
        OpenRequest {
            id: self.id.request,
            direction: Direction::Receive,
            state: self.status.state,
            awaits,
            peer,
            waited: now.saturating_sub(self.waiting.since),
            queued,
        }
    }

    /// What it waits for, and from which sender if that is known.
    pub(super) fn awaits(&self) -> (Awaited, Option<&RxLeg>) {
        if self.status.state.is_final() && self.is_reachable() {
            return match self.legs().find(|leg| leg.may_be_written()) {
                Some(leg) => (Awaited::Fence, Some(leg)),
                None => (Awaited::Copies, None),
            };
        }
        let ours = || self.legs().filter(|leg| self.group.is_none_or(|group| group == leg.dp_rank));
        if !self.is_routed() || ours().any(|leg| !leg.is_connected()) {
            (Awaited::Connection, None)
        } else if let Some(leg) = ours().find(|leg| leg.breaks.unfenced.is_some()) {
            (Awaited::Fence, Some(leg))
        } else if self.grant.is_none() {
            (Awaited::Grant, None)
        } else if !self.grant_is_ready {
            (Awaited::Consumer, None)
        } else if self.group.is_none() {
            (Awaited::Offer, None)
        } else if ours().any(|leg| leg.checksums.is_computing()) {
            (Awaited::Checksum, None)
        } else {
            let incomplete = ours().find(|leg| !leg.is_complete());
            (Awaited::Sender, incomplete.or_else(|| ours().find(|leg| leg.carries_aux())))
        }
    }
}
