//! The context instances that this rank receives from, and which of their ranks it has dialled.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::peers::Peers;
use crate::planner::{Effort, Routing};
use crate::request::RequestParams;
use crate::session::{Action, DpRank, Effects, Pairing, PeerId, RankIdentity, RxLeg};
use crate::topology::{Member, RankId, Roster};
use crate::wire::Greeting;
use crate::{Result, error};

struct Instance {
    roster: Arc<Roster>,
    /// The ranks to ask, for each of its attention-DP groups.
    senders: BTreeMap<u32, Vec<RankId>>,
}

#[derive(Default)]
pub(super) struct Directory {
    /// By advertised endpoint; `None` while its discovery is under way.
    instances: BTreeMap<String, Option<Instance>>,
    dialled: BTreeMap<RankIdentity, PeerId>,
}

impl Directory {
    /// Whether the instance at `endpoint` is known. If not, this starts its discovery, unless that is under way.
    pub fn look_up(&mut self, endpoint: &str, effects: &mut Effects) -> bool {
        if let Some(entry) = self.instances.get(endpoint) {
            return entry.is_some();
        }
        self.instances.insert(endpoint.into(), None);
        effects.act(Action::Discover { endpoint: endpoint.into() });
        false
    }

    /// Takes the result of a discovery, and works out which ranks of each group send to this rank.
    pub fn learn(&mut self, endpoint: &str, theirs: Result<Greeting>, ours: &Greeting) -> Result<()> {
        self.instances.remove(endpoint);
        let Greeting { roster, cache, .. } = theirs?;
        let generation = ours.roster.group(ours.cache.holding().dp_rank());
        let mut senders = BTreeMap::new();
        // Groups are nearly always alike, so each is routed by position, and only if it differs from the last.
        let mut effort = Effort::default();
        let mut last_shape = Vec::new();
        let mut positions = Vec::new();
        for dp_rank in roster.dp_ranks() {
            let group = roster.group(dp_rank);
            let shape: Vec<_> = group.iter().map(|(_, member)| routing_shape(member)).collect();
            if shape != last_shape {
                let context: Vec<_> = (0..).map(RankId).zip(&shape).collect();
                let routing = Routing::within(&mut effort, cache.model(), &context, &generation)?;
                positions = routing.senders(ours.rank).collect();
                last_shape = shape;
            }
            senders.insert(dp_rank, positions.iter().map(|at| group[at.0 as usize].0).collect());
        }
        self.instances.insert(endpoint.into(), Some(Instance { roster, senders }));
        Ok(())
    }

    /// The connections to ask for a request, with their groups. Those that do not exist yet are dialled.
    pub fn senders(
        &mut self,
        params: &RequestParams,
        peers: &mut Peers,
        effects: &mut Effects,
    ) -> Result<Vec<(PeerId, RxLeg)>> {
        let endpoint = params.ctx_info_endpoint.as_deref().unwrap_or_default();
        let instance = self.instances.get(endpoint).and_then(Option::as_ref);
        let Instance { roster, senders } =
            instance.ok_or_else(|| error!(PeerLost, "the instance at {endpoint} is gone"))?;
        if let Some(dp_rank) = params.ctx_dp_rank
            && !senders.contains_key(&dp_rank)
        {
            return Err(error!(
                Invalid,
                "ctx_dp_rank is {dp_rank}, but the instance at {endpoint} has {} groups",
                senders.len()
            ));
        }
        let mut found = Vec::new();
        for (&dp_rank, ranks) in senders {
            // If the parameters name no group, every group is asked.
            if params.ctx_dp_rank.is_some_and(|given| given != dp_rank) {
                continue;
            }
            for &rank in ranks {
                let Some(member) = roster.member(rank) else { continue };
                let peer = connection(
                    &mut self.dialled,
                    RankIdentity { instance: roster.instance(), rank },
                    &member.endpoint,
                    peers,
                    effects,
                )?;
                peers.note_use(peer, effects.now);
                found.push((peer, RxLeg::new(DpRank(dp_rank), peers.pairing(peer).cloned())));
            }
        }
        Ok(found)
    }

    /// The connection that takes the place of a `broken` one. It is dialled unless there is one already.
    pub fn replace(
        &mut self,
        broken: PeerId,
        pairing: &Pairing,
        peers: &mut Peers,
        effects: &mut Effects,
    ) -> Result<PeerId> {
        if self.is_preferred(broken, pairing) {
            self.dialled.remove(&pairing.identity());
        }
        connection(&mut self.dialled, pairing.identity(), &pairing.endpoint, peers, effects)
    }

    /// Has new requests take `peer`, in place of any other connection to the same rank.
    pub fn prefer(&mut self, peer: PeerId, pairing: &Pairing) {
        self.dialled.insert(pairing.identity(), peer);
    }

    /// Whether new requests take `peer`.
    pub fn is_preferred(&self, peer: PeerId, pairing: &Pairing) -> bool {
        self.dialled.get(&pairing.identity()) == Some(&peer)
    }

    /// Forgets a connection, and what was known of its instance, which may have restarted.
    pub fn forget(&mut self, peer: PeerId) {
        if let Some((RankIdentity { instance, .. }, _)) =
            self.dialled.extract_if(.., |_, dialled| *dialled == peer).next()
        {
            self.instances
                .retain(|_, known| known.as_ref().is_none_or(|known| known.roster.instance() != instance));
        }
    }

    /// Forgets the instances to which there is no connection, since we would not notice their exit or restart.
    pub fn prune(&mut self) {
        let is_connected =
            |known: &Instance| self.dialled.keys().any(|rank| rank.instance == known.roster.instance());
        self.instances.retain(|_, known| known.as_ref().is_none_or(is_connected));
    }
}

/// The connection to a rank. It is dialled if there is none.
fn connection(
    dialled: &mut BTreeMap<RankIdentity, PeerId>,
    expected: RankIdentity,
    endpoint: &str,
    peers: &mut Peers,
    effects: &mut Effects,
) -> Result<PeerId> {
    if let Some(&peer) = dialled.get(&expected) {
        return Ok(peer);
    }
    let peer = peers.add()?;
    effects.act(Action::Dial { peer, endpoint: endpoint.into(), expected });
    dialled.insert(expected, peer);
    Ok(peer)
}

/// A member without its endpoint and its attention-DP group, on which routing does not depend.
fn routing_shape(member: &Member) -> Member {
    Member { endpoint: String::new(), holding: member.holding.clone().in_dp_group(0), ..*member }
}
