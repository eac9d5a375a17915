//! What the receivers say, and which of their claims get a leg.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::TxMachine;
use super::ending::already_transferred;
use super::leg::{Attempt, TxLeg};
use super::legs::LegId;
use super::offer::ambiguous;
use crate::session::pairing::reported_by;
use crate::session::{AfterDelivery, Effects, Pairing, PeerId};
use crate::topology::MAX_RANKS;
use crate::wire::{Claim, ToSender, TransferId};
use crate::{ErrorKind, Result, ensure};

const MAX_LEGS: usize = 4 * MAX_RANKS as usize;

impl TxMachine {
    /// # Errors
    /// If the sender is to be turned away without a leg.
    pub fn on_message(
        &mut self,
        peer: PeerId,
        pairing: &Arc<Pairing>,
        transfer: TransferId,
        message: ToSender,
        effects: &mut Effects,
    ) -> Result<()> {
        let id = LegId { peer, serial: transfer.serial };
        // It ends the request and not only an attempt, so it counts even if that has failed already.
        let cancels = matches!(&message, ToSender::Abandon(error) if error.kind() == ErrorKind::Cancelled);
        if !self.legs.contains(id) {
            // A claim that comes over a broken link is dropped, so there a last message may also be the first.
            let is_broken = effects.broken.contains(&peer);
            match message {
                ToSender::Landed => return Ok(()),
                ToSender::Received | ToSender::Withdraw if !is_broken => return Ok(()),
                _ => {}
            }
            if let Some(offer) = &self.offer {
                offer.check_addressee(transfer)?;
            }
            if let Some(end) = &self.end {
                return Err(end.clone().err().unwrap_or_else(already_transferred));
            }
            let attempt = Attempt { group: pairing.group, number: transfer.attempt };
            if !cancels && let Some(failure) = self.ended.get(&attempt) {
                return Err(failure.clone());
            }
            ensure!(self.legs.len() < MAX_LEGS, Exhausted, "a request has at most {MAX_LEGS} claims");
            let mut leg = TxLeg::new(peer, transfer, pairing.clone(), self.lease_start(effects));
            if let ToSender::Claim(Claim { resumed: Some(resumed), .. }) = &message {
                let has_predecessor = self.take_over(&mut leg, effects);
                // Without one, what the receiver has may be of an earlier prefill.
                ensure!(
                    has_predecessor || !resumed.has_begun,
                    Missing,
                    "the request ended while its link was broken"
                );
            } else if is_broken {
                self.take_over(&mut leg, effects);
            }
            self.last_attempt = self.last_attempt.max(transfer.attempt);
            self.is_shared |= transfer.is_shared && self.offer.is_none();
            self.receivers.on_claim(attempt, pairing, None);
            self.legs.insert(id, leg);
        }
        let Some(leg) = self.legs.get_mut(id) else { return Ok(()) };
        let attempt = leg.attempt();
        match message {
            _ if leg.is_stopped() && !cancels => {}
            ToSender::Claim(claim) => match leg.on_claim(claim, effects) {
                Ok(()) => {
                    self.receivers.on_claim(attempt, pairing, leg.grant().map(|grant| grant.wanted));
                    if self.offer.is_some() {
                        self.renew_lease(effects);
                        self.fail_rivals(effects);
                    }
                }
                Err(error) => self.end_attempt(attempt, error, effects),
            },
            ToSender::Landed => leg.on_landed(),
            ToSender::Received => leg.on_received(),
            ToSender::Withdraw => {
                leg.stop(None, effects);
                self.receivers.on_withdrawal(attempt);
            }
            ToSender::Abandon(error) => {
                leg.stop(None, effects);
                self.end_attempt(attempt, reported_by(&pairing.name, error), effects);
            }
        }
        Ok(())
    }

    /// Lets a new leg go on from the one whose link has broken. Gives whether there is such a one.
    fn take_over(&mut self, leg: &mut TxLeg, effects: &mut Effects) -> bool {
        let Some(broken) = self.legs.select(|broken| broken.is_continued_by(leg)).next() else {
            return false;
        };
        broken.hand_over(leg, effects);
        true
    }

    /// Two instances that claim one attempt may want two prompts, so a bare claim that has a rival is not served.
    pub(super) fn fail_rivals(&mut self, effects: &mut Effects) {
        let Some(offer) = &self.offer else { return };
        let may_have_rivals = self.legs.attempts() > 1 || !self.taken_attempts.is_empty();
        if offer.after_delivery == AfterDelivery::KeepForAll || self.is_shared || !may_have_rivals {
            return;
        }
        let claims = || self.legs.iter().filter(|leg| leg.has_fitting_claim(offer));
        let bare: BTreeSet<_> =
            claims().filter(|leg| offer.is_bare(leg.transfer)).map(TxLeg::attempt).collect();
        for attempt in &bare {
            if claims().map(TxLeg::attempt).any(|rival| rival.number == attempt.number && rival != *attempt) {
                self.taken_attempts.insert(attempt.number);
            }
        }
        for attempt in bare {
            if self.taken_attempts.contains(&attempt.number) {
                let error = ambiguous(self.id.request, "was claimed by two instances under one attempt");
                self.end_attempt(attempt, error, effects);
            }
        }
    }
}
