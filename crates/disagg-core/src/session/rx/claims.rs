//! What the senders are told: the claim, the grant and the outcome.

use super::RxMachine;
use super::leg::{RxLeg, Told};
use crate::session::Effects;
use crate::wire::{Claim, Granted, ToSender};

impl RxMachine {
    /// Tells each sender the next thing that it should know. Gives whether a grant went out.
    pub(super) fn tell_senders(&mut self, effects: &mut Effects) -> bool {
        // Only one attention-DP group may ever learn of the pages.
        let may_grant = self.grant_is_ready && self.group.is_some();
        let grant = if may_grant { self.grant.as_ref().zip(self.held.as_ref()) } else { None };
        let timeout_ms = effects.limits.transfer_timeout.as_millis().try_into().unwrap_or(u64::MAX);
        let claim = |leg: &RxLeg, grant: Option<Granted>| {
            ToSender::Claim(Claim {
                tag: self.params.tag.clone(),
                prompt_hash: self.params.prompt_hash.clone(),
                generation_first: self.params.is_generation_first(),
                probe: self.group.is_none(),
                priority: self.params.priority,
                timeout_ms,
                grant,
                resumed: leg.resumed(),
            })
        };
        let mut has_granted = false;
        for (&peer, leg) in self.legs.iter_mut().flatten() {
            if leg.told == Told::Everything || !leg.is_connected() {
                continue;
            }
            let Some(pairing) = leg.pairing.clone() else { continue };
            let is_of_another_group = self.group.is_some_and(|group| group != leg.dp_rank);
            // Only a claim tells the sender which broken leg this one continues, so one precedes even the outcome.
            let is_ending = is_of_another_group || self.status.state.is_final();
            if is_ending && leg.told == Told::Nothing && !leg.breaks.peers.is_empty() {
                effects.tell_sender(peer, self.transfer, claim(leg, None));
            }
            let (told, message) = if leg.dismissed || is_of_another_group {
                (Told::Everything, ToSender::Withdraw)
            } else if let Some(error) = &self.status.error {
                (Told::Everything, ToSender::Abandon(error.clone()))
            } else if self.status.state.is_final() {
                (Told::Everything, ToSender::Received)
            } else if leg.told < Told::Grant
                && leg.breaks.unfenced.is_none()
                && let Some((grant, held)) = grant
            {
                leg.on_granted(&pairing, grant.wanted);
                has_granted = true;
                let granted = Granted {
                    wanted: grant.wanted,
                    blocks: grant.pages.lists.clone(),
                    whole_groups: held.whole_groups.clone(),
                };
                (Told::Grant, claim(leg, Some(granted)))
            } else if leg.told == Told::Nothing {
                (Told::Claim, claim(leg, None))
            } else if leg.awaits_landed() {
                (Told::Landed, ToSender::Landed)
            } else {
                continue;
            };
            leg.told = told;
            effects.tell_sender(peer, self.transfer, message);
        }
        has_granted
    }
}
