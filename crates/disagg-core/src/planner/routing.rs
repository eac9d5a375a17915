//! Which context rank sends which heads to which generation rank. Both sides compute the same answer.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::{Buffer, Model, Role};
use crate::topology::{Member, RankId, Split};
use crate::{Result, ensure};

type Ranks<'a> = [(RankId, &'a Member)];

/// The work that routing has taken. It grows with buffers × heads × ranks, all of which a peer chooses.
#[derive(Default)]
pub(crate) struct Effort(usize);

impl Effort {
    /// A step is one look at one rank.
    const MAX_STEPS: usize = 1 << 26;
    /// The steps that are counted for whatever allocates.
    const ALLOCATION: usize = 16;

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.0 += steps;
        ensure!(
            self.0 <= Self::MAX_STEPS,
            Invalid,
            "the instances divide the model into too many pieces to route; use fewer ranks in a group"
        );
        Ok(())
    }
}

/// Some heads of one of the context model's buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Share {
    pub buffer: usize,
    pub heads: Range<u32>,
}

/// What one context rank owes one generation rank. It may be nothing: then the pair exists only to tell
/// the context rank that the request is over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pair {
    pub(super) shares: Vec<Share>,
    /// Whether the aux comes from this context rank.
    pub aux: bool,
}

/// The pairs between one group of context ranks and one group of generation ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    pairs: BTreeMap<(RankId, RankId), Pair>,
}

impl Routing {
    /// Gives each byte that a generation rank holds exactly one sender, and spreads the work over replicas.
    ///
    /// # Errors
    /// If the context ranks together lack part of `model`, their own, or if it takes more than 2^26 steps:
    /// about buffers × ranges of heads × ranks.
    pub fn new(model: &Model, context: &Ranks, generation: &Ranks) -> Result<Self> {
        Self::within(&mut Effort::default(), model, context, generation)
    }

    /// Like [`new`](Self::new), for several routings that share one limit on their work.
    pub(crate) fn within(
        effort: &mut Effort,
        model: &Model,
        context: &Ranks,
        generation: &Ranks,
    ) -> Result<Self> {
        ensure!(
            !context.is_empty() && !generation.is_empty(),
            Missing,
            "the attention-DP group has no ranks"
        );
        let mut routing = Self::default();
        // How many earlier buffers had each role. It rotates the replicas from layer to layer.
        let mut turns = BTreeMap::<&Role, usize>::new();
        for (index, buffer) in model.buffers().iter().enumerate().filter(|(_, buffer)| !buffer.one_sided) {
            let turn = turns.entry(&buffer.role).and_modify(|turn| *turn += 1).or_default();
            routing.route(index, buffer, *turn, context, generation, effort)?;
        }
        routing.choose_aux(context, generation);
        // A context rank that sends nothing still needs one receiver, to tell it when a request is over.
        for (position, &(sender, _)) in context.iter().enumerate() {
            if routing.receivers(sender).next().is_none() {
                let (receiver, _) = generation[position * generation.len() / context.len()];
                routing.pairs.entry((sender, receiver)).or_default();
            }
        }
        Ok(routing)
    }

    /// One pair, if it exists.
    pub fn pair(&self, sender: RankId, receiver: RankId) -> Option<&Pair> {
        self.pairs.get(&(sender, receiver))
    }

    /// The generation ranks that will ask `sender` for a request.
    pub fn receivers(&self, sender: RankId) -> impl Iterator<Item = RankId> {
        self.pairs.range((sender, RankId(0))..=(sender, RankId(u32::MAX))).map(|((_, receiver), _)| *receiver)
    }

    /// The context ranks that `receiver` must ask.
    pub fn senders(&self, receiver: RankId) -> impl Iterator<Item = RankId> {
        self.pairs.keys().filter(move |(_, to)| *to == receiver).map(|(sender, _)| *sender)
    }

    fn route(
        &mut self,
        index: usize,
        buffer: &Buffer,
        turn: usize,
        context: &Ranks,
        generation: &Ranks,
        effort: &mut Effort,
    ) -> Result<()> {
        effort.spend(2 * (context.len() + generation.len()) + Effort::ALLOCATION)?;
        let senders = holders(buffer, context);
        let receivers = holders(buffer, generation);
        // Between two neighbouring cuts, each rank holds either all of the heads or none.
        let cuts = senders.iter().chain(&receivers).flat_map(|holder| [holder.heads.start, holder.heads.end]);
        let mut cuts: Vec<_> = cuts.chain([0, buffer.heads]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        for heads in cuts.windows(2).map(|cut| cut[0]..cut[1]) {
            effort.spend(senders.len() + receivers.len())?;
            let receivers: Vec<_> =
                receivers.iter().filter(|receiver| receiver.heads.contains(&heads.start)).collect();
            for replicas in replicas_by_stripe(buffer, &heads, &senders)? {
                let wanting: Vec<_> =
                    receivers.iter().filter(|receiver| receiver.stripe.meets(replicas[0].stripe)).collect();
                effort.spend(receivers.len() + (1 + wanting.len()) * Effort::ALLOCATION)?;
                for (position, receiver) in wanting.iter().enumerate() {
                    // A receiver uses only its own part of the replicas, which keeps the pairs few, and
                    // takes them in turn by layer, which keeps them all busy.
                    let [first, end] = [position, position + 1].map(|at| at * replicas.len() / wanting.len());
                    let sender = replicas[first + turn % (end - first).max(1)];
                    self.add(sender.rank, receiver.rank, Share { buffer: index, heads: heads.clone() });
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, sender: RankId, receiver: RankId, share: Share) {
        let shares = &mut self.pairs.entry((sender, receiver)).or_default().shares;
        match shares.last_mut() {
            Some(last) if last.buffer == share.buffer && last.heads.end == share.heads.start => {
                last.heads.end = share.heads.end
            }
            _ => shares.push(share),
        }
    }

    /// Tokens are sampled on the last pipeline stage. A rank there that is already a partner is preferred.
    fn choose_aux(&mut self, context: &Ranks, generation: &Ranks) {
        let last_layer = context.iter().map(|(_, member)| member.holding.last_layer()).max().flatten();
        let last_stage = context.iter().filter(|(_, member)| member.holding.last_layer() == last_layer);
        let last_stage: Vec<_> = last_stage.map(|(rank, _)| *rank).collect();
        for (position, &(receiver, _)) in generation.iter().enumerate() {
            let partner = last_stage.iter().find(|&&sender| self.pair(sender, receiver).is_some());
            let sender = *partner.unwrap_or(&last_stage[position % last_stage.len()]);
            self.pairs.entry((sender, receiver)).or_default().aux = true;
        }
    }
}

struct Holder {
    rank: RankId,
    heads: Range<u32>,
    stripe: Stripe,
}

fn holders(buffer: &Buffer, ranks: &Ranks) -> Vec<Holder> {
    let holder = |&(rank, member): &(RankId, &Member)| Holder {
        rank,
        heads: member.holding.heads(buffer),
        stripe: Stripe::of(member, buffer),
    };
    ranks.iter().map(holder).filter(|holder| !holder.heads.is_empty()).collect()
}

/// The senders that hold `heads`, grouped by the tokens that they hold. Together the groups must hold every token.
fn replicas_by_stripe<'a>(
    buffer: &Buffer,
    heads: &Range<u32>,
    senders: &'a [Holder],
) -> Result<Vec<Vec<&'a Holder>>> {
    let mut stripes = BTreeMap::<Stripe, Vec<&Holder>>::new();
    for sender in senders.iter().filter(|sender| sender.heads.contains(&heads.start)) {
        stripes.entry(sender.stripe).or_default().push(sender);
    }
    let first = stripes.keys().next().copied();
    let complete = first.is_some_and(|first| {
        stripes
            .keys()
            .all(|stripe| stripe.split.of as usize == stripes.len() && stripe.tokens == first.tokens)
    });
    ensure!(
        complete,
        Missing,
        "the instance's ranks do not hold every block of head {} of {buffer}",
        heads.start
    );
    Ok(stripes.into_values().collect())
}

/// The tokens that a rank holds under context parallelism.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Stripe {
    split: Split,
    tokens: u64,
}

impl Stripe {
    fn of(member: &Member, buffer: &Buffer) -> Self {
        let split = member.holding.blocks_of(buffer);
        Self { split, tokens: if split.of == 1 { 1 } else { member.block_tokens.into() } }
    }

    /// Whether some token lies in both. Each repeats, so they are compared modulo the common divisor of
    /// their periods.
    fn meets(self, other: Self) -> bool {
        let [mut modulus, mut rest] = [self, other].map(|stripe| stripe.tokens * u64::from(stripe.split.of));
        while rest != 0 {
            (modulus, rest) = (rest, modulus % rest);
        }
        let [ours, theirs] =
            [self, other].map(|stripe| stripe.tokens * u64::from(stripe.split.index) % modulus);
        let gap = if theirs >= ours { theirs - ours } else { modulus - (ours - theirs) };
        gap < self.tokens || modulus - gap < other.tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::DType;
    use crate::topology::Topology;

    fn members(model: &Model, topology: &str) -> Vec<Member> {
        let member = |holding| Member { endpoint: String::new(), holding, block_tokens: 8 };
        topology
            .parse::<Topology>()
            .unwrap()
            .ranks()
            .map(|rank| member(rank.holding(model).unwrap()))
            .collect()
    }

    fn ranks(members: &[Member]) -> Vec<(RankId, &Member)> {
        (0..).map(RankId).zip(members).collect()
    }

    fn route(heads: u32, context: &str, generation: &str) -> Routing {
        let model = Model::attention(4, heads, 8, DType::Bf16).unwrap();
        Routing::new(&model, &ranks(&members(&model, context)), &ranks(&members(&model, generation))).unwrap()
    }

    fn pairs(routing: &Routing, keep: impl Fn(&Pair) -> bool) -> Vec<(u32, u32)> {
        routing
            .pairs
            .iter()
            .filter(|(_, pair)| keep(pair))
            .map(|((sender, receiver), _)| (sender.0, receiver.0))
            .collect()
    }

    #[test]
    fn only_ranks_that_share_data_are_paired() {
        let routing = route(4, "tp2pp2", "tp4");
        assert_eq!(
            pairs(&routing, |_| true),
            [(0, 0), (0, 1), (1, 2), (1, 3), (2, 0), (2, 1), (3, 2), (3, 3)]
        );
        assert_eq!(pairs(&routing, |pair| pair.aux), [(2, 0), (2, 1), (3, 2), (3, 3)]);
        assert_eq!(route(1, "tp64", "tp64").pairs.len(), 64);
        assert_eq!(pairs(&route(4, "cp2", "cp2"), |_| true), [(0, 0), (1, 1)]);
    }

    #[test]
    fn replicas_share_the_work() {
        let routing = route(1, "tp4", "tp1");
        assert!(routing.pairs.values().all(|pair| pair.shares.len() == 2), "{routing:?}");
        assert_eq!(routing.pairs.len(), 4);
    }

    #[test]
    fn a_rank_with_nothing_to_send_still_hears_from_one_receiver() {
        assert_eq!(
            pairs(&route(1, "tp8", "tp1"), |pair| pair.shares.is_empty()),
            [(4, 0), (5, 0), (6, 0), (7, 0)]
        );
    }

    #[test]
    fn an_instance_that_lacks_a_head_is_refused() {
        let model = Model::attention(1, 4, 8, DType::Bf16).unwrap();
        let members = members(&model, "tp2");
        let error = Routing::new(&model, &ranks(&members[..1]), &ranks(&members)).unwrap_err();
        assert!(error.to_string().contains("head 2 of layer 0 key"), "{error}");
    }

    #[test]
    fn large_instances_are_routed_but_endless_work_is_refused() {
        for (layers, heads, context, generation, is_routed) in [
            (128, 128, "tp64pp16", "tp128pp8", true),
            (80, 8, "tp8cp64", "tp8cp64", true),
            (80, 8, "cp1024", "tp8", true),
            (128, 65_536, "tp1024", "tp1", false),
            (1024, 1, "cp1024", "tp8", false),
        ] {
            let model = Model::attention(layers, heads, 8, DType::Bf16).unwrap();
            let senders = members(&model, context);
            let receivers = members(&model, generation);
            let error = Routing::new(&model, &ranks(&senders), &ranks(&receivers)).err();
            assert_eq!(error.is_none(), is_routed, "{context} to {generation}");
            assert!(error.is_none_or(|error| error.to_string().contains("too many pieces")));
        }
    }
}
